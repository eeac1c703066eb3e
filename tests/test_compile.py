"""What the compiler stores for a good checkpoint. Kernels are tested elsewhere, so most cases build no target."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, load_file, save_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from checkpoints import edit_json, folder_contents, make_checkpoint
from kilnlm.artifact import MAX_FILE_BYTES
from kilnlm_compile import convert, shards, weights
from kilnlm_compile.formats import FORMATS
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.spec import Spec


@pytest.fixture
def compile_weights(tmp_path):
    def build(checkpoint, name="out", **options):
        return compile_model(checkpoint, tmp_path / name, targets=(), calibrate=False, **options)

    return build


def expected_matrices(checkpoint):
    """The matrices in the row order of docs/artifact.md, built a row at a time, times their norms."""
    tensors = load_file(checkpoint / "model.safetensors")
    matrices = {"embedding": tensors["model.embed_tokens.weight"], "head": tensors["lm_head.weight"]}
    norms = {"head": tensors["model.norm.weight"]}
    for layer in range(2):
        q, k, v, o = (tensors[f"model.layers.{layer}.self_attn.{name}_proj.weight"] for name in "qkvo")
        gate, up, down = (tensors[f"model.layers.{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        norms[f"layers.{layer}.qkv"] = tensors[f"model.layers.{layer}.input_layernorm.weight"]
        norms[f"layers.{layer}.gate_up"] = tensors[f"model.layers.{layer}.post_attention_layernorm.weight"]
        heads = [*q.reshape(6, 16, -1), *k.reshape(2, 16, -1)]
        matrices |= {
            f"layers.{layer}.qkv": [*(head[i + half] for head in heads for i in range(8) for half in (0, 8)), *v],
            f"layers.{layer}.attention_out": o,
            f"layers.{layer}.gate_up": [row for pair in zip(gate, up, strict=True) for row in pair],
            f"layers.{layer}.down": down,
        }
    return {name: np.array(rows) * norms.get(name, 1) for name, rows in matrices.items()}


def stored_rows(artifact, matrix):
    """The checkpoint's matrix times its norm, read back by following docs/artifact.md."""
    bits, groups = matrix.format.bits, matrix.columns // 32
    blocks = np.concatenate([artifact.tensor(piece.name) for piece in matrix.pieces])
    blocks = blocks.reshape(-1, groups, 64 * bits + (32 if bits < 16 else 0))
    row_bytes = blocks[..., : 64 * bits].reshape(-1, groups, bits, 16, 4).transpose(0, 3, 1, 2, 4)
    row_bytes = np.ascontiguousarray(row_bytes).reshape(-1, groups, bits, 4)
    if bits == 16:
        values = row_bytes.view(np.float16).astype(np.float64)
    else:
        values, low = np.full((len(row_bytes), groups, 8, 4), -(2.0 ** (bits - 1))), 0
        for width in (width for width in (8, 4, 2, 1) if bits & width):
            for run in range(8):
                values[:, :, run] += (row_bytes[:, :, low + run % width] >> run // width * width & 2**width - 1) << low
            low += width
        values *= blocks[..., 64 * bits :].copy().view(np.float16).swapaxes(1, 2).reshape(-1, groups, 1, 1)
    if matrix.rotated:
        values = values.reshape(-1, 32) @ (-1.0) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32))
    gain = np.frombuffer(artifact.tensor(matrix.gain.name), np.float32) if matrix.gain else 1
    return values.reshape(-1, matrix.columns)[: matrix.rows] * gain


@pytest.mark.parametrize("quant", FORMATS)
@pytest.mark.parametrize(("piece_bytes", "strip_weights"), [(2**24, 2**20), (2**24, 1), (21_000, 1)])
def test_pieces_hold_the_checkpoints_rows(
    tiny_checkpoint, compile_weights, monkeypatch, quant, piece_bytes, strip_weights
):
    monkeypatch.setattr(weights, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(convert, "STRIP_WEIGHTS", strip_weights)
    artifact, expected = compile_weights(tiny_checkpoint, quant=quant), expected_matrices(tiny_checkpoint)
    for matrix in weights.describe_weights(Spec(**artifact.manifest["spec"]), FORMATS[quant]).matrices:
        error = np.linalg.norm(stored_rows(artifact, matrix) - expected[matrix.name])
        # Rounding a bell curve to n bits leaves about 1.4 / 2^n of it. These weights are exact in f16.
        assert error / np.linalg.norm(expected[matrix.name]) < 1.6 / 2**matrix.format.bits, matrix.name


def test_the_rotary_frequencies_are_those_of_transformers(tmp_path, compile_weights):
    checkpoint = make_checkpoint(tmp_path / "model", rope_theta=5e5)
    radians = LlamaRotaryEmbedding(LlamaConfig.from_pretrained(checkpoint)).inv_freq.double()
    turns = np.pad((radians / (2 * torch.pi) * 2**32).numpy(), (0, 8))
    np.testing.assert_allclose(compile_weights(checkpoint).tensor("rope").cast("I"), turns, rtol=1e-6, atol=0.5)


@pytest.mark.parametrize(
    "storage", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"dtype": "bfloat16", "max_shard_size": "100KB"}], ids=str
)
def test_storage_of_the_checkpoint_does_not_matter(tiny_checkpoint, tmp_path, compile_weights, storage):
    checkpoint = make_checkpoint(tmp_path / tiny_checkpoint.name, **storage)
    assert (checkpoint / "model.safetensors.index.json").exists() == ("max_shard_size" in storage)
    first, second = compile_weights(tiny_checkpoint, "first"), compile_weights(checkpoint, "second")
    assert folder_contents(first.folder) == folder_contents(second.folder)


def test_thread_count_does_not_change_the_bytes(tiny_checkpoint, compile_weights, monkeypatch):
    results = []
    for cores in 1, 7:
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        results.append(folder_contents(compile_weights(tiny_checkpoint).folder))
    assert results[0] == results[1]


def test_a_tied_matrix_may_be_saved_under_either_name_or_both(tmp_path, compile_weights):
    checkpoint = make_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    expected = folder_contents(compile_weights(checkpoint).folder)
    assert "embedding.0" not in json.loads(expected["kilnlm.json"])["tensors"]
    tensors = load_file(checkpoint / "model.safetensors")
    matrix = tensors.pop("model.embed_tokens.weight")
    for names in ["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]:
        save_file(tensors | dict.fromkeys(names, matrix), checkpoint / "model.safetensors")
        assert folder_contents(compile_weights(checkpoint).folder) == expected


def test_stored_rotary_frequencies_are_passed_over(checkpoint_copy, compile_weights):
    expected = compile_weights(checkpoint_copy).manifest
    path = checkpoint_copy / "model.safetensors"
    save_file(load_file(path) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}, path)
    assert compile_weights(checkpoint_copy).manifest == expected


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (None, (0.7, 0, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20}, (0.6, 20, 0.9)),
        ({"do_sample": False, "temperature": 0.6}, (0, 0, 1)),
        ({"temperature": None, "top_k": -1}, (0.7, 0, 1)),
    ],
)
def test_default_sampling(checkpoint_copy, compile_weights, generation, expected):
    (checkpoint_copy / "generation_config.json").unlink()
    if generation:
        (checkpoint_copy / "generation_config.json").write_text(json.dumps(generation))
    sampling = compile_weights(checkpoint_copy).manifest["sampling"]
    assert (sampling["temperature"], sampling["top_k"], sampling["top_p"]) == expected


def test_a_suggested_sampler_that_is_lacking_is_named(checkpoint_copy, compile_weights, capsys):
    edit_json(checkpoint_copy / "generation_config.json", num_beams=4, repetition_penalty=1.05, min_p=0)
    sampling = compile_weights(checkpoint_copy).manifest["sampling"]
    warnings = capsys.readouterr().err
    assert "num_beams 4" in warnings
    assert "repetition_penalty" not in warnings
    assert (sampling["repetition_penalty"], "min_p" in sampling) == (1.05, False)


def test_stop_tokens_are_the_union_of_three_files(checkpoint_copy, compile_weights):
    edit_json(checkpoint_copy / "config.json", eos_token_id=0)
    edit_json(checkpoint_copy / "generation_config.json", eos_token_id=[7, 0, 5])
    assert compile_weights(checkpoint_copy).manifest["stop_token_ids"] == [0, 2, 5, 7]


@pytest.mark.parametrize(("limit", "asked", "expected"), [(512, None, 512), (8192, None, 4096), (8192, 8192, 8192)])
def test_context_length(checkpoint_copy, compile_weights, limit, asked, expected):
    edit_json(checkpoint_copy / "config.json", max_position_embeddings=limit)
    assert compile_weights(checkpoint_copy, context=asked).manifest["context_length"] == expected


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=30))
def test_shards_keep_order_alignment_and_their_limit(sizes):
    tensors = [shards.Tensor(f"t{i}", np.full((size, 16), i, np.uint32)) for i, size in enumerate(sizes)]
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "MAX_FILE_BYTES", 4096)
        for shard in shards.fill_shards(tensors):
            header = shards.shard_header(shard)
            file = header + b"".join(values.tobytes() for _, values in shard)
            assert len(header) % 64 == 0
            assert len(file) <= 4096
            found |= load(file)
    np.testing.assert_equal(found, dict(tensors))


def test_a_real_model_becomes_small_valid_shards_in_little_memory(real_checkpoint, compile_weights, monkeypatch):
    checkpoint = real_checkpoint("135M")
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    tracemalloc.start()
    artifact = compile_weights(checkpoint, quant="f16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The checkpoint takes 540 MB as float32.
    assert peak < 6 * MAX_FILE_BYTES

    artifact.verify()
    assert max(path.stat().st_size for path in artifact.folder.rglob("*")) <= MAX_FILE_BYTES
    names = []
    for path in (artifact.folder / "weights").iterdir():
        for name, values in load_file(path).items():
            assert np.asarray(artifact.tensor(name)).ctypes.data % 64 == 0
            assert artifact.tensor(name).tobytes() == values.tobytes()
            names.append(name)
    assert sorted(names) == sorted(artifact.manifest["tensors"])
    assert {"head.0", "head.1", "head.2"} <= set(names)

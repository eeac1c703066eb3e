"""A GGUF file gives the model that it was converted from, or an error that names the file."""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import kilnlm
from checkpoints import CHATML, CORPUS, make_checkpoint
from exports import (
    assert_holds_exactly,
    assert_same_model,
    compiled,
    edited_copy,
    tensors_of,
    write_gguf,
)
from family_cases import GEMMA, LONGROPE
from kilnlm import KilnError
from kilnlm_compile.cache import compile_cached
from kilnlm_compile.config import Config
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.gguf_file import read_header
from kilnlm_compile.readers.gguf_tokenizer import gguf_tokenizer
from kilnlm_compile.source import locate
from text_cases import LIKE_GEMMA, published, random_texts, train_pieces

UP = "blk.1.ffn_up.weight"
YARN = {"factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8.0, "attention_factor": 1.5}
PHI_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": None}
# A config, then the metadata and tensors that the converter writes for it beyond the sizes.
CASES = {
    "llama": ({"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope.scaling.factor": 2.0}, {}),
    "mistral": ({"sliding_window": 40}, {}, {}),
    "phi3": (
        PHI_HEADS
        | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 70, "sliding_window": 40}
        | {"rope_scaling": LONGROPE | {"attention_factor": 1.2}},
        {"rope.scaling.original_context_length": 70, "rope.scaling.attn_factor": 1.2},
        {f"rope_factors_{side}.weight": np.float32(LONGROPE[f"{side}_factor"]) for side in ("short", "long")},
    ),
    "qwen2": (
        {"rope_scaling": {"type": "yarn", **YARN}},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
        | {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_attn_factor": 1.5},
        {},
    ),
    "qwen3": ({"head_dim": 32, "tie_word_embeddings": True}, {}, {}),
    "gemma2": (
        GEMMA | {"query_pre_attn_scalar": 16, "final_logit_softcapping": 9.0},
        {"final_logit_softcapping": 9.0},
        {},
    ),
    "gemma3_text": (
        GEMMA
        | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "rope_local_base_freq": 500}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "rope.freq_base_swa": 500.0},
        {},
    ),
}


@pytest.fixture
def file(tiny_checkpoint, tmp_path):
    return lambda *types, **options: write_gguf(tiny_checkpoint, tmp_path / "tiny.gguf", *types, **options)


@pytest.mark.parametrize("family", CASES)
def test_same_artifact_as_from_safetensors(tmp_path, family):
    config, metadata, tensors = CASES[family]
    checkpoint = make_checkpoint(tmp_path / family, model_type=family, **config)
    metadata = {f"{family.removesuffix('_text')}.{key}": value for key, value in metadata.items()}
    path = write_gguf(
        checkpoint, tmp_path / "a.gguf", {"ffn": "BF16", "attn": "F16"}, metadata=metadata, changes=tensors
    )
    assert_same_model(compiled(path, tmp_path / "a"), compiled(checkpoint, tmp_path / "b"))


def test_tensors_are_those_that_transformers_reads(file):
    path = file({"attn": "Q5_1", "ffn": "Q4_0", "": "Q8_0"})
    expected = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name).state_dict()
    np.testing.assert_equal(tensors_of(path), {name: values.numpy() for name, values in expected.items()})


def test_frequency_factors_divide(file, tiny_checkpoint, tmp_path):
    factors = np.arange(1, 9, dtype=np.float32)
    scaled = np.array(compiled(file(changes={"rope_freqs.weight": factors}), tmp_path / "a").tensor("rope").cast("I"))
    plain = np.array(compiled(tiny_checkpoint, tmp_path / "b").tensor("rope").cast("I"))
    np.testing.assert_allclose(scaled[:8], plain[:8] / factors, atol=1)


@pytest.mark.parametrize("quant", [None, "q4"])
def test_codes_are_kept(file, tiny_checkpoint, tmp_path, quant):
    def rounded(name, values):
        kind = gguf.GGMLQuantizationType["Q8_0" if "lm_head" in name or "0.self_attn.v" in name else "Q4_0"]
        return gguf.dequantize(gguf.quantize(values, kind), kind)

    path = file({"attn_output": "Q4_0", "output": "Q8_0", "blk.0.attn_v": "Q8_0", "": "Q4_0"})
    artifact = compiled(path, tmp_path / "out", quant=quant, calibrate=None)
    assert (artifact.manifest["quant"], artifact.manifest["calibrated"]) == ("q4", False)
    expected = edited_copy(tiny_checkpoint, tmp_path / "rounded", rounded)
    assert_holds_exactly(artifact, expected, lambda name: 8 if name in ("head", "layers.0.qkv") else 4)


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_kept_codes_run_beside_matrices_that_are_rounded_again(file, tmp_path, device):
    path = file({"0.ffn_up": "Q5_1", "embd": "Q4_0", "1.attn": "Q4_0", "": "Q8_0"})
    tokens = list(range(5, 45))
    model = kilnlm.load(compiled(path, tmp_path / "out", quant=None, targets=[device]).folder, device)
    reference = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    expected = reference(torch.tensor([tokens])).logits[0].detach().numpy()
    # One token takes the decoding kernels.
    for count in 1, len(tokens):
        assert np.linalg.norm(model.logits(tokens[:count]) - expected[:count]) < 0.04 * np.linalg.norm(expected[:count])


@pytest.mark.parametrize(
    ("kind", "asked", "given"), [("Q4_1", None, "q4"), ("Q8_0", "q4", "q4"), ("Q4_0", "f16", "f16")]
)
def test_other_formats_are_quantized_as_asked(file, tiny_checkpoint, tmp_path, kind, asked, given):
    number = gguf.GGMLQuantizationType[kind]
    rounded = edited_copy(
        tiny_checkpoint, tmp_path / "c", lambda _, v: gguf.dequantize(gguf.quantize(v, number), number)
    )
    expected = compiled(rounded, tmp_path / "b", quant=given)
    assert_same_model(compiled(file({"": kind}), tmp_path / "a", quant=asked), expected)


def test_kept_codes_cannot_be_calibrated(file, tmp_path):
    with pytest.raises(KilnError, match="tiny is in q4 already"):
        compiled(file({"": "Q4_0"}), tmp_path / "out", quant=None, calibrate=True)


def test_split_file(file, tiny_checkpoint, tmp_path):
    file(split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    expected = compiled(tiny_checkpoint, tmp_path / "b")
    for model in second, tmp_path:
        assert_same_model(artifact := compiled(model, tmp_path / "a"), expected)
        assert artifact.manifest["name"] == "tiny"
    third.unlink()
    with pytest.raises(KilnError, match=f"has no {third.name}"):
        locate(str(first))
    with pytest.raises(KilnError, match=r"split\.count is 3"):
        compiled(first.rename(tmp_path / "blob"), tmp_path / "a")


def test_tokenizer_template_and_sampling_come_from_the_file(file, tiny_checkpoint, tmp_path):
    artifact = compiled(
        file(metadata={"general.sampling.temp": 0.6, "tokenizer.ggml.eot_token_id": 0}), tmp_path / "out"
    )
    ours, theirs = (Tokenizer.from_file(str(each / "tokenizer.json")) for each in (artifact.folder, tiny_checkpoint))
    for text in CORPUS, *random_texts(50, ["<|im_end|>"]):
        assert ours.encode(text).ids == (ids := theirs.encode(text).ids)
        assert ours.decode(ids) == theirs.decode(ids)
    assert (artifact.folder / "chat_template.jinja").read_text() == CHATML
    assert (artifact.manifest["sampling"]["temperature"], artifact.manifest["stop_token_ids"]) == (0.6, [0, 2])


def test_the_cache_tells_files_in_one_folder_apart(file, tmp_path, monkeypatch):
    monkeypatch.setattr("kilnlm_compile.cache.compile_model", compiled)
    monkeypatch.setattr("kilnlm_compile.cache.DEFAULT_TARGETS", ())
    first = compile_cached(str(path := file({"": "Q8_0"})), None)
    other = tmp_path / "other.gguf"
    other.write_bytes(path.read_bytes())
    assert compile_cached(str(other), None) != first == compile_cached(str(path), None)
    assert compile_cached(str(file()), None) != first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": {UP: None}}, "tensor model.layers.1.mlp.up_proj.weight is missing"),
        ({"changes": {"token_embd.weight": None}}, "tensor token_embd.weight is missing"),
        ({"changes": {UP: np.ones((96, 160), np.float32)}}, rf"{UP} has shape \[96, 160\], but its metadata implies"),
        ({"changes": {UP: np.full((160, 96), np.nan, np.float32)}}, f"{UP} holds NaN"),
        ({"changes": {"blk.0.attn_sinks.weight": np.ones(6, np.float32)}}, "attn_sinks.weight has no place"),
        ({"changes": {"model.norm.weight": np.ones(96, np.float32)}}, "is also in tiny.gguf, as output_norm.weight"),
        (
            {"types": {UP: "I8"}, "changes": {UP: np.ones((160, 96), np.int8)}},
            f"{UP} is I8, which kilnlm does not read",
        ),
        ({"metadata": {"general.architecture": "mamba"}}, 'general.architecture is "mamba".*"llama"'),
        ({"metadata": {"general.type": "adapter"}}, 'general.type is "adapter"'),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count is 8"),
        ({"metadata": {"llama.attention.causal": False}}, "llama.attention.causal is false"),
        ({"metadata": {"llama.attention.head_count": [6, 3]}}, "head_count should be int"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope, which needs"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, 'tokenizer.ggml.model is "t5"'),
        ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, 'tokenizer.ggml.pre is "falcon"'),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "its tokenizer is not valid"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_bad_content(file, tmp_path, options, message):
    with pytest.raises(KilnError, match=rf"tiny\.gguf.*{message}"):
        compiled(file(**options), tmp_path / "out")


def test_bad_scale_among_kept_codes(file, tmp_path):
    blocks = np.full((160, 3 * 18), 255, np.uint8)
    with pytest.raises(KilnError, match=f"{UP} holds NaN"):
        compiled(file({"": "Q4_0"}, changes={UP: blocks}), tmp_path / "out", quant=None)


def test_damaged_file(file, tmp_path):
    data = (path := file()).read_bytes()
    for content, message in [
        *((data[:size], "is cut off") for size in (4, 30, 900, 3000, len(data) // 2, len(data) - 64)),
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(KilnError, match=rf"tiny\.gguf {message}"):
            compiled(path, tmp_path / "out")
    with pytest.raises(KilnError, match="There is no file"):
        locate(str(tmp_path / "absent.gguf"))


def vocabulary_tokenizer(path, changes=()):
    metadata = Config(path, read_header(Files.find(str(path.parent)), path.name).metadata | dict(changes))
    config = Config(path, {"model_type": metadata.values["general.architecture"]})
    export = gguf_tokenizer(metadata, "", config)
    return Tokenizer.from_buffer(export.files["tokenizer.json"])


def check_expected_ids(path, changes=()):
    tokenizer = vocabulary_tokenizer(path, changes)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == (ids := [*map(int, line.split())])
        assert tokenizer.decode(ids) in (text, unicodedata.normalize("NFC", text))
    return tokenizer


@pytest.mark.parametrize(("name", "folder"), [("llama-spm", "llama-2"), ("phi-3", "phi-3-mini-4k")])
def test_published_vocabulary(name, folder):
    ours = check_expected_ids(published(f"tokenizers/gguf/ggml-vocab-{name}.gguf"))
    theirs = Tokenizer.from_file(str(published(f"tokenizers/{folder}/tokenizer.json")))
    text = "<s><|user|>\nHow hot?<|end|>\n<|assistant|> Cone six</s>"
    assert ours.encode(text, add_special_tokens=False).ids == theirs.encode(text, add_special_tokens=False).ids
    assert ours.get_vocab_size() == theirs.get_vocab_size()


def test_a_vocabulary_that_was_converted_without_its_scores():
    path = published("tokenizers/gguf/ggml-vocab-llama-spm.gguf")
    check_expected_ids(path, {"tokenizer.ggml.scores": [-1000.0] * 32000})


def test_pieces_like_gemmas_match_sentencepiece(tmp_path):
    train_pieces(tmp_path, **LIKE_GEMMA)
    pieces = ModelProto.FromString((tmp_path / "tokenizer.model").read_bytes()).pieces
    values = {
        "model": "llama",
        "add_space_prefix": False,
        "tokens": [each.piece.replace("▁", " ") if each.type == each.USER_DEFINED else each.piece for each in pieces],
        "scores": [each.score for each in pieces],
        "token_type": [each.type for each in pieces],
    }
    metadata = Config(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    ours = Tokenizer.from_buffer(gguf_tokenizer(metadata, "", Config(tmp_path, {})).files["tokenizer.json"])
    theirs = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"), add_bos=True)
    for text in random_texts(200):
        assert ours.encode(text).ids == theirs.encode(text)


@pytest.fixture
def llama_cpp():
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("LLAMA_CPP does not name a checkout of llama.cpp")
    return Path(os.environ["LLAMA_CPP"])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "qwen2"])
def test_byte_level_vocabulary_of_llama_cpp(llama_cpp, name):
    check_expected_ids(llama_cpp / "models" / f"ggml-vocab-{name}.gguf")


@pytest.mark.thorough
def test_aquilas_vocabulary_of_llama_cpp(llama_cpp):
    path = llama_cpp / "models" / "ggml-vocab-aquila.gguf"
    metadata = Config(path, read_header(Files.find(str(path.parent)), path.name).metadata)
    export = gguf_tokenizer(metadata, "ggml-model-q4_0", Config(path, {"model_type": "llama"}))
    assert (export.eos_token_id, "###" in export.stop_strings) == (100007, True)
    ours, text = Tokenizer.from_buffer(export.files["tokenizer.json"]), "the human's questions (in 2023)"
    assert ours.encode(text).tokens == ["the", "Ġhuman", "'s", "Ġquestions", "Ġ(", "in", "Ġ20", "23", ")"]


@pytest.mark.thorough
def test_smollm2_from_the_converter_answers_as_from_safetensors(llama_cpp, real_checkpoint, real_artifact, tmp_path):
    converter = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", real_checkpoint(), "--outtype", "f16"]
    subprocess.run([*converter, "--outfile", tmp_path / "smol.gguf"], check=True, capture_output=True)
    artifact = compiled(tmp_path / "smol.gguf", tmp_path / "out", targets=["cpu"])
    ours, theirs = (kilnlm.load(folder, "cpu") for folder in (artifact.folder, real_artifact("135M", "f16")))
    for text in random_texts(300):
        assert ours.template.encode(turns := [{"role": "user", "content": text}]) == theirs.template.encode(turns)
    turns = [{"role": "user", "content": "Why are 2 of my 15 pots cracked?"}]
    first, second = (
        [chunk.text for chunk in model.chat(turns, max_tokens=64, temperature=0)] for model in (ours, theirs)
    )
    assert first == second

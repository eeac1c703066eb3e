"""Whole models with an 8-bit cache, against float32 transformers and against themselves."""

import functools
import json

import numpy as np
import pytest
from emulated_driver import EmulatedDriver, Emulator
from safetensors.numpy import load_file, save_file

import kilnlm
from checkpoints import make_checkpoint
from family_cases import POSITIONS
from kilnlm.cli import main
from kilnlm.tuning.variants import with_variants
from kilnlm_compile.pipeline import compile_model
from test_family_logits import logits_of, reference_model

pytestmark = pytest.mark.usefixtures("one_instruction_set")
thorough = pytest.mark.thorough

IDS = np.random.default_rng(0).integers(256, size=600).tolist()
# Of the logits' own size, as root mean squares.
TOLERANCE = 0.02
# One layer of two slides, and heads are normalised.
USUAL = "qwen3"


@pytest.fixture(scope="module")
def artifact(family_checkpoint):
    @functools.cache
    def make(name, target):
        folder = family_checkpoint(name)
        return compile_model(folder, folder.with_name(target), quant="f16", kv_cache="q8", targets=[target])

    return make


def error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def logits_after(model, ids):
    list(model.generate(ids, max_tokens=1))
    return model.engine.last_logits()


@pytest.mark.parametrize(
    ("name", "device"),
    [
        pytest.param(name, device, marks=() if (name, device) == (USUAL, "cpu") else thorough)
        for name in (USUAL, "qwen2", "gemma2")
        for device in ("cpu", "webgpu")
    ],
)
def test_logits_match_in_prefill_and_decoding(family_checkpoint, artifact, name, device):
    """On the GPU, loading also checks each kernel against the plan's own figures."""
    expected = logits_of(reference_model(family_checkpoint(name)), IDS)
    with kilnlm.load(artifact(name, device).folder, device=device) as model:
        assert error(model.logits(IDS), expected) < TOLERANCE
        for end in 599, 600, 590, 50, 51:
            assert error(logits_after(model, IDS[:end]), expected[end - 1]) < 2 * TOLERANCE


@thorough
@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_a_large_key_bias_in_slow_pairs_costs_no_accuracy(tmp_path, device):
    config = {"head_dim": 64, "rope_theta": 1e6, "max_position_embeddings": POSITIONS}
    folder = make_checkpoint(tmp_path / "checkpoint", model_type="qwen2", **config)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.bias"].reshape(-1, 64)[:, [29, 30, 62, 63]] += [130, -90, 50, -120]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    compiled = compile_model(folder, tmp_path / "out", quant="f16", kv_cache="q8", targets=[device])
    with kilnlm.load(compiled.folder, device=device) as model:
        assert error(model.logits(IDS), logits_of(reference_model(folder), IDS)) < TOLERANCE


@thorough
def test_logits_match_on_emulated_cuda(family_checkpoint, artifact, monkeypatch, tmp_path):
    compiled, expected = artifact(USUAL, "cuda"), logits_of(reference_model(family_checkpoint(USUAL)), IDS[:50])
    EmulatedDriver(emulator := Emulator(tmp_path), monkeypatch)
    emulator.precompile([each["source"] for each in with_variants(compiled.plan("cuda"), {})["kernels"].values()])
    with kilnlm.load(compiled.folder, device="cuda", portable=True) as model:
        assert error(model.logits(IDS[:50]), expected) < TOLERANCE
        for end in 49, 50:
            assert error(logits_after(model, IDS[:end]), expected[end - 1]) < 2 * TOLERANCE


def test_no_bit_depends_on_threads_steps_or_what_a_page_held(artifact):
    folder, rng = artifact(USUAL, "cpu").folder, np.random.default_rng(1)
    with kilnlm.load(folder, threads=1) as model:
        whole = model.logits(IDS)
    with kilnlm.load(folder, threads=2, speculate=False) as model:
        model.logits(IDS[::-1])
        for start in rng.integers(1, len(IDS) - 12, 8):
            for end in start, start + 1, start + 12:
                np.testing.assert_array_equal(logits_after(model, IDS[:end]), whole[end - 1])


def test_a_sequence_goes_on_from_a_copy_of_a_shared_page(artifact):
    with kilnlm.load(artifact(USUAL, "cpu").folder, threads=1, cache_mb=10, speculate=False) as model:
        ids = IDS[:50] + IDS[100:103]
        alone = model.logits(ids)[-1]
        model.reset()
        logits_after(model, IDS[:70])
        list(stream := model.generate(ids, max_tokens=1))
        assert stream.cached_tokens == 50
        np.testing.assert_array_equal(model.engine.last_logits(), alone)


def test_inspect_foretells_and_reports_it(family_checkpoint, artifact, capsys):
    def inspect(*arguments):
        capsys.readouterr()
        assert main(["inspect", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    actual, estimate = (
        inspect(artifact(USUAL, "cpu").folder),
        inspect(family_checkpoint(USUAL), "--quant=f16", "--kv-cache=q8"),
    )
    assert actual["spec"]["kv_cache"] == estimate["spec"]["kv_cache"] == "q8"
    assert actual["targets"]["cpu"]["memory_bytes"] == estimate["targets"]["cpu"]["memory_bytes"]
    # Keys and values of two heads, each 32 bytes and a scale.
    assert artifact(USUAL, "cpu").plan("cpu")["buffers"]["cache.0"]["bytes"] == POSITIONS * 2 * 2 * (32 + 4)


@thorough
def test_a_checkpoint_is_cached_once_for_each_format(tiny_checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    monkeypatch.setattr("kilnlm_compile.cache.DEFAULT_TARGETS", ("cpu",))
    for options, compiles in (
        (["--kv-cache=q8"], True),
        ([], True),
        (["--kv-cache=f16"], False),
        (["--kv-cache=q8"], False),
    ):
        assert main(["run", str(tiny_checkpoint), "--prompt=Hello", "--max-tokens=2", *options]) == 0
        assert ("Compiling" in capsys.readouterr().err) == compiles
    specs = [json.loads(path.read_text())["spec"] for path in tmp_path.rglob("kilnlm.json")]
    assert sorted(spec.get("kv_cache", "f16") for spec in specs) == ["f16", "q8"]


def test_a_format_that_cannot_be_had_is_refused(family_checkpoint, artifact, tmp_path, capsys):
    source, compiled = family_checkpoint(USUAL), artifact(USUAL, "cpu").folder
    for arguments, message in [
        (["compile", source, "-o", tmp_path / "out", "--kv-cache=q4"], "no KV cache format 'q4'. Choose from f16, q8"),
        (["inspect", source, "--kv-cache="], "no KV cache format ''"),
        (["inspect", compiled, "--kv-cache=q8"], "compiled already"),
        (["run", compiled, "--prompt=Hello", "--kv-cache=f16"], "with --kv-cache q8 and not f16"),
    ]:
        assert main(list(map(str, arguments))) == 1
        assert message in capsys.readouterr().err

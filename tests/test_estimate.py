"""`kilnlm inspect` on a checkpoint, against what compiling it gives."""

import json
import re

import pytest

from checkpoints import edit_json
from exports import write_gguf, write_mlc
from kilnlm.cli import main
from kilnlm_compile.pipeline import compile_model
from text_cases import published


@pytest.fixture
def inspect(capsys):
    def run(model, *options):
        capsys.readouterr()
        assert main(["inspect", str(model), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def assert_foretold(estimate, actual):
    for key in "quant", "context_length":
        assert estimate[key] == actual[key]
    for name, target in actual["targets"].items():
        assert estimate["targets"][name]["memory_bytes"] == target["memory_bytes"]
    # The shards have headers too.
    assert 0 < actual["weight_bytes"] - estimate["weight_bytes"] < 4096


def test_the_defaults(inspect, tiny_checkpoint, tiny_artifact):
    estimate = inspect(tiny_checkpoint)
    assert_foretold(estimate, inspect(tiny_artifact))
    assert estimate["checkpoint_bytes"] == (tiny_checkpoint / "model.safetensors").stat().st_size
    texts = sum((tiny_artifact / name).stat().st_size for name in ("tokenizer.json", "chat_template.jinja"))
    assert estimate["bytes"] == estimate["weight_bytes"] + texts


@pytest.mark.parametrize(
    "kind", ["mlc", *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("options", "gguf"))]
)
def test_other_formats(kind, inspect, tiny_checkpoint, tmp_path):
    model, options = tiny_checkpoint, {"quant": "q8", "context": 100}
    if kind == "gguf":
        model, options = (
            write_gguf(tiny_checkpoint, tmp_path / "a.gguf", {"blk": "Q4_0", "embd": "Q4_0", "output": "Q8_0"}),
            {},
        )
    elif kind == "mlc":
        model, options = write_mlc(tiny_checkpoint, tmp_path / "mlc", "q4f16_1"), {}
    estimate = inspect(model, *(f"--{name}={value}" for name, value in options.items()))
    assert_foretold(estimate, inspect(compile_model(model, tmp_path / "out", targets=["webgpu"], **options).folder))
    assert estimate["checkpoint_bytes"] > estimate["weight_bytes"] / 2


def test_a_config_alone_with_a_context_too_long_for_a_browser(checkpoint_copy, capsys):
    for name in "model.safetensors", "tokenizer.json":
        (checkpoint_copy / name).unlink()
    edit_json(checkpoint_copy / "config.json", max_position_embeddings=2**20, head_dim=32)
    assert main(["inspect", str(checkpoint_copy)]) == 0
    assert re.search(r"^context +4096 tokens$", capsys.readouterr().out, re.MULTILINE)
    assert main(["inspect", str(checkpoint_copy), "--context", str(2**20)]) == 0
    output = capsys.readouterr()
    # Keys and values of two layers, each two heads of 32 halves.
    assert f"the cache is {2 * 2 * 2 * 32 * 2 * 2**20 / 1e6:,.1f} MB" in output.out
    assert "can be at most" in output.out
    assert "leave out the tokenizer" in output.err


@pytest.mark.thorough
def test_the_cache_of_a_sliding_model_stops_growing(inspect):
    folder = published("configs/Mistral-7B-v0.1")
    short, long = (inspect(folder, "--context", context)["targets"]["cpu"] for context in ("8192", "32768"))
    assert short["cache_bytes"] == long["cache_bytes"]


def test_options_that_do_not_apply_are_refused(tiny_checkpoint, tiny_artifact, capsys):
    for model, option, message in [
        (tiny_artifact, "--context=64", "compiled already"),
        (tiny_checkpoint, "--verify", "is for an artifact"),
        (tiny_checkpoint, "--quant=q9", "no weight format 'q9'"),
        (tiny_checkpoint, "--context=0", "must be 2 to 512"),
    ]:
        assert main(["inspect", str(model), option]) == 1
        assert message in capsys.readouterr().err

"""A bad checkpoint or option gets a message that names the cause, and an earlier artifact stays whole."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints import edit_json, folder_contents, make_checkpoint
from commands import fail
from kilnlm import KilnError
from kilnlm_compile.pipeline import compile_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refused(tiny_checkpoint, tmp_path):
    output = tmp_path / "parent" / "out"
    compile_model(tiny_checkpoint, output, targets=(), calibrate=False)
    before = folder_contents(output.parent)

    def check(model, message, **options):
        with pytest.raises(KilnError, match=message):
            compile_model(model, output, **{"targets": ()} | options)
        assert list(output.parent.iterdir()) == [output]
        assert folder_contents(output.parent) == before

    return check


def one_value(value, shape=(160, 96)):
    values = np.zeros(shape, np.float32)
    values.flat[-1] = value
    return values


@pytest.mark.parametrize(
    ("name", "values", "problem"),
    [
        (UP, None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        (UP, np.zeros((96, 160), np.float32), r"has shape \[96, 160\], but config.json implies \[160, 96\]"),
        (UP, np.zeros((160, 96), np.int8), "is I8"),
        (UP, one_value(np.nan), "holds NaN"),
        (UP, one_value(-np.inf), "holds NaN or infinity"),
        (UP, one_value(-70_000), "holds a value of size 70000, which overflows f16"),
        ("model.norm.weight", one_value(np.nan, 96), "holds NaN"),
        ("model.layers.0.self_attn.q_proj.bias", np.zeros(96, np.float32), "has no place"),
        ("model.layers.2.mlp.up_proj.weight", one_value(1), "has no place"),
    ],
)
def test_bad_tensor(checkpoint_copy, refused, name, values, problem):
    path = checkpoint_copy / "model.safetensors"
    save_file({key: value for key, value in (load_file(path) | {name: values}).items() if value is not None}, path)
    refused(checkpoint_copy, f"model.safetensors: tensor {name} {problem}")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is cut off"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is cut off"),
        ("model.safetensors", lambda data: b"", "model.safetensors is cut off"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", lambda data: data[:-10], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "config.json is damaged"),
        ("config.json", None, "has no config.json"),
        ("generation_config.json", lambda data: b"\xff", "generation_config.json is not valid JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_damaged_file(checkpoint_copy, refused, file, change, message):
    path = checkpoint_copy / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    refused(checkpoint_copy, message)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba.*Supported: llama"),
        ("config.json", {"tie_word_embeddings": True}, "lm_head.weight differs.*tie_word_embeddings"),
        ("config.json", {"vocab_size": 290}, "vocab_size is 290, but the tokenizer has 301"),
        ("config.json", {"eos_token_id": [2, 301]}, "eos_token_id holds 301"),
        ("generation_config.json", {"top_p": 1.5}, "generation_config.json: top_p is 1.5"),
        ("generation_config.json", {"top_k": 2**53}, "generation_config.json: top_k is 9007199254740992"),
    ],
)
def test_config_at_odds_with_the_checkpoint(checkpoint_copy, refused, file, change, message):
    edit_json(checkpoint_copy / file, **change)
    refused(checkpoint_copy, message)


def test_shard_that_is_repeated_or_missing(tmp_path, refused):
    checkpoint = make_checkpoint(tmp_path / "sharded", max_shard_size="200KB")
    first, second, *_ = sorted(checkpoint.glob("*.safetensors"))
    shutil.copy(first, second)
    refused(checkpoint, f"{second.name}: tensor .* is also in {first.name}")
    second.unlink()
    refused(checkpoint, f"has no {second.name}, which model.safetensors.index.json lists")
    edit_json(checkpoint / "model.safetensors.index.json", weight_map={UP: "../other.safetensors"})
    refused(checkpoint, "other.safetensors, which is not beside it")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "q2"}, "q2.*q3, q4, q8, f16"),
        ({"context": 513}, "512 for this model, not 513"),
        ({"context": 0}, "not 0"),
        ({"targets": ["tpu"]}, "tpu"),
        ({"targets": ["cpu"], "platforms": ["plan9-mips"]}, "plan9-mips"),
        ({"targets": ["webgpu"], "platforms": ["all"]}, "cpu is not among the targets"),
    ],
)
def test_bad_option(tiny_checkpoint, refused, options, message):
    refused(tiny_checkpoint, message, **options)


def test_model_that_is_no_folder(tiny_checkpoint, tmp_path, refused):
    refused(tmp_path / "absent", "There is no folder or file .*absent")
    refused(tiny_checkpoint / "model.safetensors", "is a file. Give the folder")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "no folder or hub model some/model"),
        (403, "GatedRepo", "some/model is gated"),
        (400, "", "fetching it from the hub failed"),
    ],
)
def test_hub_refuses(tmp_path, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        assert message in fail("compile", "some/model", "-o", tmp_path / "out", env=os.environ | hub)
        server.shutdown()
    assert not (tmp_path / "out").exists()

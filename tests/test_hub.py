"""What is downloaded from the hub, and when. A local server stands in for it."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import HfApi, constants

from checkpoints import folder_contents
from exports import assert_same_model, compiled, write_gguf, write_mlc
from kilnlm import KilnError
from kilnlm_compile.estimate import estimate
from kilnlm_compile.readers import gguf_file
from kilnlm_compile.source import locate

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """One repository, `some/model`. As on the real hub, anyone may list a gated one."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "some/model" not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.reply(200, {}, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            self.reply(200, {}, json.dumps({"id": "some/model", "sha": COMMIT}).encode())
        elif self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            headers = {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(files[name])}"}
            self.reply(206, headers, files[name][int(span[1]) : int(span[2]) + 1])
        else:
            self.server.fetched.add(name)
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def hub(tiny_checkpoint, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched, server.token = folder_contents(tiny_checkpoint), set(), None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # The client has read its environment by now.
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_anyone")
        yield server
        server.shutdown()


def test_only_the_needed_files_come_and_the_weights_last(hub, tiny_checkpoint, tmp_path):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(
        ["pytorch_model.bin", "model.gguf", "tokenizer.model", "modeling.py", "onnx/a.json"], b"?"
    )
    assert locate("some/model").config.values["model_type"] == "llama"
    assert hub.fetched == {"config.json"}
    with pytest.raises(KilnError, match="context"):
        compiled("some/model", tmp_path / "a", context=10_000)
    assert "model.safetensors" not in hub.fetched
    assert_same_model(compiled("some/model", tmp_path / "a"), compiled(tiny_checkpoint, tmp_path / "b"))
    assert hub.fetched == needed


def test_a_gated_model_needs_the_token(hub, tmp_path, monkeypatch):
    hub.token = "hf_member"
    with pytest.raises(KilnError, match=r"some/model is gated.*hf auth login"):
        compiled("some/model", tmp_path / "out")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    compiled("some/model", tmp_path / "out")


@pytest.mark.parametrize("fill_cache", ["kilnlm", "file by file", "config only", None])
def test_offline(hub, tmp_path, monkeypatch, fill_cache):
    if fill_cache == "kilnlm":
        compiled("some/model", tmp_path / "out")
    elif fill_cache == "config only":
        assert locate("some/model").config
    elif fill_cache:
        client = HfApi()
        for name in hub.files:
            client.hf_hub_download("some/model", name, revision=client.resolve_revision("some/model"))
    hub.files = None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if fill_cache in ("kilnlm", "file by file"):
        compiled("some/model", tmp_path / "out")
    else:
        with pytest.raises(KilnError, match="HF_HUB_OFFLINE is set, and the cache lacks"):
            compiled("some/model", tmp_path / "out")


@pytest.mark.parametrize(("header_bytes", "downloads"), [(2**15, set()), (2**10, {"q8/tiny[1].gguf"})])
def test_one_gguf_of_several(hub, tiny_checkpoint, tmp_path, monkeypatch, header_bytes, downloads):
    monkeypatch.setattr(gguf_file, "HEADER_BYTES", header_bytes)
    file = write_gguf(tiny_checkpoint, tmp_path / "a.gguf", changes={"rope_freqs.weight": np.full(8, 2, np.float32)})
    hub.files = {"tiny.gguf": b"?", "q8/tiny[1].gguf": file.read_bytes()}
    with pytest.raises(KilnError, match=r"several GGUF files.*q8/tiny\[1\].gguf, tiny.gguf"):
        locate("some/model")
    assert locate("some/model/q8/tiny[1].gguf").config.values == locate(str(file)).config.values
    assert hub.fetched == downloads
    assert_same_model(compiled("some/model/q8/tiny[1].gguf", tmp_path / "a"), compiled(file, tmp_path / "b"))
    assert hub.fetched == {"q8/tiny[1].gguf"}


def test_mlc_folder(hub, tiny_checkpoint, tmp_path):
    folder = write_mlc(tiny_checkpoint, tmp_path / "mlc", "q4f16_1")
    hub.files = folder_contents(folder) | {"model.wasm": b"?"}
    assert_same_model(compiled("some/model", tmp_path / "a"), compiled(folder, tmp_path / "b"))
    assert hub.fetched == set(folder_contents(folder))


def test_sizing_a_model_downloads_no_weights(hub):
    assert estimate("some/model")["checkpoint_bytes"] == len(hub.files["model.safetensors"])
    assert "model.safetensors" not in hub.fetched

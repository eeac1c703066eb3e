"""A load's peak of memory, as Linux counts it, is under the model's size plus three shards."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from runtime_page import MANIFEST, MODEL

SHARD_BYTES = 24 * 2**20
SHARDS = 6
PAGE = """<script type="module">
  import { load } from "./kilnlm.js";
  load("%s", { device: "wasm", %s }).then(() => "loaded", () => "failed").then((end) => fetch(`outcome/${end}`));
</script>"""
# Its own services stay off the network.
FLAGS = ["--headless", "--no-sandbox", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def add_ballast(server):
    """Full shards of weights that no kernel reads."""
    names = [f"weights/ballast{index}" for index in range(SHARDS)]
    for name in names:
        server.publish(MODEL, name, os.urandom(4096) * (SHARD_BYTES // 4096))
    tensors = {name: {"file": name, "offset": 0, "bytes": SHARD_BYTES} for name in names}
    server.edit_json(MANIFEST, tensors=json.loads(server.read(MANIFEST))["tensors"] | tensors)
    ballast = {"bytes": SHARDS * SHARD_BYTES, "tensors": names}
    server.edit_plan(MODEL, lambda plan: plan["buffers"].update(ballast=ballast), "wasm")


def renderer_peaks(session):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            line = (process / "cmdline").read_bytes()
            if os.getsid(int(process.name)) == session and b"--type=renderer" in line and b"webui" not in line:
                yield 1024 * int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])


def peak_of_a_load(chromium, profile, server, options=""):
    """In a browser that nothing drives, because a debugger keeps copies of what a tab downloads."""
    server.replaced["index.html"] = (PAGE % (MODEL, options)).encode()
    server.requested.clear()
    line = [chromium, *FLAGS, f"--user-data-dir={profile}", server.url]
    with subprocess.Popen(line, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while time.monotonic() < deadline and not any(name.startswith("outcome/") for name in server.requested):
                time.sleep(0.05)
            assert "outcome/loaded" in server.requested
            return max(renderer_peaks(process.pid))
        finally:
            process.send_signal(signal.SIGINT)


def test_peak_is_under_the_model_and_three_shards(chromium, serve, tiny_site, tmp_path):
    server = serve(tiny_site)
    empty = peak_of_a_load(chromium, tmp_path, server)
    add_ballast(server)
    for source, options in {"network": "", "cache": "", "caller's fetch": "fetch, cache: false"}.items():
        shards = (peak_of_a_load(chromium, tmp_path, server, options) - empty) / SHARD_BYTES
        print(source, shards)
        assert (f"{MODEL}weights/ballast0" in server.requested) == (source != "cache")
        assert SHARDS <= shards < SHARDS + 3, source

"""A load's peak of memory, as Linux counts it, is under the model's size plus three shards."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from runtime_page import MANIFEST, MODEL, Runtime

SHARD_BYTES = 24 * 2**20
SHARDS = 8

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


def renderers(browser):
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return [Path(f"/proc/{process['id']}") for process in processes if process["type"] == "renderer"]


def kilobytes(process, field):
    return int(re.search(rf"{field}:\s*(\d+)", (process / "status").read_text())[1])


def test_peak_is_under_the_model_and_three_shards(browser, page, serve, tiny_site):
    server = serve(tiny_site)

    def peak_of_a_load(options="{}"):
        """In a new tab, and so in a new process, whose code and heap are the same for every model."""
        before = {process: kilobytes(process, "VmHWM") for process in renderers(browser)}
        with page.context.new_page() as tab:
            Runtime(tab, server, worker=True).open().run(f"kilnlm.load({MODEL!r}, {options}).then(Boolean)")
            after = {process: kilobytes(process, "VmHWM") for process in renderers(browser)}
        return 1024 * after[max(after, key=lambda process: after[process] - before.get(process, 0))]

    empty = peak_of_a_load()
    add_ballast(server)
    for source, options in {"network": "{}", "cache": "{}", "caller's fetch": "{ fetch, cache: false }"}.items():
        shards = (peak_of_a_load(options) - empty) / SHARD_BYTES
        print(source, shards)
        assert SHARDS <= shards < SHARDS + 3, source

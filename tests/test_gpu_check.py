"""The folder behind `make gpu-check`, small, on whatever Vulkan adapter there is."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

BUNDLE = Path(__file__).parents[1] / "benchmarks" / "gpu_check" / "bundle.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu") / "check"
    subprocess.run([sys.executable, BUNDLE, folder, "--small", "--devices", "vulkan"], check=True)
    # It has to run without the compiler.
    (folder / "tvm.py").write_text("raise ImportError")
    return folder


def run(folder, *options):
    return subprocess.run([sys.executable, folder, *options], capture_output=True, text=True)


def test_it_checks_and_times_a_model(folder):
    done = run(folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"depth 3: prefill [\d,]+ tok/s, decode [\d,.]+ tok/s, \d+% of the bandwidth", done.stdout)
    for text in "qkv.q4/1 ", "%: right", "dlight f32", "3 parts passed":
        assert text in done.stdout


@pytest.mark.thorough
def test_wrong_logits_fail_it(folder):
    path = folder / "Tiny-q4" / "vulkan.json.gz"
    plan = json.loads(gzip.decompress(path.read_bytes()))
    for launch in (each for program in plan["stages"]["layers"] for each in program["launches"]):
        launch["groups"] *= not launch["kernel"].startswith("rotations")
    path.write_bytes(gzip.compress(json.dumps(plan).encode()))
    done = run(folder, "--only", "on vulkan")
    assert (done.returncode, "%: WRONG" in done.stdout) == (1, True)

"""Every case of the table, in every variant, on every device that this machine has or can emulate."""

import os
import platform
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from arm64_python import arm64_command
from kernel_cases import bundle, table, write_bundle
from kernel_runner import check, lacking, runs_here

from kilnlm.devices.native import this_platform
from kilnlm_compile.graph import Kernel
from kilnlm_compile.kernels.cpu.attention import Attention
from kilnlm_compile.kernels.cpu.isa import AVX2, AVX512_VNNI, ISAS
from kilnlm_compile.kernels.state import Heads
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.targets.cpu import build_library
from kilnlm_compile.targets.linker import PLATFORMS

HOST = PLATFORMS[this_platform()]
NATIVE = ["webgpu", *(isa.name for isa in ISAS if isa.architecture == HOST.architecture)]
RUNNER = Path(__file__).with_name("kernel_runner.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("libraries")


@pytest.mark.parametrize(("target", "name"), [(target, name) for target in NATIVE for name in table(target)])
def test_kernel_matches_numpy(target, name, folder):
    built = bundle(target) if target == "webgpu" else bundle(target, HOST.name)
    if not runs_here(built):
        pytest.skip(f"this processor has no {target}")
    if missing := lacking(built["cases"][name]):
        pytest.skip(f"this adapter has no {missing}")
    check(built, built["cases"][name], folder)


@pytest.mark.skipif(sys.platform != "linux", reason="needs lavapipe")
@pytest.mark.parametrize("width", [pytest.param(4, marks=pytest.mark.thorough), 16])
def test_subgroup_kernels_match_numpy_at_other_widths(width, tmp_path):
    """A subgroup of lavapipe is one vector, which is usually eight lanes. Its cache would ignore the change."""
    cases = {name: bundle("webgpu")["cases"][f"q4 residual: {name}"] for name in ("subgroup", "int8")}
    settings = {"LP_NATIVE_VECTOR_WIDTH": str(32 * width), "MESA_SHADER_CACHE_DISABLE": "true"}
    settings["WGPUPY_WGPU_ADAPTER_NAME"] = f"{32 * width} bits"
    command = [sys.executable, RUNNER, write_bundle("webgpu", tmp_path, {"cases": cases})]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert "kernel cases: 2 right, 0 wrong" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("isa", "processor"), [("neondot", "cortex-a76"), ("neon", "cortex-a53")])
def test_arm64_kernels_match_numpy_under_emulation(isa, processor, folder):
    done = subprocess.run(
        [*arm64_command(processor), RUNNER, write_bundle(isa, folder)], capture_output=True, text=True
    )
    assert f"kernel cases: {len(table(isa))} right, 0 wrong" in done.stdout, done.stdout + done.stderr


@pytest.fixture(scope="module")
def portable_artifact(tiny_checkpoint, tmp_path_factory):
    folder, platforms = tmp_path_factory.mktemp("portable") / "tiny", [HOST.name, "linux-arm64"]
    return compile_model(tiny_checkpoint, folder, targets=["cpu"], platforms=platforms, calibrate=False)


MAGIC = {"linux": b"\x7fELF", "macos": b"\xcf\xfa\xed\xfe", "windows": b"MZ"}


@pytest.mark.parametrize("name", PLATFORMS)
def test_the_pool_links_in_each_platforms_format(name):
    isa = next(isa for isa in ISAS if isa.architecture == PLATFORMS[name].architecture)
    assert build_library({}, isa, PLATFORMS[name])[1].startswith(MAGIC[PLATFORMS[name].system])


@pytest.mark.parametrize(("isa", "quantized"), [(AVX2, False), (AVX512_VNNI, True)], ids=["f16", "q8"])
def test_attention_needs_no_stack_probe_on_windows(isa, quantized):
    heads = partial(Heads, quantized=quantized)
    forms = {"whole": Attention(heads(32, 32, 96), 32, shared=True), "split": Attention(heads(4, 1, 256), split=True)}
    kernels = {name: Kernel(template, ("cache", "out", "queries", "state")) for name, template in forms.items()}
    assert build_library(kernels, isa, PLATFORMS["windows-x86_64"])[1].startswith(MAGIC["windows"])


@pytest.mark.thorough
def test_every_platform_gets_libraries_in_its_own_format(tiny_checkpoint, tmp_path):
    artifact = compile_model(tiny_checkpoint, tmp_path / "tiny", targets=["cpu"], platforms=["all"], calibrate=False)
    libraries = artifact.plan("cpu")["libraries"]
    assert [library["platform"] for library in libraries] == [name for name in PLATFORMS for _ in range(2)]
    for library in libraries:
        assert (artifact.folder / library["file"]).read_bytes().startswith(MAGIC[library["platform"].split("-")[0]])


def answer(command, artifact):
    script = (
        "import kilnlm, sys; model = kilnlm.load(sys.argv[1], device='cpu');"
        "print(model.device.description.split(',')[0], model.logits(range(40)).argmax(1).tolist())"
    )
    return subprocess.run([*command, "-c", script, artifact.folder], capture_output=True, text=True)


@pytest.mark.parametrize(("processor", "isa"), [("cortex-a76", "neondot"), ("cortex-a53", "neon")])
def test_a_cross_compiled_model_runs_on_the_best_kernels_there(portable_artifact, processor, isa):
    here, there = answer([sys.executable], portable_artifact), answer(arm64_command(processor), portable_artifact)
    assert there.stdout == f"{isa} {here.stdout.split(' ', 1)[1]}", there.stderr


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_an_old_processor_is_told_what_it_lacks(portable_artifact):
    done = answer(["qemu-x86_64", "-cpu", "SandyBridge", sys.executable], portable_artifact)
    assert "KilnError: This processor lacks AVX2, FMA3, F16C" in done.stderr

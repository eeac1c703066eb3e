"""The table of kernel cases on each WebAssembly module, in Node."""

import base64
import json
import subprocess
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import bundle, table
from kernel_rig import CONTEXT, Rig
from kernel_runner import compare, open_device, runs_here

from kilnlm.devices.base import Call
from kilnlm.devices.native import this_platform
from kilnlm.plan import STATE
from kilnlm_compile.graph import Resources
from kilnlm_compile.kernels.cpu.isa import ISAS
from kilnlm_compile.kernels.cpu.wasm import WASM_ISAS
from kilnlm_compile.operators import Bounds
from kilnlm_compile.targets import cpu, wasm

DRIVER = Path(__file__).parents[2] / "runtime_web/test/wasm_driver.ts"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`run(code, case)` gives the bytes of each buffer that the case expects something of."""

    @cache
    def node(code):
        path = tmp_path_factory.mktemp("wasm") / "kernels.wasm"
        path.write_bytes(code)
        version = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
        flags = ["--experimental-wasm-relaxed-simd"] if version.startswith("v20.") else []
        command = ["node", *flags, "--import", "tsx", DRIVER, path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return processes.enter_context(subprocess.Popen(command, cwd=DRIVER.parent, text=True, **pipes))

    def run(code, case):
        arrays = {name: case["contents"][name] for name in case["plan"]["buffers"] if name in case["contents"]}
        contents = {
            name: base64.b64encode(a.tobytes()).decode() for name, a in (arrays | {STATE: case["state"]}).items()
        }
        request = {"plan": case["plan"], "contents": contents, "rows": case["rows"], "wanted": list(case["expected"])}
        print(json.dumps(request), file=node(code).stdin, flush=True)
        results = map(base64.b64decode, json.loads(node(code).stdout.readline()))
        return dict(zip(case["expected"], results, strict=True))

    with ExitStack() as processes:
        yield run


@pytest.mark.parametrize(("variant", "name"), [(isa.name, name) for isa in WASM_ISAS for name in table(isa.name)])
def test_kernel_matches_numpy(run, variant, name):
    case = bundle(variant)["cases"][name]
    for buffer, data in run(bundle(variant)["code"], case).items():
        compare(case, buffer, data)


def test_relaxed_simd_gives_the_bits_of_native_code(run, tmp_path):
    ours = [isa for isa in reversed(ISAS) if this_platform().endswith(isa.architecture)]
    native, module = bundle(ours[0].name, this_platform()), bundle("relaxed-x86")
    if not runs_here(native):
        pytest.skip(f"this processor has no {ours[0].name}")
    different = []
    # A draw's sums depend on the width of vectors, and feed nothing.
    for name, case in ((name, case) for name, case in native["cases"].items() if not name.startswith("sample")):
        with closing(open_device(native, case, tmp_path)) as device:
            device.submit(case["state"], [Call("layers", 0, case["rows"])])
            results = run(module["code"], module["cases"][name])
            different += [name for buffer, data in results.items() if device.read(buffer, len(data))() != data]
    assert different == []


@dataclass(frozen=True)
class ThereAndBack:
    count: int
    name = "there_and_back"
    grid = (1, 1)

    def emit(self, k):
        with k.loop(self.count // 4) as at:
            k.store_halves("halves", 4 * at, k.buffer("x", "float32x4")[at])
            k.buffer("out", "float32x4")[at] = k.from_halves(k.memory("halves", "float16").load(4 * at, 4))


def test_every_f16_and_the_floats_between_them_convert_as_in_numpy(run):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact + np.roll(exact, 1)) / 2
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x, resources = np.concatenate([x, -x]), Resources()
    rig = Rig(cpu.CpuOperators, resources, Bounds(1, CONTEXT), 1, 0)
    arrays = {"x": x, "out": x * 0, "halves": np.zeros(len(x), np.float16)}
    rig.ops.launch(ThereAndBack(len(x)), **{name: rig.buffer(name, array) for name, array in arrays.items()})
    stages = {"layers": [{"launches": rig.ops.graph.lower()}]}
    code, kernels = wasm.build_module({name: kernel for kernel, name in resources.kernels.items()}, WASM_ISAS[0])
    plan = {"buffers": resources.buffers, "stages": stages, "kernels": kernels}
    expected = {"halves": x.astype(np.float16).tobytes(), "out": x.astype(np.float16).astype(np.float32).tobytes()}
    case = {"plan": plan, "contents": rig.contents, "state": rig.state, "rows": 1, "expected": expected}
    assert run(code, case) == expected

"""The table of kernel cases on each WebAssembly module, in Node."""

import base64
import json
import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from kernel_cases import bundle, table
from kernel_runner import compare

from kilnlm.plan import STATE
from kilnlm_compile.kernels.cpu.wasm import WASM_ISAS

DRIVER = Path(__file__).parents[2] / "runtime_web/test/wasm_driver.ts"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`run(variant, case)` gives the bytes of each buffer that the case expects something of."""

    @cache
    def node(variant):
        path = tmp_path_factory.mktemp("wasm") / f"{variant}.wasm"
        path.write_bytes(bundle(variant)["code"])
        version = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout
        flags = ["--experimental-wasm-relaxed-simd"] if version.startswith("v20.") else []
        command = ["node", *flags, "--import", "tsx", DRIVER, path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return processes.enter_context(subprocess.Popen(command, cwd=DRIVER.parent, text=True, **pipes))

    def run(variant, case):
        arrays = {name: case["contents"][name] for name in case["plan"]["buffers"] if name in case["contents"]}
        contents = {
            name: base64.b64encode(a.tobytes()).decode() for name, a in (arrays | {STATE: case["state"]}).items()
        }
        request = {"plan": case["plan"], "contents": contents, "rows": case["rows"], "wanted": list(case["expected"])}
        print(json.dumps(request), file=node(variant).stdin, flush=True)
        results = map(base64.b64decode, json.loads(node(variant).stdout.readline()))
        return dict(zip(case["expected"], results, strict=True))

    with ExitStack() as processes:
        yield run


@pytest.mark.parametrize(("variant", "name"), [(isa.name, name) for isa in WASM_ISAS for name in table(isa.name)])
def test_kernel_matches_numpy(run, variant, name):
    case = bundle(variant)["cases"][name]
    for buffer, data in run(variant, case).items():
        compare(case, buffer, data)

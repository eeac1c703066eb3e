"""The `wasm` target: the CPU's plan, and a module for each kind of SIMD."""

import hashlib
import json
from collections.abc import Mapping

from kilnlm import plan
from kilnlm.devices.native import RUN, SERVE
from kilnlm_compile.graph import Kernel
from kilnlm_compile.kernels.cpu.isa import Isa
from kilnlm_compile.kernels.cpu.wasm import WASM_ISAS, WasmBuilder
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets import cpu
from kilnlm_compile.targets.linker import run_linker
from kilnlm_compile.weights import Weights

# The start of memory that the linker may use. The runtime lays out the rest.
RESERVED_BYTES = 2**17
LLVM = {"mtriple": "wasm32-unknown-unknown-wasm", "vector-width": 128}
LINK = [
    *("wasm-ld", "--no-entry", "--strip-all", "--import-memory", "--export-table", "--growable-table"),
    # Shared memory needs no isolation until it is sent to another thread, so one module serves both kinds of page.
    *("--shared-memory", f"--initial-memory={RESERVED_BYTES}", f"--max-memory={2**32}"),
]


def build(spec: Spec, weights: Weights, context: int) -> tuple[Mapping[str, object], dict[str, bytes]]:
    result, resources = cpu.lower(spec, weights, context, shared=False)
    # A page runs one sequence, which shares no page of its cache.
    unused = {launch["kernel"] for launch in result["stages"].pop("copy")[0]["launches"]}
    kernels, modules = {name: kernel for kernel, name in resources.kernels.items() if name not in unused}, {}
    for isa in WASM_ISAS:
        modules[isa.name], result["kernels"] = build_module(kernels, isa)
    digest = hashlib.sha256(b"".join(modules.values())).hexdigest()[:16]
    files = {f"wasm/{name}.wasm": labelled(code, name, digest) for name, code in modules.items()}
    return {**result, "build": digest}, files


def labelled(code: bytes, variant: str, digest: str) -> bytes:
    """With a custom section, by which the runtime knows a module that it is handed. Each size fits in one byte."""
    section = b"\x06kilnlm" + json.dumps({"variant": variant, "build": digest}).encode()
    return code + bytes([0, len(section)]) + section


def build_module(kernels: Mapping[str, Kernel], isa: Isa) -> tuple[bytes, dict[str, plan.Kernel]]:
    compiled, described = cpu.generate(kernels, isa, WasmBuilder, LLVM)
    exports = [f"--export={name}" for name in (RUN, SERVE, "__stack_pointer", *kernels)]
    return run_linker(compiled, [*LINK, *exports, "-o", "kernels.wasm"], "kernels.wasm", "wasm"), described

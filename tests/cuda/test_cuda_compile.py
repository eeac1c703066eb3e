"""NVRTC compiles every variant for each architecture, and no kernel spills registers."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest

from kilnlm.devices.cuda import cubins
from kilnlm_compile.formats import FORMATS
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets import cuda
from kilnlm_compile.weights import describe_weights

ARCHITECTURES = 75, 80, 90
MISTRAL = Spec("mistral", 32000, 4096, 14336, 1, 32, 8, 128, 1e-5, 1e6, 32768, False)
SMALL = Spec("llama", 49152, 576, 1536, 1, 9, 3, 64, 1e-5, 1e5, 8192, True)
PHI = Spec("phi3", 32064, 3072, 8192, 1, 32, 32, 96, 1e-5, 1e4, 4096, False)
GEMMA = Spec("gemma3", 262144, 1152, 6912, 1, 4, 1, 256, 1e-6, 1e6, 32768, True)
GEMMA = replace(GEMMA, window=512, sliding_layers=(0,), head_norms=True, output_norms=True, gelu=True)
SOURCE = 'extern "C" __global__ void store(int* out) { *out = 1; }'


@cache
def plan_of(spec, quant):
    return cuda.build(spec, describe_weights(spec, FORMATS[quant]), 4096)


def spilling(plan, names, architecture):
    def spills(name):
        _, report = cubins.compile_cubin(plan["kernels"][name]["source"], architecture)
        return int(re.search(r"(\d+) bytes spill stores", report)[1])

    with ThreadPoolExecutor(2) as pool:
        return {name: size for name, size in zip(names, pool.map(spills, names), strict=True) if size}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_variant_compiles_without_spilling(architecture):
    """Of the operators that share a variant, the last stands for all."""
    plan, by_variant = plan_of(MISTRAL, "q4"), {}
    for name, choice in plan["choices"].items():
        kind, rows = name.split("/")[:2]
        for variant in choice["variants"]:
            form = (kind == "attention") * name, variant["name"], (variant["name"] == "portable") * rows
            by_variant[form] = [launch["kernel"] for launch in variant["launches"]]
    outside = {name.split("_")[0]: name for name in plan["kernels"] if name.startswith(("embed", "rot", "sample"))}
    names = sorted({name for kernels in by_variant.values() for name in kernels} | set(outside.values()))
    assert spilling(plan, names, architecture) == {}


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("spec", "quant"), [*((MISTRAL, quant) for quant in FORMATS), (SMALL, "q4"), (PHI, "q4"), (GEMMA, "q4")]
)
def test_every_kernel_compiles_without_spilling(spec, quant, architecture):
    plan = plan_of(spec, quant)
    assert spilling(plan, list(plan["kernels"]), architecture) == {}


def test_a_cubin_is_compiled_once_and_a_damaged_one_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    real, compiled = cubins.compile_cubin, []
    monkeypatch.setattr(cubins, "compile_cubin", lambda *given: compiled.append(given[1]) or real(*given))
    cubin = cubins.cached_cubin(SOURCE, 80)
    assert cubin.startswith(b"\x7fELF")
    assert cubins.cached_cubin(SOURCE, 80) == cubin
    (path,) = (tmp_path / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert cubins.cached_cubin(SOURCE, 80) == cubin != cubins.cached_cubin(SOURCE, 90)
    assert compiled == [80, 80, 90]


def test_a_refusal_gives_the_compilers_reason():
    with pytest.raises(cubins.CompileError, match="nowhere"):
        cubins.compile_cubin(SOURCE.replace("1", "nowhere"), 80)

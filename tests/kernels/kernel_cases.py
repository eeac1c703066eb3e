"""Builds every case of the table for every variant that a target has.

As a program, `python kernel_cases.py FOLDER NAME...` writes bundles for `kernel_runner.py`. A name is `webgpu`, which
stands for the `vulkan` and `metal` variants too, or an instruction set.
"""

import gzip
import pickle
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
from kernel_rig import CONTEXT, Rig
from kernel_table import ATTENTIONS, CPU_ONLY, EXACT, HALF, INT8, OTHERS, PRODUCTS

from kilnlm.plan import F16, LARGE_WORKGROUPS, PACKED_DOT, SUBGROUPS
from kilnlm_compile.graph import Resources
from kilnlm_compile.kernels.cpu.builder import CpuBuilder
from kilnlm_compile.kernels.cpu.isa import ISAS
from kilnlm_compile.kernels.cpu.wasm import WASM_ISAS
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.matvec import MatVec
from kilnlm_compile.kernels.gpu.quad_matvec import PackedMatVec, QuadMatVec
from kilnlm_compile.operators import Bounds
from kilnlm_compile.targets import cpu, wasm, webgpu
from kilnlm_compile.targets.gpu_variants import FEW_TOKENS, SHORT_CONTEXT, attention_variants, tiled_product
from kilnlm_compile.targets.linker import PLATFORMS
from kilnlm_compile.targets.wgsl import build_kernel
from kilnlm_compile.variants import product_variant

FEW, MANY = (Bounds(FEW_TOKENS, CONTEXT), 3), (Bounds(128, CONTEXT), 71)


class Forced(webgpu.WebGpuOperators):
    key_run = None
    needs = ()


def matvec(form, threads, tiles):
    class Operators(Forced):
        needs = (
            (SUBGROUPS,) * (form is not MatVec)
            + (PACKED_DOT,) * (form is PackedMatVec)
            + (LARGE_WORKGROUPS,) * (threads > 256)
        )

        def product_variants(self, work):
            return [product_variant("forced", work, partial(form, threads=threads, tiles=tiles))]

    return Operators, *FEW


def matmul(tile, *features):
    class Operators(Forced):
        needs = features

        def product_variants(self, work):
            return [tiled_product("forced", work, self.bounds.rows, tile, *features)]

    return Operators, *MANY


class FewSplits(Forced):
    def attention_variants(self, heads):
        return attention_variants("vulkan", heads, self.bounds)[1:]


PORTABLE_PRODUCTS = {
    **{f"matvec {threads}x{tiles}": matvec(MatVec, threads, tiles) for threads in (128, 256) for tiles in (1, 2)},
    "small": matmul((32, 16, 4, 2)),
    "large": matmul((64, 64, 4, 8)),
}
# Each form meets every format that it takes, and its shapes are shared out among them.
OPTIONAL_PRODUCTS = {
    "q5 qkv": {"subgroup": matvec(QuadMatVec, 128, 1), "int8": matvec(PackedMatVec, 256, 1)},
    "q4 residual": {"subgroup": matvec(QuadMatVec, 256, 2), "int8": matvec(PackedMatVec, 256, 1)},
    "q3 swiglu split": {"subgroup": matvec(QuadMatVec, 256, 1), "int8": matvec(PackedMatVec, 512, 2)},
    "q8 plain": {"subgroup": matvec(QuadMatVec, 512, 2), "int8": matvec(PackedMatVec, 128, 1)},
    "q6 head": {"subgroup": matvec(QuadMatVec, 128, 2), "int8": matvec(PackedMatVec, 128, 4)},
}
for name, forms in OPTIONAL_PRODUCTS.items():
    forms["int8 tile"] = matmul((64, 64, 4, 8) if name == "q4 residual" else (32, 32, 4, 4), PACKED_DOT)
OPTIONAL_PRODUCTS["q3 swiglu split"]["f16 tile"] = matmul((64, 64, 4, 8), F16)
OPTIONAL_PRODUCTS["q8 plain"]["wide tile"] = matmul((128, 64, 8, 8), LARGE_WORKGROUPS)
OPTIONAL_PRODUCTS["f16 residual"] = {"f16 tile": matmul((64, 64, 4, 8), F16)}


def table(target):
    """By name: the case, the operators, their bounds, and the number of tokens."""
    optional = {}
    if target == "webgpu":
        default, products = Forced, PORTABLE_PRODUCTS
        attentions = {"short": (Bounds(FEW_TOKENS, SHORT_CONTEXT), 3), "split": FEW}
        for name, forms in OPTIONAL_PRODUCTS.items():
            optional |= {f"{name}: {v}": (PRODUCTS[name], *how) for v, how in forms.items()}
        for name in ("32 heads in pairs", "group of 7, heads of 16"):
            optional[f"{name}: few splits"] = ATTENTIONS[name], FewSplits, *FEW
    else:
        default = cpu.CpuOperators
        products = {"single": (default, Bounds(1, CONTEXT), 1), "block": (default, Bounds(128, CONTEXT), 71)}
        attentions = {"short": (Bounds(1, cpu.SHORT_CONTEXT), 1), "split": (Bounds(1, CONTEXT), 1)}
        optional = {name: (case, default, Bounds(128, CONTEXT), 3) for name, case in CPU_ONLY.items()}
    if target == "relaxed":
        # All else is the same code as in relaxed-x86.
        scaled = [name for name, case in PRODUCTS.items() if case.keywords["format"].scaled]
        return {f"{name}: {v}": (PRODUCTS[name], *how) for name in scaled for v, how in products.items()}
    attentions["block"] = Bounds(128, CONTEXT), 37
    # The samplers are slow to build, and differ there only in what is fused.
    others = [name for name in OTHERS if target != "simd" or name == "sample small" or not name.startswith("sample")]
    return {
        **{f"{name}: {v}": (case, *how) for name, case in PRODUCTS.items() for v, how in products.items()},
        **{f"{name}: {v}": (case, default, *how) for name, case in ATTENTIONS.items() for v, how in attentions.items()},
        **{name: (OTHERS[name], default, Bounds(128, CONTEXT), 5) for name in others},
        **optional,
    }


@cache
def bundle(target, platform=None):
    on_gpu = target == "webgpu"
    kernels, cases = {}, {}
    for name, (case, operators, bounds, tokens) in table(target).items():
        resources = Resources(kernels=kernels)
        needs = operators.needs if on_gpu else ()
        tolerance = EXACT if on_gpu and PACKED_DOT not in needs else INT8
        rig = Rig(operators, resources, bounds, (GpuBuilder if on_gpu else CpuBuilder).key_run, tolerance)
        rows = case(rig, tokens)
        if F16 in needs:
            rig.expected = {key: (array, HALF * np.abs(array).max()) for key, (array, _) in rig.expected.items()}
        stages = {"layers": [{"launches": rig.ops.graph.lower()}]}
        plan = {"buffers": resources.buffers, "stages": stages}
        cases[name] = {
            "plan": plan,
            "needs": needs,
            "rows": int(rows),
            "state": rig.state,
            "contents": rig.contents,
            "expected": rig.expected,
        }
    named = {name: kernel for kernel, name in kernels.items()}
    for plan in (case["plan"] for case in cases.values()):
        used = {launch["kernel"] for launch in plan["stages"]["layers"][0]["launches"]}
        plan["kernels"] = {name: build_kernel(name, named[name]) if on_gpu else {} for name in sorted(used)}
    if on_gpu:
        return {"cases": cases}
    isa = next(isa for isa in (*ISAS, *WASM_ISAS) if isa.name == target)
    if isa in WASM_ISAS:
        return {"cases": cases, "code": wasm.build_module(named, isa)[0]}
    library, code, _ = cpu.build_library(named, isa, PLATFORMS[platform or f"linux-{isa.architecture}"])
    return {"cases": cases, "library": library, "code": code}


def write_bundle(target, folder, content=None):
    path = Path(folder, f"{target}.bundle")
    path.write_bytes(gzip.compress(pickle.dumps(content or bundle(target)), 1))
    return path


if __name__ == "__main__":
    for target in sys.argv[2:]:
        write_bundle(target, sys.argv[1])

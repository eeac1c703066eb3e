"""Builds every case of the table for every variant that a target has.

As a program, `python kernel_cases.py FOLDER NAME...` writes bundles for `kernel_runner.py`. A name is `webgpu` or an
instruction set.
"""

import gzip
import pickle
import sys
from functools import cache
from pathlib import Path

from kernel_rig import CONTEXT, Rig
from kernel_table import ATTENTIONS, OTHERS, PRODUCTS

from kilnlm_compile.graph import Resources
from kilnlm_compile.kernels.cpu.builder import CpuBuilder
from kilnlm_compile.kernels.cpu.isa import ISAS
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.operators import Bounds
from kilnlm_compile.targets import cpu, webgpu
from kilnlm_compile.targets.linker import PLATFORMS

# The CPU rounds activations to eight bits.
INT8_TOLERANCE = 0.015


def forcing(variant):
    class Forced(webgpu.WebGpuOperators):
        def product_variants(self, work):
            separate = self.bounds.rows > webgpu.FEW_TOKENS and work.input.has_gain
            prepare = (webgpu.Transform(work.input), self.bounds.rows * work.input.columns) if separate else None
            return [webgpu.product_variant("forced", work, variant, prepare=prepare)]

    return Forced


def table(target):
    """By name: the case, the operators, their bounds, and the number of tokens."""
    if target == "webgpu":
        default, few = webgpu.WebGpuOperators, webgpu.FEW_TOKENS
        products = {name: (forcing(variant), Bounds(few, CONTEXT), 3) for name, variant in webgpu.MATVECS.items()}
        products |= {name: (forcing(variant), Bounds(128, CONTEXT), 71) for name, variant in webgpu.MATMULS.items()}
        attentions = {"short": (Bounds(few, webgpu.SHORT_CONTEXT), 3), "split": (Bounds(few, CONTEXT), 3)}
    else:
        default = cpu.CpuOperators
        products = {"single": (default, Bounds(1, CONTEXT), 1), "block": (default, Bounds(128, CONTEXT), 71)}
        attentions = {"short": (Bounds(1, cpu.SHORT_CONTEXT), 1), "split": (Bounds(1, CONTEXT), 1)}
    attentions["block"] = Bounds(128, CONTEXT), 37
    return {
        **{f"{name}: {v}": (case, *how) for name, case in PRODUCTS.items() for v, how in products.items()},
        **{f"{name}: {v}": (case, default, *how) for name, case in ATTENTIONS.items() for v, how in attentions.items()},
        **{name: (case, default, Bounds(128, CONTEXT), 5) for name, case in OTHERS.items()},
    }


@cache
def bundle(target, platform=None):
    on_gpu = target == "webgpu"
    kernels, cases = {}, {}
    for name, (case, operators, bounds, tokens) in table(target).items():
        resources = Resources(kernels=kernels)
        key_run, tolerance = (GpuBuilder.key_run, 2e-4) if on_gpu else (CpuBuilder.key_run, INT8_TOLERANCE)
        rig = Rig(operators, resources, bounds, key_run, tolerance)
        rows = case(rig, tokens)
        stages = {"layers": [{"launches": rig.ops.graph.lower()}]}
        plan = {"buffers": resources.buffers, "stages": stages}
        cases[name] = {
            "plan": plan,
            "rows": int(rows),
            "state": rig.state,
            "contents": rig.contents,
            "expected": rig.expected,
        }
    named = {name: kernel for kernel, name in kernels.items()}
    if on_gpu:
        for plan in (case["plan"] for case in cases.values()):
            used = {launch["kernel"] for launch in plan["stages"]["layers"][0]["launches"]}
            plan["kernels"] = {name: webgpu.build_kernel(name, named[name]) for name in sorted(used)}
        return {"cases": cases}
    isa = next(isa for isa in ISAS if isa.name == target)
    library, code, _ = cpu.build_library(named, isa, PLATFORMS[platform or f"linux-{isa.architecture}"])
    return {"cases": cases, "library": library, "code": code}


def write_bundle(target, folder):
    path = Path(folder, f"{target}.bundle")
    path.write_bytes(gzip.compress(pickle.dumps(bundle(target)), 1))
    return path


if __name__ == "__main__":
    for target in sys.argv[2:]:
        write_bundle(target, sys.argv[1])

"""The table of kernel cases, for each CUDA template."""

from functools import cache, partial

import numpy as np
from kernel_rig import CONTEXT, Rig
from kernel_table import ATTENTIONS, OTHERS, PRODUCTS, attention, product

from kilnlm_compile.formats import Q4
from kilnlm_compile.graph import Resources
from kilnlm_compile.kernels.cuda.attention import TensorDecodeAttention, TensorPrefillAttention, suits_tensor_cores
from kilnlm_compile.kernels.cuda.matmul import TensorMatMul
from kilnlm_compile.kernels.cuda.matvec import TensorMatVec
from kilnlm_compile.kernels.cuda.pack import Pack
from kilnlm_compile.kernels.epilogues import Store, SwiGlu
from kilnlm_compile.kernels.state import Heads
from kilnlm_compile.operators import Bounds
from kilnlm_compile.targets import cuda
from kilnlm_compile.variants import attention_variant, product_variant

# Tensor cores take their operands in f16.
HALF_TOLERANCE = 2e-3

PRODUCT_CASES = PRODUCTS | {
    "q4 beyond f16": partial(product, format=Q4, rows=32, columns=64, then=Store(32), size=1e6),
    "q4 swiglu": partial(product, format=Q4, rows=320, columns=1024, then=SwiGlu(160), norm=True, rotated=True),
}
ATTENTION_CASES = ATTENTIONS | {
    "groups of 4, heads of 128": partial(attention, heads=Heads(8, 2, 128), depth=150),
    "group of 12, heads of 32": partial(attention, heads=Heads(12, 1, 32, window=7), depth=40),
}


class Forced(cuda.CudaOperators):
    key_run = None


def multiplying(template, packed):
    class Operators(Forced):
        def product_variants(self, work):
            pack = Pack(work.input, work.format)
            prepare = (pack, pack.words(self.bounds.rows)) if packed else None
            return [product_variant("forced", work, template, prepare=prepare)]

    return Operators


def attending(template, **shape):
    class Operators(Forced):
        def attention_variants(self, heads):
            splits = shape.get("splits", 1)
            return [attention_variant("forced", heads, template(heads, **shape), splits=splits, rows=self.bounds.rows)]

    return Operators


@cache
def table():
    """By name: the case, the operators, their rows, and the number of tokens."""
    products = {
        "portable matvec": (Forced, 32, 3),
        "portable matmul": (Forced, 128, 19),
        "tensor matvec": (multiplying(partial(TensorMatVec, warps=2), False), 1, 1),
        "tensor matmul": (multiplying(partial(TensorMatMul, tokens=16, warps=2, depth=2), True), 128, 19),
        "tensor matmul, split": (
            multiplying(partial(TensorMatMul, tokens=16, warps=4, depth=4, split_columns=True), True),
            32,
            19,
        ),
    }
    portable = {"portable": (Forced, 32, 3), "portable block": (Forced, 128, 19)}
    tensor = {
        "tensor": (attending(TensorDecodeAttention, warps=4), 1, 1),
        "tensor split": (attending(TensorDecodeAttention, warps=2, splits=4), 32, 3),
        "tensor block": (attending(TensorPrefillAttention, warps=2), 128, 19),
    }
    cases = {f"{name}: {v}": (case, *how) for name, case in PRODUCT_CASES.items() for v, how in products.items()}
    for name, case in ATTENTION_CASES.items():
        forms = portable | tensor if suits_tensor_cores(case.keywords["heads"]) else portable
        cases |= {f"{name}: {v}": (case, *how) for v, how in forms.items()}
    return cases | {name: (case, Forced, 128, 5) for name, case in OTHERS.items()}


def bundle(names=None):
    kernels, built, cases = {}, {}, {}
    for name in names or table():
        case, operators, rows, tokens = table()[name]
        resources = Resources(kernels=kernels)
        rig = Rig(operators, resources, Bounds(rows, CONTEXT), cuda.CudaOperators.key_run, 2e-4)
        count = int(case(rig, tokens))
        launches = rig.ops.graph.lower()
        built |= {key: cuda.build_kernel(key, kernel) for kernel, key in kernels.items() if key not in built}
        used = {launch["kernel"]: built[launch["kernel"]] for launch in launches}
        if "tensor" in name:
            for key, (array, _) in rig.expected.items():
                rig.expected[key] = array, HALF_TOLERANCE * float(np.abs(array).max())
        cases[name] = {
            "plan": {"buffers": resources.buffers, "stages": {"layers": [{"launches": launches}]}, "kernels": used},
            "rows": count,
            "state": rig.state,
            "contents": rig.contents,
            "expected": rig.expected,
        }
    return {"target": "cuda", "cases": cases}

"""Quantized matrix products under TVM's stock `dlight` schedules, the baseline that our WGSL is timed against.

They are built the way MLC LLM and WebLLM build theirs: row-major codes, dequantized inside the product.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te, tirx
from tvm.s_tir import dlight

from kilnlm import plan
from kilnlm_compile.formats import GROUP, Format
from kilnlm_compile.targets.wgsl import strip_wgsl


@dataclass(frozen=True)
class StockKernel:
    kernel: plan.Kernel
    grid: tuple[int, int]
    sizes: dict[str, int]
    """Bytes of each binding, in binding order."""


def stock_product(name: str, format: Format, rows: int, columns: int, tokens: int, dtype: str) -> StockKernel:
    """`dtype` is that of the scales, the activations and the arithmetic."""
    x = te.placeholder((1, tokens, columns), dtype, "x")
    if format.scaled:
        per_word, offset = 32 // format.bits, format.zero - 1
        codes = te.placeholder((rows, -(-columns // per_word)), "uint32", "weights")
        scales = te.placeholder((rows, columns // GROUP), dtype, "weights_scales")

        def dequantize(row: Any, column: Any) -> Any:
            code = codes[row, column // per_word] >> (column % per_word * format.bits).astype("uint32")
            value = (code & tirx.const(2**format.bits - 1, "uint32")).astype(dtype) - tirx.const(offset, dtype)
            return value * scales[row, column // GROUP]

        inputs, weights = [codes, scales], te.compute((rows, columns), dequantize, "dequantize")
    else:
        weights = te.placeholder((rows, columns), dtype, "weights")
        inputs = [weights]
    k = te.reduce_axis((0, columns), "k")
    out = te.compute((1, tokens, rows), lambda b, t, row: te.sum(x[b, t, k] * weights[row, k], axis=k), "out")
    tensors = [*inputs, x, out]

    with tvm.target.Target("webgpu", host="llvm") as target:
        rules = dlight.gpu.Matmul(), dlight.gpu.GEMV(), dlight.gpu.Reduction(), dlight.gpu.Fallback()
        module = tvm.IRModule({"product": te.create_prim_func(tensors).with_attr("global_symbol", "product")})
        module = dlight.ApplyDefaultSchedule(*rules)(module)
        source = tirx.build(module, target).imports[0].inspect_source().replace("product_kernel", name)
    extents = {axis: int(n) for n, axis in re.findall(r'(\d+)\)?, thread="blockIdx\.(\w)"', module.script())}
    sizes = {t.name: math.prod(map(int, t.shape)) * tvm.DataType(str(t.dtype)).bits // 8 for t in tensors}
    bindings = re.findall(r"var<storage, (\w+)> (\w+?)(?:_ptr)? :", source)
    return StockKernel(
        {"writes": [access == "read_write" for access, _ in bindings], "source": strip_wgsl(source)},
        (extents["x"], extents.get("y", 1)),
        {binding: sizes[binding] for _, binding in bindings},
    )

"""Turns a template into CUDA C, through TVM's generator."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.cuda.builder import WARP, CudaBuilder
from kilnlm_compile.kernels.cuda.instructions import definitions
from kilnlm_compile.kernels.vectors import Expr, join, lane, lanes_of

# A block's warps are dealt out to the four quarters of a multiprocessor. Each lane of a quarter has this many.
QUARTER_REGISTERS = 512


def cuda_source(k: CudaBuilder, name: str, template: Template, bindings: Sequence[str], registers: int) -> str:
    """`registers` limits each thread's, so that more blocks share a multiprocessor."""
    # A restricted pointer would let the compiler move its loads above the wait for earlier launches.
    function = k.function(name, template, bindings).with_attr("tirx.noalias", False)
    function = tvm_ffi.structural_map(function, [(tirx.Select, _select_by_lane), (tirx.Shuffle, _shuffle_by_lane)])
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_75"})
    module = tirx.transform.LowerIntrin()(tvm.IRModule({name: function.with_attr("target", target)}))
    source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source()
    # What comes before the definition is headers that we do not use.
    source = source[source.rindex('extern "C" __global__') :]
    limit = min(registers, QUARTER_REGISTERS // -(-k.threads // (4 * WARP)) // 8 * 8)
    source = source.replace(f"__launch_bounds__({k.threads})", f"__maxnreg__({limit})", 1)
    source = "\n".join(map(str.strip, source.splitlines()))
    return definitions(source) + source


def _lanes(value: Expr, count: int) -> list[Expr]:
    if isinstance(value, tirx.Broadcast):
        value = value.value
    return [value if lanes_of(value) == 1 else lane(value, index) for index in range(count)]


def _select_by_lane(select: Expr) -> Expr:
    """The generator gives the condition of a vector's select the wrong type."""
    parts = (_lanes(part, lanes_of(select)) for part in (select.condition, select.true_value, select.false_value))
    return select if lanes_of(select) == 1 else join(list(map(tirx.Select, *parts)))


def _shuffle_by_lane(shuffle: Expr) -> Expr:
    """The generator takes lanes from one vector, but not from several."""
    if len(shuffle.vectors) == 1:
        return shuffle
    return tirx.Shuffle(
        [part for vector in shuffle.vectors for part in _lanes(vector, lanes_of(vector))], shuffle.indices
    )

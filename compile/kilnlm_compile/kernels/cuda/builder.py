"""Builds a kernel as one CUDA block's code.

On sm_90 and later a launch starts while those before it still run. Until it calls `await_inputs`, a kernel may read
only what no launch writes, which is the weights and the state, and may write nothing.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from kilnlm_compile.kernels.builder import Array
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.vectors import (
    Combine,
    Expr,
    greatest,
    join,
    lane,
    lanes_of,
    splat,
    split_index,
    total,
    unsigned,
    vector_type,
)

WARP = 32
MAX_REGISTERS = 255
ALL_LANES = 0xFFFFFFFF


class CudaBuilder(GpuBuilder):
    def __init__(self, threads: int, first_row: int) -> None:
        super().__init__(threads, first_row)
        self.warp, self.lane = map(self.let, split_index(self.thread, WARP))
        # A tensor-core fragment deals a matrix out by these two: eight teams of four members.
        self.team, self.member = map(self.let, split_index(self.lane, 4))

    def call(self, dtype: str, name: str, *arguments: Expr) -> Expr:
        scalar, _, lanes = dtype.partition("x")
        if not lanes:
            return self.let(tirx.call_extern(dtype, name, *arguments))
        # TVM would call a function that returns a vector once for each lane, so these set their first argument.
        result = self.cell(splat(tirx.const(0, scalar), int(lanes))).value
        self.do(name, result, *arguments)
        return result

    def do(self, name: str, *arguments: Expr) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("int32", name, *arguments)))

    def await_inputs(self) -> None:
        self.do("await_earlier_launches")

    def load(self, words: Array, index: Expr, offset: int, count: int) -> Expr:
        """Given apart, the offset goes into the instruction. As part of a 32-bit index it would take registers."""
        return self.call(vector_type("uint32", count), f"load{count}", tirx.address_of(words[index]), offset)

    def stream(self, words: Array, index: Expr, offset: int, count: int) -> Expr:
        """A load of constant data that is used once, and so is kept out of the first cache."""
        return self.call(vector_type("uint32", count), f"stream{count}", tirx.address_of(words[index]), offset)

    def prefetch(self, array: Array, index: Expr, size: Expr) -> None:
        """Start `size` bytes on their way to the shared cache."""
        self.do("prefetch", tirx.address_of(array[index]), size)

    def mma(self, a: Sequence[Expr], b: Sequence[Expr], sums: Expr) -> Expr:
        """`sums + a @ b` for f16 matrices of 16 by 16 and 16 by 8, in the fragments of PTX's `mma.m16n8k16`."""
        return self.call("float32x4", "mma", join(a), join(b), sums)

    def from_lane(self, value: Expr, source: Expr) -> Expr:
        return self.call("float32", "__shfl_sync", unsigned(ALL_LANES), value, source)

    def from_partner(self, value: Expr, stride: int) -> Expr:
        """The value of the lane whose number differs from this one's in that bit."""
        return self._each(lambda x: self.call("float32", "__shfl_xor_sync", unsigned(ALL_LANES), x, stride), value)

    def across_threads(self, combine: Combine, value: Expr, threads: int) -> Expr:
        """Combine over each run of that many lanes of a warp. All of them get the result."""
        value = self.let(value)
        for bit in range(threads.bit_length() - 1):
            value = self.let(combine(value, self.from_partner(value, 1 << bit)))
        return value

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        return self.call("uint32", "pack_halves", low, high)

    def interleave_halves(self, a: Expr, b: Expr, half: int) -> Expr:
        """The low or the high halves of two words, as one word."""
        return self.call("uint32", "__byte_perm", a, b, 0x7632 if half else 0x5410)

    def synchronize(self) -> None:
        self.barrier()

    def uniform(self, value: Expr) -> Expr:
        return value

    def reduce(self, *parts: tuple[Combine, Expr]) -> Sequence[Expr]:
        warps = self.threads // WARP
        leaders = self.shared("float32", warps * len(parts))
        for index, (combine, value) in enumerate(parts):
            value = self.across_threads(combine, self.across_lanes(combine, value), WARP)
            with self.when(self.lane == 0):
                leaders[index * warps + self.warp] = value
        self.barrier()
        results = [
            self.let(reduce(combine, (leaders[index * warps + warp] for warp in range(warps))))
            for index, (combine, _) in enumerate(parts)
        ]
        self.barrier()
        return results

    def accumulate(self, name: str, index: Expr, value: Expr) -> None:
        # Not for safety, as each value has one writer: the thread need not wait for a load.
        out = self.buffer(name, str(value.ty.dtype))
        out.written = True
        self.do("add_in_memory", tirx.address_of(out[index]), value)

    def exp2(self, value: Expr) -> Expr:
        return self._each(lambda x: tirx.call_pure_extern("float32", "quick_exp2", x), value)

    def log2(self, value: Expr) -> Expr:
        return self._each(lambda x: tirx.call_pure_extern("float32", "log2f", x), value)

    def dot(self, a: Expr, b: Expr) -> Expr:
        product = self.let(a * b)
        return total(lane(product, index) for index in range(lanes_of(product)))

    def abs(self, value: Expr) -> Expr:
        return greatest(value, 0.0 - value)

    def unpack_halves(self, word: Expr) -> Expr:
        return self.call("float32x2", "unpack_halves", word)

    def _each(self, scalar: Callable[[Expr], Expr], value: Expr) -> Expr:
        value = self.let(splat(value, 1))
        return scalar(value) if lanes_of(value) == 1 else join([scalar(lane(value, i)) for i in range(lanes_of(value))])

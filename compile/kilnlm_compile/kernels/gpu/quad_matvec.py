"""Matrix-vector products in which the four threads that read one block share the work on its input.

On their own, each would load, scale and rotate all 32 inputs, which takes about as long as the product itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from kilnlm_compile.formats import CHUNKS, Q8
from kilnlm_compile.kernels.codes import chunk_codes, words_of_chunk
from kilnlm_compile.kernels.gpu.blocks import QUADS
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.matvec import MatVec
from kilnlm_compile.kernels.gpu.packed import EVERY_BYTE, dot_rows, round_to_bytes
from kilnlm_compile.kernels.gpu.registers import peak
from kilnlm_compile.kernels.linear import shared_hadamard
from kilnlm_compile.kernels.vectors import Combine, Expr, greatest, total, unsigned


@dataclass(frozen=True)
class QuadMatVec(MatVec):
    """In f32."""

    def _chunks(self, quad: Expr) -> Sequence[Expr]:
        return quad, quad + QUADS

    def _rotate(self, k: GpuBuilder, values: list[Expr], quad: Expr) -> list[Expr]:
        return shared_hadamard(k, values, quad, k.quad_swap)

    def _multiplier(self, k: GpuBuilder, values: list[Expr]) -> Callable[[list[Expr]], Expr]:
        return super()._multiplier(k, _gathered(k, values))

    def _sum_squares(self, k: GpuBuilder, squares: Expr) -> Expr:
        return _across_quad(k, add, super()._sum_squares(k, squares))


@dataclass(frozen=True)
class PackedMatVec(QuadMatVec):
    """Rounds the input to int8 on the way, after which four weights take one instruction."""

    def _multiplier(self, k: GpuBuilder, values: list[Expr]) -> Callable[[list[Expr]], Expr]:
        format = self.op.format
        mine, step = round_to_bytes(k, values, _across_quad(k, greatest, peak(k, values)))
        words = _gathered(k, mine)
        # Narrow codes fit a signed byte as they are, and one sum takes their zero back out for every row.
        minus_zero = unsigned(EVERY_BYTE * (256 - format.zero))
        offset = [] if format == Q8 else [k.let(total(k.dot_bytes(word, minus_zero) for word in words))]

        def multiply(stored: list[Expr]) -> Expr:
            codes = [chunk_codes(format, [stored[at] for at in words_of_chunk(format, c)], c) for c in range(CHUNKS)]
            signed = [k.let(rows ^ minus_zero if format == Q8 else rows) for rows in codes]
            return dot_rows(k, signed, words, *offset) * step

        return multiply


def _gathered(k: GpuBuilder, values: Sequence[Expr]) -> list[Expr]:
    """All of a group's chunks in order, from each thread's two."""
    return [k.let(k.quad_lane(value, index)) for value in values for index in range(QUADS)]


def _across_quad(k: GpuBuilder, combine: Combine, value: Expr) -> Expr:
    for bit in (1, 2):
        value = k.let(combine(value, k.quad_swap(value, bit)))
    return value

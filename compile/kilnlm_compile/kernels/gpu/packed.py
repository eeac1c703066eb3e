"""Activations rounded to int8 in groups of 32, for the packed dot product."""

from collections.abc import Sequence

from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.vectors import Expr, convert, join, lane, total

EVERY_BYTE = 0x01010101


def round_to_bytes(k: GpuBuilder, values: Sequence[Expr], peak: Expr) -> tuple[list[Expr], Expr]:
    """A word for each vector, and the value of one step."""
    factor = k.let(1.0 / peak)
    return [k.let(k.pack_bytes(value * factor)) for value in values], k.let(peak * (1 / 127))


def dot_rows(k: GpuBuilder, codes: Sequence[Expr], words: Sequence[Expr], *offset: Expr) -> Expr:
    """For each of four rows, the sum over chunks of its signed bytes times the input's, as float32x4."""
    pairs = list(zip(codes, words, strict=True))
    sums = [total([*offset, *(k.dot_bytes(lane(rows, row), word) for rows, word in pairs)]) for row in range(4)]
    return convert("float32", join(sums))

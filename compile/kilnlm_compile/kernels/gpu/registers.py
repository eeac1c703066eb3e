"""What WGSL and CUDA products both do with a thread's own values."""

from collections.abc import Sequence
from functools import reduce

from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.vectors import Expr, greatest

# The least peak that an input is divided by.
TINY = 1e-30


def peak(k: GpuBuilder, values: Sequence[Expr]) -> Expr:
    """The largest magnitude in any lane, and never zero."""
    return k.let(greatest(k.across_lanes(greatest, reduce(greatest, map(k.abs, values))), TINY))


def hold(k: GpuBuilder, values: Sequence[Expr]) -> list[Cell]:
    """Registers for what a loop loads one turn ahead of its use."""
    return [k.cell(value) for value in values]


def refill(cells: Sequence[Cell], values: Sequence[Expr]) -> None:
    for cell, value in zip(cells, values, strict=True):
        cell.value = value

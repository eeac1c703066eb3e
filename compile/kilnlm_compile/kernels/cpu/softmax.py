"""Attention's weighted sums of values, for rows that meet their keys a page and a part at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import add

from tvm import tirx

from kilnlm_compile.kernels.attention import score_of
from kilnlm_compile.kernels.cpu.builder import CpuBuilder, Memory
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.kernels.vectors import HUGE, Expr, greatest, join, lane, lane_indices, select

# Every head is a multiple of this many dimensions.
PIECE = 16
# The lanes that add up a row's weight. They are as many on every processor, which then all give the same bits too.
TALLIES = 4
# A row's top moves only for a score that is this far above it. That is rare, so shares need not wait for a maximum.
SLACK = 16.0


class Softmax:
    """For each row, one part's sum of values, the sum of their shares, and the score that has a share of one."""

    def __init__(self, k: CpuBuilder, heads: Heads, rows: int) -> None:
        self._k, self._heads = k, heads
        self.sums, self._tops, self._tallies = k.scratch(rows * heads.dim), k.scratch(rows), k.scratch(rows * TALLIES)

    def clear(self, row: Expr) -> None:
        self.sums.clear(row * self._heads.dim, self._heads.dim)
        self._tallies.clear(row * TALLIES, TALLIES)
        self._tops[row] = -HUGE

    def weigh(self, row: Expr, page: Memory, at: Expr, visible: Expr) -> None:
        """Turns a row's products with a page of keys into shares, in place. The first `visible` are not its future."""
        k, heads = self._k, self._heads
        masks = tirx.any(visible < PAGE, visible > heads.window) if heads.window else visible < PAGE
        with k.when(heads.score_cap is not None or masks):
            page.store(at, score_of(k, heads, page.load(at, PAGE), lane_indices(PAGE), visible))
        scores = k.let(page.load(at, PAGE))
        highest = k.across_lanes(greatest, scores)
        with k.when(highest > self._tops[row] + SLACK):
            self._move_top(row, highest)
        shares = k.cell(k.exp2(scores - self._tops[row]))
        with k.when(masks):
            shares.value = select(scores > -HUGE, shares.value, 0.0)
        page.store(at, shares.value)
        tally = k.across_lanes(add, shares.value, down_to=TALLIES)
        self._tallies.store(row * TALLIES, self._tallies.load(row * TALLIES, TALLIES) + tally)

    def summary(self, row: Expr) -> tuple[Expr, Expr]:
        """Its top and its weight."""
        return self._tops[row], self._k.across_lanes(add, self._tallies.load(row * TALLIES, TALLIES))

    def _move_top(self, row: Expr, top: Expr) -> None:
        k = self._k
        with k.when(self._tops[row] > -HUGE):
            fade = k.let(k.exp2(self._tops[row] - top))
            self._tallies.store(row * TALLIES, self._tallies.load(row * TALLIES, TALLIES) * fade)
            with _pieces(k, row, self._heads.dim) as (_, own):
                self.sums.store(own, self.sums.load(own, PIECE) * fade)
        self._tops[row] = top


class Totals:
    """For each row, the parts that have been folded together. One that saw no key changes nothing."""

    def __init__(self, k: CpuBuilder, rows: int, dim: int) -> None:
        self._k, self._dim = k, dim
        self._sums, self._tops, self._weights = k.scratch(rows * dim), k.scratch(rows), k.scratch(rows)

    def clear(self, row: Expr) -> None:
        self._sums.clear(row * self._dim, self._dim)
        self._tops[row], self._weights[row] = -HUGE, -0.0

    def add(self, row: Expr, sums: Memory, at: Expr, top: Expr, weight: Expr) -> None:
        k, common = self._k, self._k.let(greatest(top, self._tops[row]))
        fades = k.let(k.exp2(join([self._tops[row], top]) - common))
        old, new = k.let(lane(fades, 0)), k.let(lane(fades, 1))
        with _pieces(self._k, row, self._dim) as (offset, own):
            self._sums.store(own, self._sums.load(own, PIECE) * old + sums.load(at + offset, PIECE) * new)
        self._tops[row], self._weights[row] = common, self._weights[row] * old + weight * new

    def store(self, row: Expr, out: Memory, at: Expr) -> None:
        scale = self._k.let(1.0 / self._weights[row])
        with _pieces(self._k, row, self._dim) as (offset, own):
            out.store(at + offset, self._sums.load(own, PIECE) * scale)


@contextmanager
def _pieces(k: CpuBuilder, row: Expr, dim: int) -> Iterator[tuple[Expr, Expr]]:
    """Where each piece of a row lies in it, and among all rows.

    LLVM would unroll a loop of known count and keep whole rows on the stack, past the one page that Windows allows
    without a helper.
    """
    with k.loop(k.opaque(dim // PIECE)) as piece:
        yield piece * PIECE, k.let(row * dim + piece * PIECE)


def copy_row(k: CpuBuilder, source: Memory, source_at: Expr, out: Memory, out_at: Expr, dim: int) -> None:
    with _pieces(k, 0, dim) as (offset, _):
        # Not a plain copy, which LLVM would turn into a call to `memcpy`.
        out.store(out_at + offset, greatest(source.load(source_at + offset, PIECE), -HUGE))

"""One warp's online softmax on tensor cores, over keys and values that it reads straight into fragments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from kilnlm_compile.formats import MAX_HALF
from kilnlm_compile.kernels.attention import score_of
from kilnlm_compile.kernels.builder import Array
from kilnlm_compile.kernels.cuda.builder import CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import TEAMS
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.kernels.vectors import (
    HUGE,
    Expr,
    clamp,
    greatest,
    join,
    lane,
    splat,
    total,
    unsigned,
)

# A member's load of a key is eight dimensions, so a team's is this many.
BAND = 32


@dataclass(frozen=True)
class PageLayout:
    """One head's page, in words. Padding puts a team's members in different banks of shared memory."""

    dim: int
    padded: bool = False

    @property
    def run(self) -> int:
        """From eight dimensions of the keys to the next eight."""
        return 4 * PAGE + 8 * self.padded

    @property
    def values(self) -> int:
        return self.dim // 8 * self.run

    @property
    def slot(self) -> int:
        """From one value to the next."""
        return self.dim // 2 + 4 * self.padded

    @property
    def size(self) -> int:
        return self.values + PAGE * self.slot


class Softmax:
    """One warp's running attention. A team has one or two `rows` of the queries."""

    def __init__(self, k: CudaBuilder, heads: Heads, layout: PageLayout, rows: Sequence[Expr]) -> None:
        self._k, self._heads, self._layout, self._rows = k, heads, layout, len(rows)
        # A team loads neighbouring words of a value, this many.
        self._unit = 4 if layout.dim % 64 == 0 else 2
        queries = k.buffer("queries", "float32x4")

        def pairs(row: Expr, index: int) -> list[Expr]:
            at = row * (layout.dim // 4) + index // 2 * (BAND // 4) + 2 * k.member + index % 2
            values = k.let(clamp(queries[at], -MAX_HALF, MAX_HALF))
            return [k.pack_halves(lane(values, first), lane(values, first + 1)) for first in (0, 2)]

        self._queries = [self._left([pairs(row, index) for row in rows]) for index in range(layout.dim // 16)]
        self._tops, self._weights = [k.cell(-HUGE) for _ in rows], [k.zeros(1) for _ in rows]
        self._sums = [[k.zeros(2) for _ in rows] for _ in range(layout.dim // 8)]

    def add(self, words: Array, page_at: Expr, slot: Expr, keys: int, visible: Sequence[Expr]) -> None:
        """Take in a run of a page's keys. Each row sees as many of them as `visible` says."""
        k, unit, layout = self._k, self._unit, self._layout
        keys_at = k.let(page_at + k.member * layout.run + (slot + k.team) * 4)
        values_at = k.let(page_at + layout.values + (slot + 2 * k.member) * layout.slot + k.team * unit)
        eights, bands = range(0, keys, 8), range(0, layout.dim // 2, TEAMS * unit)
        key_words = [
            [k.load(words, keys_at, run * layout.run + first * 4, 4) for run in range(0, layout.dim // 8, 4)]
            for first in eights
        ]
        value_words = [
            [[k.load(words, values_at, (first + at) * layout.slot + band, unit) for at in (0, 1)] for band in bands]
            for first in eights
        ]

        products = []
        for key in key_words:
            product = splat(0.0, 4)
            for index, query in enumerate(self._queries):
                product = k.mma(query, [lane(key[index // 2], index % 2 * 2 + at) for at in (0, 1)], product)
            products.append(product)

        shares, fades = [], []
        for row, (top, weight) in enumerate(zip(self._tops, self._weights, strict=True)):
            seen = k.let(visible[row] - 2 * k.member)
            scores = [
                k.let(score_of(k, self._heads, lane(product, 2 * row + at), first + at, seen))
                for first, product in zip(eights, products, strict=True)
                for at in (0, 1)
            ]
            new_top = k.across_threads(greatest, reduce(greatest, scores, top.value), 4)
            fades.append(k.let(k.exp2(top.value - new_top)))
            top.value = new_top
            mine = [k.let(k.exp2(score - new_top)) for score in scores]
            weight.value = weight.value * fades[-1] + total(mine)
            shares.append([k.pack_halves(*mine[at : at + 2]) for at in range(0, len(mine), 2)])

        for index, cells in enumerate(self._sums):
            band, within = divmod(index, 2 * unit)
            faded = [cell.value * fade for cell, fade in zip(cells, fades, strict=True)]
            product = join(
                [lane(k.let(pair), at) for pair in faded for at in (0, 1)] + [splat(0.0, 1)] * (4 - 2 * self._rows)
            )
            for first in range(0, len(eights), 2):
                right = [
                    k.interleave_halves(lane(pair[band][0], within // 2), lane(pair[band][1], within // 2), within % 2)
                    for pair in value_words[first : first + 2]
                ]
                product = k.mma(self._left([row[first : first + 2] for row in shares]), right, product)
            for row, cell in enumerate(cells):
                cell.value = join([lane(product, 2 * row + at) for at in (0, 1)])

    def result(self, row: int) -> tuple[Expr, Expr, list[tuple[Expr, Expr]]]:
        """A row's top score and weight, and this member's unnormalised vectors of it with their places."""
        k, run = self._k, 2 * self._unit
        values = [
            (
                first // run * (2 * run) + (2 * k.member + column) * (run // 4) + first % run // 4,
                join([lane(cells[row].value, column) for cells in self._sums[first : first + 4]]),
            )
            for column in (0, 1)
            for first in range(0, len(self._sums), 4)
        ]
        return self._tops[row].value, k.across_threads(add, self._weights[row].value, 4), values

    @staticmethod
    def _left(rows: Sequence[Sequence[Expr]]) -> list[Expr]:
        """A left operand from two words of each row. A missing second row is zero."""
        return [rows[row][at] if row < len(rows) else unsigned(0) for at in (0, 1) for row in (0, 1)]

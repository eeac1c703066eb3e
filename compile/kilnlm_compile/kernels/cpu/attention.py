"""Online-softmax attention over the paged cache, a page at a time.

Runs of pages are dealt out in turn to eight parts, each with a softmax of its own, which are folded together in order.
Every form does just that, whether or not it gives the parts to different threads, so all give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm_compile.kernels.attention import Merge, chunk_range, score_of
from kilnlm_compile.kernels.cpu.builder import CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.page_product import PageProduct
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import (
    HUGE,
    Expr,
    ceil_div,
    clamp,
    greatest,
    join,
    lane,
    lane_indices,
    least,
    select,
    split_index,
)

PARTS, DEALT = 8, 4
# Every head is a multiple of this many dimensions.
PIECE = 16
# The lanes that add up a row's weight. They are as many on every processor, which then all give the same bits too.
TALLIES = 4


@dataclass(frozen=True)
class Attention:
    """A unit of work is one KV head, a run of one sequence's tokens and, if `split`, one of the parts.

    A run stays within a block of `tokens`. There is a unit for each token, and those that start no run do nothing.
    A run's rows are every query head of the group for every token, so each key is read once for all of them.
    """

    heads: Heads
    tokens: int = 1
    split: bool = False
    shared: bool = False
    """Whether steps hold many sequences, so that runs of one token deserve code of their own."""

    @property
    def name(self) -> str:
        return "attention" if self.tokens == 1 else "block_attention"

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.kv * (PARTS if self.split else 1) * self.tokens, self.tokens

    def emit(self, k: CpuBuilder) -> None:
        state, (unit, offset) = State(k), map(k.let, split_index(k.group, self.tokens))
        first = k.let(k.block * self.tokens + offset)
        if self.tokens == 1:
            self._emit_run(k, unit, first, first + 1, 1)
            return
        limit, table = k.let(least((k.block + 1) * self.tokens, state.rows("layers"))), state.page_table
        with k.when(first < limit), k.when(tirx.any(offset == 0, table(greatest(first - 1, 0)) != table(first))):
            end = k.cell(first + 1)
            with k.loop(first + 1, limit) as token, k.when(table(token) == table(first)):
                end.value = token + 1
            if self.shared:
                with k.when(end.value == first + 1):
                    self._emit_run(k, unit, first, first + 1, 1)
            with k.when(not self.shared or end.value > first + 1):
                self._emit_run(k, unit, first, end.value, self.tokens)

    def _emit_run(self, k: CpuBuilder, unit: Expr, first: Expr, end: Expr, most_tokens: int) -> None:
        heads, state, dim = self.heads, State(k), self.heads.dim
        queries, out = k.memory("queries", "float32"), k.memory("out", "float32")
        kv_head, own_part = map(k.let, split_index(unit, PARTS if self.split else 1))

        # Six rows by two vectors fill 16 registers, and twice the rows fill 32.
        most_rows, tallest = most_tokens * heads.group, k.isa.registers * 3 // 8
        band = -(-most_rows // -(-most_rows // tallest))
        capacity = -(-most_rows // band) * band
        rows = k.let((end - first) * heads.group)
        bands = k.let(ceil_div(rows, band))
        mine, sums, shares = k.scratch(capacity * dim), k.scratch(capacity * dim), k.scratch(band * PAGE)
        tops, fades, weights = k.scratch(capacity), k.scratch(band), k.scratch(capacity * TALLIES)
        totals = None if self.split else _Totals(k, capacity, dim)

        def locate(row: Expr) -> tuple[Expr, Expr]:
            """A row's token and head. Rows that only pad a band repeat the last."""
            token, member = split_index(k.let(least(row, rows - 1)), heads.group)
            return k.let(first + token), k.let(kv_head * heads.group + member)

        with k.loop(bands * band) as row:
            token, head = locate(row)
            _copy_row(k, queries, (token * heads.queries + head) * dim, mine, row * dim, dim)
            if totals:
                totals.clear(row)

        table, length = k.let(state.page_table(first)), k.let(state.position(end - 1) + 1)
        first_page, end_page = chunk_range(k, heads, length, PAGE, tokens=most_tokens)
        parts = k.let(_parts_for(length))
        with k.loop(own_part, least(own_part + 1, parts)) if self.split else k.loop(parts) as part:
            with k.loop(bands * band) as row:
                sums.clear(row * dim, dim)
                weights.clear(row * TALLIES, TALLIES)
                tops[row] = -HUGE
            turns = (k.let(_pages_before(limit, part)) for limit in (first_page, end_page))
            with k.loop(*turns) as turn:
                index = k.let(_page_of(turn, part))
                following = k.let(_page_of(turn + 1, part))
                following = select(following < end_page, following, least((part + 1) * DEALT, end_page - 1))
                keys_at, next_at = (
                    k.let(heads.keys_at(state.page(heads, table, at), kv_head)) for at in (index, following)
                )
                product = PageProduct(k, band, dim, keys_at, next_at, widen=most_tokens > 1)
                with k.loop(bands) as band_index:
                    top_row = k.let(band_index * band)
                    product.scores(mine, top_row * dim, shares)

                    with k.loop(band) as offset:
                        row = k.let(top_row + offset)
                        visible = k.let(state.position(locate(row)[0]) + 1 - index * PAGE)
                        scores = k.let(
                            score_of(k, heads, shares.load(offset * PAGE, PAGE), lane_indices(PAGE), visible)
                        )
                        top = k.let(greatest(k.across_lanes(greatest, scores), tops[row]))
                        share = k.let(select(scores > -HUGE, k.exp2(scores - top), 0.0))
                        fade = k.let(k.exp2(tops[row] - top))
                        shares.store(offset * PAGE, share)
                        tops[row], fades[offset] = top, fade
                        weight = weights.load(row * TALLIES, TALLIES) * fade + k.across_lanes(
                            add, share, down_to=TALLIES
                        )
                        weights.store(row * TALLIES, weight)

                    product.add_values(shares, sums, k.let(top_row * dim), fades)

            with k.loop(rows) as row:
                weight = k.across_lanes(add, weights.load(row * TALLIES, TALLIES))
                if totals:
                    totals.add(row, sums, row * dim, tops[row], weight)
                else:
                    record = k.let(MergeParts(heads).record_at(*locate(row), part))
                    _copy_row(k, sums, row * dim, out, record, dim)
                    out.store(record + dim, join([tops[row], weight]))

        if totals:
            with k.loop(rows) as row:
                token, head = locate(row)
                totals.store(row, out, (token * heads.queries + head) * dim)


def _parts_for(length: Expr) -> Expr:
    return least(ceil_div(length, DEALT * PAGE), PARTS)


def _page_of(turn: Expr, part: Expr) -> Expr:
    return (turn // DEALT * PARTS + part) * DEALT + turn % DEALT


def _pages_before(page: Expr, part: Expr) -> Expr:
    """How many of them are dealt to this part."""
    return page // (PARTS * DEALT) * DEALT + clamp(page % (PARTS * DEALT) - part * DEALT, 0, DEALT)


@dataclass(frozen=True)
class MergeParts(Merge):
    splits: int = PARTS

    def emit(self, k: CpuBuilder) -> None:  # type: ignore[override]
        partial, dim, totals = k.memory("partial", "float32"), self.heads.dim, _Totals(k, 1, self.heads.dim)
        totals.clear(0)
        with k.loop(_parts_for(State(k).position(k.block) + 1)) as part:
            record = k.let(self.record_at(k.block, k.group, part))
            totals.add(0, partial, record, partial[record + dim], partial[record + dim + 1])
        totals.store(0, k.memory("out", "float32"), (k.block * self.heads.queries + k.group) * dim)


class _Totals:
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

    LLVM cannot see that the count is constant. It would unroll the loop and keep whole rows on the stack, past the
    one page that Windows allows without a helper.
    """
    with k.loop(dim // PIECE + (k.first_row >> 31)) as piece:
        yield piece * PIECE, k.let(row * dim + piece * PIECE)


def _copy_row(k: CpuBuilder, source: Memory, source_at: Expr, out: Memory, out_at: Expr, dim: int) -> None:
    with _pieces(k, 0, dim) as (offset, _):
        # Not a plain copy, which LLVM would turn into a call to `memcpy`.
        out.store(out_at + offset, greatest(source.load(source_at + offset, PIECE), -HUGE))

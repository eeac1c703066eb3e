"""Online-softmax attention over the paged cache, a page at a time.

Runs of pages are dealt out in turn to eight parts, each with a softmax of its own, which are folded together in order.
Every form does just that, whether or not it gives the parts to different threads, so all give the same bits.
"""

from dataclasses import dataclass
from itertools import count
from math import gcd

from tvm import tirx

from kilnlm_compile.kernels.attention import Merge, chunk_range
from kilnlm_compile.kernels.cpu.builder import CpuBuilder
from kilnlm_compile.kernels.cpu.byte_product import BytePageProduct
from kilnlm_compile.kernels.cpu.page_product import PageProduct
from kilnlm_compile.kernels.cpu.softmax import Softmax, Totals, copy_row
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import (
    Expr,
    bitcast,
    ceil_div,
    clamp,
    convert,
    greatest,
    join,
    least,
    select,
    split_index,
)

PARTS, DEALT = 8, 4
GOLDEN_SECTION = 0.382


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
        state, (unit, offset) = State(k), map(k.let, split_index(self._group(k), self.tokens))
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

    def _group(self, k: CpuBuilder) -> Expr:
        """Of a few tokens' units, those with work lie in clumps. A stride spreads them over the threads' tasks."""
        if not self.split or self.tokens == 1:
            return k.group
        groups = self.grid[0]
        stride = next(each for each in count(round(groups * GOLDEN_SECTION)) if gcd(each, groups) == 1)
        return k.let(convert("int32", tirx.truncmod(convert("int64", k.group) * stride, groups)))

    def _emit_run(self, k: CpuBuilder, unit: Expr, first: Expr, end: Expr, most_tokens: int) -> None:
        kv_head, part = map(k.let, split_index(unit, PARTS if self.split else 1))
        with k.when(not self.split or part < _parts_for(State(k).position(end - 1) + 1)):
            run = _Run(k, self.heads, kv_head, first, end, most_tokens)
            if self.split:
                run.store_part(part)
            else:
                run.store_whole()


class _Run:
    def __init__(self, k: CpuBuilder, heads: Heads, kv_head: Expr, first: Expr, end: Expr, most_tokens: int) -> None:
        self._k, self._heads, self._state, self._kv_head, self._first = k, heads, State(k), kv_head, first
        # Six rows by two vectors fill 16 registers, and twice the rows fill 32.
        bands = -(-most_tokens * heads.group // (k.isa.registers * 3 // 8))
        self._band = -(-most_tokens * heads.group // bands)
        self._capacity = bands * self._band
        self._product = (BytePageProduct if heads.quantized else PageProduct)(k, heads, self._band, self._capacity)
        self._softmax, self._shares = Softmax(k, heads, self._capacity), k.scratch(self._band * PAGE)
        self._rows = k.let((end - first) * heads.group)
        self._bands = k.let(ceil_div(self._rows, self._band))
        self._table, length = k.let(self._state.page_table(first)), k.let(self._state.position(end - 1) + 1)
        self._pages = chunk_range(k, heads, length, PAGE, tokens=most_tokens)
        self._parts = k.let(_parts_for(length))
        self._lengths = k.scratch(self._capacity)
        with k.loop(self._bands * self._band) as row:
            token, head = self._locate(row)
            self._lengths[row] = bitcast("float32", self._state.position(token) + 1)
            self._product.load_query(row, k.memory("queries", "float32"), (token * heads.queries + head) * heads.dim)

    def store_part(self, part: Expr) -> None:
        k, dim, out = self._k, self._heads.dim, self._k.memory("out", "float32")
        self._attend(part)
        with k.loop(self._rows) as row:
            record = k.let(MergeParts(self._heads).record_at(*self._locate(row), part))
            copy_row(k, self._softmax.sums, row * dim, out, record, dim)
            out.store(record + dim, join(self._softmax.summary(row)))

    def store_whole(self) -> None:
        k, heads, totals = self._k, self._heads, Totals(self._k, self._capacity, self._heads.dim)
        with k.loop(self._rows) as row:
            totals.clear(row)
        with k.loop(self._parts) as part:
            self._attend(part)
            with k.loop(self._rows) as row:
                totals.add(row, self._softmax.sums, row * heads.dim, *self._softmax.summary(row))
        with k.loop(self._rows) as row:
            token, head = self._locate(row)
            totals.store(row, k.memory("out", "float32"), (token * heads.queries + head) * heads.dim)

    def _attend(self, part: Expr) -> None:
        k, end_page = self._k, self._pages[1]
        with k.loop(self._bands * self._band) as row:
            self._softmax.clear(row)
        with k.loop(*(k.let(_pages_before(limit, part)) for limit in self._pages)) as turn:
            index, following = k.let(_page_of(turn, part)), k.let(_page_of(turn + 1, part))
            following = select(following < end_page, following, least((part + 1) * DEALT, end_page - 1))
            page, next_page = (self._state.page(self._heads, self._table, at) for at in (index, following))
            self._product.open(page, next_page, self._kv_head)
            with k.loop(self._bands) as band:
                self._attend_page(k.let(band * self._band), index)

    def _attend_page(self, top_row: Expr, index: Expr) -> None:
        k = self._k
        self._product.scores(top_row, self._shares)
        with k.loop(self._band) as offset:
            row = k.let(top_row + offset)
            visible = k.let(bitcast("int32", self._lengths[row]) - index * PAGE)
            self._softmax.weigh(row, self._shares, k.let(offset * PAGE), visible)
        self._product.add_values(self._shares, self._softmax.sums, top_row)

    def _locate(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's token and head. Rows that only pad a band repeat the last."""
        k, group = self._k, self._heads.group
        token, member = split_index(k.let(least(row, self._rows - 1)), group)
        return k.let(self._first + token), k.let(self._kv_head * group + member)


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
        partial, dim, totals = k.memory("partial", "float32"), self.heads.dim, Totals(k, 1, self.heads.dim)
        totals.clear(0)
        with k.loop(_parts_for(State(k).position(k.block) + 1)) as part:
            record = k.let(self.record_at(k.block, k.group, part))
            totals.add(0, partial, record, partial[record + dim], partial[record + dim + 1])
        totals.store(0, k.memory("out", "float32"), (k.block * self.heads.queries + k.group) * dim)

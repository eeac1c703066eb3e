"""Attention on tensor cores: one kernel for single tokens, one for blocks of them.

The rows of a product are the query heads that share a KV head, for one token or several, so each key is read once for
its whole group.
"""

from dataclasses import dataclass
from functools import partial

from kilnlm_compile.kernels.attention import Merge, chunk_range, each_sequence, to_common_top, visible_keys
from kilnlm_compile.kernels.cuda.builder import WARP, CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import TEAMS
from kilnlm_compile.kernels.cuda.pipeline import Pipeline
from kilnlm_compile.kernels.cuda.softmax import BAND, PageLayout, Softmax
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import (
    Expr,
    ceil_div,
    join,
    least,
    split_index,
    total,
)

ROWS = 2 * TEAMS
# What a decoding warp takes at a time.
KEYS = 16


def suits_tensor_cores(heads: Heads) -> bool:
    """Wider heads would not fit a thread's registers, and the operands are the cache's f16 values."""
    return heads.dim % BAND == 0 and heads.dim <= 128 and heads.group <= ROWS and not heads.quantized


@dataclass(frozen=True)
class TensorDecodeAttention:
    """A block takes one token, one KV head and one of `splits` parts of the context. Its warps share the keys."""

    heads: Heads
    warps: int
    splits: int = 1
    name = "attention"
    awaits_inputs = True

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.kv * self.splits, 1

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def emit(self, k: CudaBuilder) -> None:
        heads, state, vectors = self.heads, State(k), self.heads.dim // 4
        kv_head, split = map(k.let, split_index(k.group, self.splits))
        table, length = k.let(state.page_table(k.block)), k.let(state.position(k.block) + 1)
        start, end = chunk_range(k, heads, length, KEYS, split=split, splits=self.splits)
        first_head = k.let(kv_head * heads.group)
        with k.loop(ceil_div(end * KEYS - start * KEYS + PAGE - 1, PAGE * self.threads)) as turn:
            index = k.let(start * KEYS // PAGE + turn * self.threads + k.thread)
            with k.when(index * PAGE < end * KEYS):
                at = heads.keys_at(state.page(heads, table, index), kv_head, 2)
                k.prefetch(k.buffer("cache", "uint32"), at, 4 * PAGE * heads.dim)
        k.await_inputs()

        members = [k.let(first + k.team) for first in range(0, heads.group, TEAMS)]
        rows = [k.block * heads.queries + first_head + least(member, heads.group - 1) for member in members]
        softmax = Softmax(k, heads, PageLayout(heads.dim), rows)
        with k.loop(ceil_div(end - start - k.warp, self.warps)) as turn:
            first_key = k.let((start + turn * self.warps + k.warp) * KEYS)
            index, slot = map(k.let, split_index(first_key, PAGE))
            page_at = k.let(heads.keys_at(state.page(heads, table, index), kv_head, 2))
            softmax.add(k.buffer("cache", "uint32"), page_at, slot, KEYS, [length - first_key] * 2)

        # Each warp leaves a record like a split's, and the block merges them.
        merge = Merge(heads, self.splits)
        records = k.shared("float32x4", heads.group * self.warps * (vectors + 1))
        for index, member in enumerate(members):
            top, weight, values = softmax.result(index)
            with k.when(member < heads.group):
                at = k.let((member * self.warps + k.warp) * (vectors + 1))
                for vector, value in values:
                    records[at + vector] = value
                with k.when(k.member == 0):
                    records[at + vectors] = join([top, weight, weight, weight])
        k.barrier()
        with k.spread(heads.group * vectors) as item:
            member, vector = map(k.let, split_index(item, vectors))
            starts = [k.let((member * self.warps + warp) * (vectors + 1)) for warp in range(self.warps)]
            summaries = [k.let(records[at + vectors]) for at in starts]
            top, fades, weight = to_common_top(k, summaries)
            weight = k.let(weight)
            value = total(records[at + vector] * fade for at, fade in zip(starts, fades, strict=True))
            out = k.buffer("out", "float32x4")
            if self.splits == 1:
                out[(k.block * heads.queries + first_head) * vectors + item] = value * k.let(1.0 / weight)
            else:
                record = k.let(merge.record_at(k.block, first_head + member, split, 4))
                out[record + vector] = value
                with k.when(vector == 0):
                    out[record + vectors] = join([top, weight, weight, weight])


@dataclass(frozen=True)
class TensorPrefillAttention:
    """A block takes one KV head and a run of tokens. Each warp has 16 of their query rows.

    The warps walk the pages together, through shared memory.
    """

    heads: Heads
    warps: int
    name = "block_attention"

    @property
    def tokens(self) -> int:
        return self.warps * ROWS // self.heads.group

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.kv, self.tokens

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def emit(self, k: CudaBuilder) -> None:
        heads, state = self.heads, State(k)
        count = k.let(state.rows("layers"))
        # The last tokens see the most keys, so they start first.
        first = k.let((ceil_div(count, self.tokens) - 1 - k.block) * self.tokens)
        end = k.let(least(first + self.tokens, count))
        places = [split_index(k.let(k.warp * ROWS + at + k.team), heads.group) for at in (0, TEAMS)]
        tokens = [k.let(least(first + offset, end - 1)) for offset, _ in places]
        rows = [
            k.let(token * heads.queries + k.group * heads.group + member)
            for token, (_, member) in zip(tokens, places, strict=True)
        ]
        layout = PageLayout(heads.dim, padded=True)
        softmax = Softmax(k, heads, layout, rows)
        with each_sequence(k, state, first, end) as (table, length):
            visible = [k.let(visible_keys(state, token, table)) for token in tokens]
            first_page, end_page = chunk_range(k, heads, length, PAGE, tokens=self.tokens)
            pages = k.let(end_page - first_page)
            pipeline = Pipeline(k, "uint32", layout.size, 2, pages, partial(self._copies, k, layout, table, first_page))
            with k.loop(pages) as index:
                seen = [limit - (first_page + index) * PAGE for limit in visible]
                softmax.add(pipeline.slots, pipeline.advance(index), 0, PAGE, seen)
            k.barrier()
        for index, (offset, _) in enumerate(places):
            _, weight, values = softmax.result(index)
            with k.when(first + offset < end):
                scale = k.let(1.0 / weight)
                for vector, value in values:
                    k.buffer("out", "float32x4")[rows[index] * (heads.dim // 4) + vector] = value * scale

    def _copies(
        self, k: CudaBuilder, layout: PageLayout, table: Expr, first: Expr, step: Expr
    ) -> list[tuple[Expr, Expr]]:
        cache, words = k.buffer("cache", "uint32"), self.heads.dim // 2
        assert PAGE * words % (4 * self.threads) == 0
        page_at, copies = k.let(self.heads.keys_at(State(k).page(self.heads, table, first + step), k.group, 2)), []
        for at in (start + 4 * k.thread for start in range(0, PAGE * words, 4 * self.threads)):
            (run, in_run), (slot, in_slot) = split_index(at, 4 * PAGE), split_index(at, words)
            copies.append((run * layout.run + in_run, cache[page_at + at]))
            copies.append((layout.values + slot * layout.slot + in_slot, cache[page_at + PAGE * words + at]))
        return copies

"""What attention kernels share: the walk over a block's sequences, and attention split over the context.

Queries arrive scaled by log2(e) as well as by the head size, so that softmax is a plain `exp2`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.state import Heads, State
from kilnlm_compile.kernels.vectors import Expr, ceil_div, greatest, lane, least, select, total


@contextmanager
def each_sequence(k: Builder, state: State, first: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Visit each sequence among tokens `first` to `end`, with its page table and the keys that its last token sees."""
    with k.loop(first, end) as token:
        table = k.let(state.page_table(token))
        following = select(token + 1 < end, state.page_table(least(token + 1, end - 1)), -1)
        with k.when(following != table):
            yield table, k.let(state.position(token) + 1)


def visible_keys(state: State, token: Expr, table: Expr) -> Expr:
    """How many of a sequence's keys a token attends to: none, if it belongs to another."""
    return select(state.page_table(token) == table, state.position(token) + 1, 0)


def split_range(k: Builder, chunks: Expr, split: Expr, splits: int) -> tuple[Expr, Expr]:
    """The chunks of the context that one split takes. The range may be empty."""
    if splits == 1:
        return 0, chunks
    share = k.let(ceil_div(chunks, splits))
    return k.let(least(split * share, chunks)), k.let(least((split + 1) * share, chunks))


@dataclass(frozen=True)
class Merge:
    """Joins the splits of each head. A split's record is its unnormalised output, its top score and its weight."""

    heads: Heads
    splits: int
    name = "merge"
    threads = 64

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.queries, 1

    @property
    def record(self) -> int:
        """Floats in a record, padded to whole vectors."""
        return self.heads.dim + 4

    def record_at(self, token: Expr, head: Expr, split: Expr, unit: int = 1) -> Expr:
        return ((token * self.heads.queries + head) * self.splits + split) * (self.record // unit)

    def emit(self, k: Builder) -> None:
        partial, out = k.buffer("partial", "float32x4"), k.buffer("out", "float32x4")
        vectors = self.heads.dim // 4
        records = [k.let(self.record_at(k.block, k.group, split, 4)) for split in range(self.splits)]
        summaries = [k.let(partial[record + vectors]) for record in records]
        top = k.let(reduce(greatest, (lane(summary, 0) for summary in summaries)))
        factors = [k.let(k.exp2(lane(summary, 0) - top)) for summary in summaries]
        scale = k.let(1.0 / total(lane(s, 1) * factor for s, factor in zip(summaries, factors, strict=True)))
        with k.spread(vectors) as index:
            value = total(partial[record + index] * factor for record, factor in zip(records, factors, strict=True))
            out[(k.block * self.heads.queries + k.group) * vectors + index] = value * scale

"""What attention kernels share: the walk over a block's sequences, the mask, and splitting the context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import capped
from kilnlm_compile.kernels.state import Heads, State
from kilnlm_compile.kernels.vectors import HUGE, LOG2_E, Expr, ceil_div, greatest, lane, least, select, total

# Softmax starts from a top of `-HUGE`, and this stays far below even that.
MASKED = -2 * HUGE


@contextmanager
def each_sequence(k: Builder, state: State, first: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Visit each sequence among tokens `first` to `end`, with its page table and the keys that its last token sees."""
    with k.loop(first, end) as token:
        table = k.let(state.page_table(token))
        following = select(token + 1 < end, state.page_table(least(token + 1, end - 1)), -1)
        with k.when(following != table):
            yield table, k.let(state.position(token) + 1)


def visible_keys(state: State, token: Expr, table: Expr) -> Expr:
    """How many of a sequence's keys are not in a token's future: none, if it belongs to another."""
    return select(state.page_table(token) == table, state.position(token) + 1, 0)


def score_of(k: Builder, heads: Heads, product: Expr, key: Expr, visible: Expr) -> Expr:
    """A query's score for a key, which is far below any other if the query does not see it."""
    score = select(key < visible, capped(k, product, heads.score_cap and heads.score_cap * LOG2_E), MASKED)
    return select(key >= visible - heads.window, score, MASKED) if heads.window else score


def chunk_range(
    k: Builder, heads: Heads, length: Expr, size: int, *, tokens: int = 1, split: Expr = 0, splits: int = 1
) -> tuple[Expr, Expr]:
    """The chunks of `size` keys that the last `tokens` tokens see, or one split's share of them, which may be none."""
    first = k.let(greatest(length - (tokens - 1 + heads.window), 0) // size) if heads.window else 0
    end = k.let(ceil_div(length, size))
    if splits == 1:
        return first, end
    share = k.let(ceil_div(end - first, splits))
    return k.let(least(first + split * share, end)), k.let(least(first + (split + 1) * share, end))


def to_common_top(k: Builder, summaries: Sequence[Expr]) -> tuple[Expr, list[Expr], Expr]:
    """From each part's top score and weight: the top of all, what each part is multiplied by, and their weight."""
    top = k.let(reduce(greatest, (lane(summary, 0) for summary in summaries)))
    fades = [k.let(k.exp2(lane(summary, 0) - top)) for summary in summaries]
    return top, fades, total(lane(summary, 1) * fade for summary, fade in zip(summaries, fades, strict=True))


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
        _, factors, weight = to_common_top(k, summaries)
        scale = k.let(1.0 / weight)
        with k.spread(vectors) as index:
            value = total(partial[record + index] * factor for record, factor in zip(records, factors, strict=True))
            out[(k.block * self.heads.queries + k.group) * vectors + index] = value * scale

"""Online-softmax attention over the paged cache, for blocks of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from kilnlm_compile.kernels.attention import chunk_range, each_sequence, score_of, visible_keys
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.cache import CacheReader, scaled
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import HUGE, Expr, greatest, join, lane, least, splat, split_index, total

KEYS = 64
# The threads that share four tokens.
LANES = 16
# Where each of a thread's keys lies among them, from its first.
OFFSETS = range(0, KEYS, LANES)


@dataclass(frozen=True)
class PrefillAttention:
    """A workgroup takes one head and a block of tokens, and walks the keys 64 at a time.

    A thread keeps four tokens as the lanes of its vectors. It scores them against four keys, and then, once the
    weights have met in shared memory, sums its own dimensions of the values.
    """

    heads: Heads
    tokens: int = 16
    name = "block_attention"

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.queries, self.tokens

    @property
    def threads(self) -> int:
        return self.tokens // 4 * LANES

    def emit(self, k: GpuBuilder) -> None:
        _Workgroup(k, self.heads, self.tokens).attend()


class _Workgroup:
    def __init__(self, k: GpuBuilder, heads: Heads, count: int) -> None:
        self._k, self._heads, self._count, self._state = k, heads, count, State(k)
        self._cache, self._queries = CacheReader(k, heads, 4), k.buffer("queries", "float32x4")
        self._vectors = vectors = heads.dim // 4
        self._quad, self._lane = map(k.let, split_index(k.thread, LANES))
        self._kv_head = k.let(split_index(k.group, heads.group)[0])
        self._first = k.let(k.block * count)
        self._end = k.let(least(self._first + count, self._state.rows("layers")))
        self._tokens = [k.let(least(self._first + self._quad * 4 + index, self._end - 1)) for index in range(4)]
        self._rows = [k.let((token * heads.queries + k.group) * vectors) for token in self._tokens]
        self._my_vectors = [k.let(least(start + self._lane, vectors - 1)) for start in range(0, vectors, LANES)]

        self._shares, self._exchange = k.shared("float32x4", count // 4 * KEYS), k.shared("float32x4", k.threads)
        self._top, self._weight = k.cell(splat(-HUGE, 4)), k.zeros(4)
        self._sums = [[k.zeros(4) for _ in self._tokens] for _ in self._my_vectors]

    def attend(self) -> None:
        k, heads, state = self._k, self._heads, self._state
        with each_sequence(k, state, self._first, self._end) as (table, length):
            visible = k.let(join([visible_keys(state, token, table) for token in self._tokens]))
            with k.loop(*chunk_range(k, heads, length, KEYS, tokens=self._count)) as chunk:
                indices = (least(chunk * (KEYS // PAGE) + index, (length - 1) // PAGE) for index in range(KEYS // PAGE))
                self._attend_chunk(chunk * KEYS, [k.let(state.page(heads, table, index)) for index in indices], visible)
        self._store()

    def _attend_chunk(self, first_key: Expr, pages: Sequence[Expr], visible: Expr) -> None:
        k = self._k
        scores = [
            k.let(score_of(k, self._heads, product, first_key + offset + self._lane, visible))
            for offset, product in zip(OFFSETS, self._products(pages), strict=True)
        ]
        self._exchange[k.thread] = reduce(greatest, scores)
        k.barrier()
        self._weigh(pages, scores)
        k.barrier()
        for index, page in enumerate(pages):
            values_at = k.let(self._heads.values_at(page, self._kv_head, 4))
            with k.loop(PAGE // 8) as run:
                for slot in (run * 8 + step for step in range(8)):
                    share = k.let(self._shares[self._quad * KEYS + index * PAGE + slot])
                    self._add_value(values_at + slot * self._vectors, share)

    def _products(self, pages: Sequence[Expr]) -> list[Expr]:
        k, cache, places = self._k, self._cache, [self._place(pages, offset) for offset in OFFSETS]
        starts = [k.let(self._heads.keys_at(page, head, 4) + slot * 2) for page, head, slot in places]
        dots = [k.zeros(4) for _ in OFFSETS]
        with k.loop(self._heads.dim // 8) as part:
            for half in (0, 1):
                queries = [k.let(self._queries[row + part * 2 + half]) for row in self._rows]
                columns = [k.let(join([lane(query, dim) for query in queries])) for dim in range(4)]
                for start, dot in zip(starts, dots, strict=True):
                    key = cache.floats(cache.load(start + part * (2 * PAGE) + half))
                    for dim, column in enumerate(columns):
                        dot.value += column * lane(key, dim)
        return [scaled(dot.value, cache.key_scale(*place)) for dot, place in zip(dots, places, strict=True)]

    def _weigh(self, pages: Sequence[Expr], scores: Sequence[Expr]) -> None:
        k = self._k
        top = k.let(reduce(greatest, self._exchanged(), self._top.value))
        fade = k.let(k.exp2(self._top.value - top))
        self._top.value = top
        self._weight.value *= fade
        for offset, score in zip(OFFSETS, scores, strict=True):
            share = k.let(k.exp2(score - top))
            self._weight.value += share
            scale = self._cache.value_scale(*self._place(pages, offset))
            self._shares[self._quad * KEYS + offset + self._lane] = scaled(share, scale)
        for cells in self._sums:
            for index, cell in enumerate(cells):
                cell.value *= lane(fade, index)

    def _add_value(self, at: Expr, share: Expr) -> None:
        for vector, cells in zip(self._my_vectors, self._sums, strict=True):
            values = self._cache.floats(self._cache.load(at + vector))
            for index, cell in enumerate(cells):
                cell.value += values * lane(share, index)

    def _store(self) -> None:
        k, out = self._k, self._k.buffer("out", "float32x4")
        self._exchange[k.thread] = self._weight.value
        k.barrier()
        scale = k.let(1.0 / total(self._exchanged()))
        for index, row in enumerate(self._rows):
            is_token = self._first + self._quad * 4 + index < self._end
            for number, (vector, cells) in enumerate(zip(self._my_vectors, self._sums, strict=True)):
                with k.when(is_token), k.when(number * LANES + self._lane < self._vectors):
                    out[row + vector] = cells[index].value * lane(scale, index)

    def _place(self, pages: Sequence[Expr], offset: int) -> tuple[Expr, Expr, Expr]:
        """The page, head and slot of one of this thread's keys."""
        return pages[offset // PAGE], self._kv_head, offset % PAGE + self._lane

    def _exchanged(self) -> list[Expr]:
        """What each thread with the same tokens has put in."""
        return [self._exchange[self._quad * LANES + at] for at in range(LANES)]

"""Online-softmax attention over the paged cache, for single tokens."""

from dataclasses import dataclass
from functools import reduce

from kilnlm_compile.kernels.attention import Merge, chunk_range, score_of, to_common_top
from kilnlm_compile.kernels.builder import Array
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.cache import CacheReader, scaled
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import HUGE, Expr, greatest, join, least, splat, split_index, total


@dataclass(frozen=True)
class DecodeAttention:
    """A workgroup takes one token, `together` query heads of one KV head, and one of `splits` parts of the context.

    Each round, every thread scores one key. Then threads become lanes over keys by slices of eight dimensions, and
    each keeps a softmax of its own, so that nothing is reduced across the workgroup until the end.
    """

    heads: Heads
    threads: int
    together: int = 1
    splits: int = 1
    name = "attention"

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.queries // self.together * self.splits, 1

    def emit(self, k: GpuBuilder) -> None:
        _Workgroup(k, self).attend()


class _Workgroup:
    def __init__(self, k: GpuBuilder, shape: DecodeAttention) -> None:
        heads, state, members = shape.heads, State(k), range(shape.together)
        self._k, self._heads, self._state, self._members, self._splits = k, heads, state, members, shape.splits
        self._cache, self._queries = CacheReader(k, heads, 8), k.buffer("queries", "float32x4")
        self._slices, self._vectors = heads.dim // 8, heads.dim // 4
        # The largest power of two that leaves a thread for each slice of each lane.
        self._lanes = min(1 << (k.threads // self._slices).bit_length() - 1, PAGE)
        team, self._split = map(k.let, split_index(k.group, shape.splits))
        self._first_head = k.let(team * shape.together)
        self._kv_head = k.let(split_index(self._first_head, heads.group)[0])
        self._lane, self._slice = map(k.let, split_index(k.thread, self._slices))
        self._table, self._length = k.let(state.page_table(k.block)), k.let(state.position(k.block) + 1)
        self._query_at = k.let((k.block * heads.queries + self._first_head) * self._vectors)
        self._last_page = k.let((self._length - 1) // PAGE)

        self._scores = k.shared("float32", shape.together * k.threads)
        self._tops, self._weights = [k.cell(-HUGE) for _ in members], [k.zeros(1) for _ in members]
        self._sums = [(k.zeros(4), k.zeros(4)) for _ in members]

    def attend(self) -> None:
        k = self._k
        chunks = chunk_range(k, self._heads, self._length, k.threads, split=self._split, splits=self._splits)
        with k.loop(*chunks) as chunk:
            first_key = k.let(chunk * k.threads)
            self._score(k.let(first_key + k.thread))
            k.barrier()
            with k.when(self._lanes * self._slices == k.threads or self._lane < self._lanes):
                self._add_values(first_key)
            k.barrier()

        sums, summaries = k.shared("float32x4", self._lanes * self._vectors), k.shared("float32x2", self._lanes)
        for member in self._members:
            if member:
                k.barrier()
            with k.when(self._lane < self._lanes):
                self._share(member, sums, summaries)
            k.barrier()
            with k.when(k.thread < self._vectors):
                self._store(member, sums, summaries)

    def _page(self, index: Expr) -> Expr:
        return self._state.page(self._heads, self._table, least(index, self._last_page))

    def _score(self, key: Expr) -> None:
        k, cache, page = self._k, self._cache, self._page(key // PAGE)
        keys_at = k.let(self._heads.keys_at(page, self._kv_head, 8) + key % PAGE)
        dots = [k.zeros(4) for _ in self._members]
        slices = [cache.load(keys_at + index * PAGE) for index in range(self._slices)]
        for vector in range(self._vectors):
            values = cache.floats(slices[vector // 2], vector % 2)
            for member, dot in enumerate(dots):
                dot.value += values * self._queries[self._query_at + (member * self._vectors + vector)]
        scale = cache.key_scale(page, self._kv_head, key % PAGE)
        for member, dot in enumerate(dots):
            product = scaled(k.dot(dot.value, splat(1.0, 4)), scale)
            self._scores[member * k.threads + k.thread] = score_of(k, self._heads, product, key, self._length)

    def _add_values(self, first_key: Expr) -> None:
        k, cache, offsets = self._k, self._cache, range(0, self._k.threads, self._lanes)
        pages = [self._page(first_key // PAGE + index) for index in range(k.threads // PAGE)]
        starts = [k.let(self._heads.values_at(page, self._kv_head, 8)) for page in pages]
        rows = [cache.load(starts[at // PAGE] + at % PAGE * self._slices + k.thread) for at in offsets]
        scales = [cache.value_scale(pages[at // PAGE], self._kv_head, at % PAGE + self._lane) for at in offsets]
        shares = [self._weigh(member, offsets) for member in self._members]
        for words, scale, *row_shares in zip(rows, scales, *shares, strict=True):
            for half in (0, 1):
                values = cache.floats(words, half)
                for cells, share in zip(self._sums, row_shares, strict=True):
                    cells[half].value += values * scaled(share, scale)

    def _weigh(self, member: int, offsets: range) -> list[Expr]:
        """The shares of this lane's keys. What it has summed so far fades to match them."""
        k, old_top, weight = self._k, self._tops[member], self._weights[member]
        scores = [k.let(self._scores[member * k.threads + offset + self._lane]) for offset in offsets]
        top = k.let(reduce(greatest, scores, old_top.value))
        fade = k.let(k.exp2(old_top.value - top))
        shares = [k.let(k.exp2(score - top)) for score in scores]
        old_top.value = top
        weight.value = weight.value * fade + total(shares)
        for cell in self._sums[member]:
            cell.value *= fade
        return shares

    def _share(self, member: int, sums: Array, summaries: Array) -> None:
        for half, cell in enumerate(self._sums[member]):
            sums[self._k.thread * 2 + half] = cell.value
        with self._k.when(self._slice == 0):
            summaries[self._lane] = join([self._tops[member].value, self._weights[member].value])

    def _store(self, member: int, sums: Array, summaries: Array) -> None:
        """Brings the lanes to a common top, then adds them up: a thread for each four dimensions."""
        k, vectors, out = self._k, self._vectors, self._k.buffer("out", "float32x4")
        top, fades, weight = to_common_top(k, [k.let(summaries[index]) for index in range(self._lanes)])
        weight = k.let(weight)
        value = total(sums[index * vectors + k.thread] * fade for index, fade in enumerate(fades))
        if self._splits == 1:
            out[self._query_at + member * vectors + k.thread] = value / weight
            return
        record = k.let(Merge(self._heads, self._splits).record_at(k.block, self._first_head + member, self._split, 4))
        out[record + k.thread] = value
        with k.leader():
            out[record + vectors] = join([top, weight, weight, weight])

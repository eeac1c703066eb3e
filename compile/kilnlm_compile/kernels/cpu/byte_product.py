"""Attention's two products with one head's page of an 8-bit cache, as dot products of bytes."""

from collections.abc import Callable, Iterator, Sequence
from operator import add

from kilnlm_compile.formats import Q8, Format
from kilnlm_compile.kernels.cpu.builder import CACHE_LINE, CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.softmax import PIECE
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, greatest, splat, unsigned

WORD = 4
# Shares are never negative, so with seven bits they are the same bytes whether a processor takes them as signed or not.
SHARES = Format("q7", 7)
SHARE_WORDS = PAGE // WORD
# A query's record. Where the processor takes wide inputs, its codes are in two planes.
SCALE_AT, OFFSET_AT, CODES_AT = range(3)
# The words of depth that a round of the inner loop takes.
RUN = 2

Step = Callable[[int, Expr, Sequence[Expr], Expr], Expr]
"""From a row, where a run starts, the page's vectors for that run, and a sum: the new sum."""


class BytePageProduct:
    """A `PageProduct` whose sums are exact. Queries are rounded under a scale each, and shares under one a page."""

    def __init__(self, k: CpuBuilder, heads: Heads, band: int, capacity: int) -> None:
        self._k, self._heads, self._band, self._cache = k, heads, band, k.memory("cache", "uint32")
        self._words = heads.dim // WORD
        self._planes = [CODES_AT + plane * self._words for plane in range(1 + k.isa.wide_inputs)]
        self._record = self._planes[-1] + self._words
        self._queries = k.scratch(capacity * self._record)
        self._shares, self._share_scales = k.scratch(band * SHARE_WORDS), k.scratch(band)

    def load_query(self, row: Expr, queries: Memory, at: Expr) -> None:
        k, pieces = self._k, self._k.opaque(self._heads.dim // PIECE)
        at, record = k.let(at), k.let(row * self._record)
        sizes, sums = k.cell(splat(0, PIECE)), k.cell(splat(0, PIECE))
        with k.loop(pieces) as piece:
            sizes.value = greatest(sizes.value, bitcast("int32", queries.load(at + piece * PIECE, PIECE)) & 0x7FFFFFFF)
        peak = self._peak(sizes.value)
        with k.loop(pieces) as piece:
            codes = k.let(k.round(queries.load(at + piece * PIECE, PIECE) * (127.0 / peak)))
            sums.value += codes
            for plane, words in zip(self._planes, self._as_inputs(_words_of(codes)), strict=True):
                self._queries.store(record + plane + piece * (PIECE // WORD), bitcast("float32", words))
        self._queries[record + SCALE_AT] = peak * (1 / 127)
        self._queries[record + OFFSET_AT] = bitcast("float32", k.across_lanes(add, sums.value) * -Q8.zero)

    def open(self, page: Expr, next_page: Expr, kv_head: Expr) -> None:
        self._page_at, self._next_at = (self._k.let(self._heads.keys_at(at, kv_head, WORD)) for at in (page, next_page))
        self._prefetch(self._heads.scales_at(0, 0, WORD), 2 * PAGE)

    def scores(self, top_row: Expr, out: Memory) -> None:
        """The keys are a matrix of weights, with a slot in each lane."""
        k, signed = self._k, self._k.isa.signs(Q8)
        records = [k.let((top_row + row) * self._record) for row in range(self._band)]

        def step(row: int, first: Expr, keys: Sequence[Expr], start: Expr) -> Expr:
            places = (records[row] + first + plane + word for word in range(RUN) for plane in self._planes)
            weights = [words if signed else words ^ unsigned(0x80808080) for words in keys]
            return k.isa.dot(k, Q8, weights, [self._everywhere(self._queries, at) for at in places], start)

        for row, slot, sums in self._multiply(0, self._words, PAGE, step):
            dots = sums if signed else sums + bitcast("int32", self._queries[records[row] + OFFSET_AT])
            scale = self._scales(slot, k.lanes) * self._queries[records[row] + SCALE_AT]
            out.store(row * PAGE + slot, convert("float32", dots) * scale)

    def add_values(self, shares: Memory, out: Memory, top_row: Expr) -> None:
        """The shares take the place of weights, and the values, with a dimension in each lane, that of inputs."""
        k, dim, out_at = self._k, self._heads.dim, self._k.let(top_row * self._heads.dim)
        with k.loop(self._band) as row:
            weighted = k.let(shares.load(row * PAGE, PAGE) * self._scales(PAGE, PAGE))
            peak = self._peak(bitcast("int32", weighted))
            self._shares.store(row * SHARE_WORDS, bitcast("float32", _words_of(k.round(weighted * (127.0 / peak)))))
            self._share_scales[row] = peak * (1 / 127)

        def step(row: int, first: Expr, values: Sequence[Expr], start: Expr) -> Expr:
            weights = [self._everywhere(self._shares, row * SHARE_WORDS + first + word) for word in range(RUN)]
            return k.isa.dot(k, SHARES, weights, [each for words in values for each in self._as_inputs(words)], start)

        for row, column, sums in self._multiply(self._heads.values_at(0, 0, WORD), SHARE_WORDS, dim, step):
            at = k.let(out_at + row * dim + column)
            out.store(at, out.load(at, k.lanes) + convert("float32", sums) * self._share_scales[row])

    def _multiply(self, at: int, depth: int, width: int, step: Step) -> Iterator[tuple[int, Expr, Expr]]:
        """By the words `[depth][width]` of the page. The caller emits what is done with each row, column and sums."""
        k, lanes = self._k, self._k.lanes
        room = max(k.isa.registers * 3 // 8 // self._band, 1)
        vectors = max(count for count in range(1, room + 1) if width // lanes % count == 0)
        steps, words = depth // RUN, RUN * vectors * lanes
        with k.loop(width // (vectors * lanes)) as panel:
            columns = [k.let((panel * vectors + vector) * lanes) for vector in range(vectors)]
            tile = [[k.cell(splat(0, lanes)) for _ in columns] for _ in range(self._band)]
            # Were it unrolled, LLVM would keep every row's operands on the stack.
            with k.loop(k.opaque(steps)) as index:
                self._prefetch(at + (panel * steps + index) * words, words)
                first = k.let(self._page_at + at + index * (RUN * width) + columns[0])
                for vector in range(vectors):
                    right = [k.let(self._cache.load(first + n * width + vector * lanes, lanes)) for n in range(RUN)]
                    for row, cells in enumerate(tile):
                        cells[vector].value = step(row, index * RUN, right, cells[vector].value)
            for row, cells in enumerate(tile):
                yield from ((row, column, cell.value) for column, cell in zip(columns, cells, strict=True))

    def _peak(self, sizes: Expr) -> Expr:
        """From the bits of floats that are not negative, which order as those do."""
        return self._k.let(greatest(bitcast("float32", self._k.across_lanes(greatest, sizes)), 1e-30))

    def _scales(self, first: Expr, count: int) -> Expr:
        return bitcast("float32", self._cache.load(self._page_at + self._heads.scales_at(0, 0, WORD) + first, count))

    def _everywhere(self, memory: Memory, at: Expr) -> Expr:
        return splat(bitcast("uint32", memory[at]), self._k.lanes)

    def _as_inputs(self, words: Expr) -> list[Expr]:
        if not self._k.isa.wide_inputs:
            return [words]
        pairs = self._k.let(bitcast("int16", words))
        return [bitcast("uint32", each >> 8) for each in (pairs << 8, pairs)]

    def _prefetch(self, at: Expr, words: int) -> None:
        for offset in range(0, words, CACHE_LINE // WORD):
            self._cache.prefetch(self._next_at + at + offset)


def _words_of(codes: Expr) -> Expr:
    return bitcast("uint32", convert("int8", codes))

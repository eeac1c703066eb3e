"""Attention's two products with one head's page of an 8-bit cache, as dot products of bytes."""

from operator import add

from kilnlm_compile.formats import CHUNKS, Q8, Format
from kilnlm_compile.kernels.cpu.builder import CACHE_LINE, CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.softmax import PIECE
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, greatest, splat, unsigned

WORD = 4
# Shares are never negative, so with seven bits they are the same bytes whether a processor takes them as signed or not.
SHARES = Format("q7", 7)
SCALE_AT, OFFSET_AT, CODES_AT = range(3)


class BytePageProduct:
    """A `PageProduct` whose sums are exact. Queries are rounded under a scale each, and shares under one a page."""

    def __init__(self, k: CpuBuilder, heads: Heads, band: int, capacity: int) -> None:
        self._k, self._heads, self._cache = k, heads, k.memory("cache", "uint32")
        self._band, self._words, self._planes = band, heads.dim // WORD, 1 + k.isa.wide_inputs
        self._record = CODES_AT + self._planes * self._words
        self._queries, self._codes, self._steps = (
            k.scratch(capacity * self._record),
            k.scratch(band * CHUNKS),
            k.scratch(band),
        )

    def load_query(self, row: Expr, queries: Memory, at: Expr) -> None:
        k, pieces, at, record = (
            self._k,
            self._k.opaque(self._heads.dim // PIECE),
            self._k.let(at),
            self._k.let(row * self._record),
        )
        sizes, sums = k.cell(splat(0, PIECE)), k.cell(splat(0, PIECE))
        with k.loop(pieces) as piece:
            sizes.value = greatest(sizes.value, bitcast("int32", queries.load(at + piece * PIECE, PIECE)) & 0x7FFFFFFF)
        peak = self._peak(sizes.value)
        with k.loop(pieces) as piece:
            codes = k.let(k.round(queries.load(at + piece * PIECE, PIECE) * (127.0 / peak)))
            sums.value += codes
            for plane, words in enumerate(self._as_inputs(_words_of(codes))):
                self._queries.store(
                    record + CODES_AT + plane * self._words + piece * (PIECE // WORD), bitcast("float32", words)
                )
        self._queries[record + SCALE_AT] = peak * (1 / 127)
        self._queries[record + OFFSET_AT] = bitcast("float32", k.across_lanes(add, sums.value) * -Q8.zero)

    def open(self, page: Expr, next_page: Expr, kv_head: Expr) -> None:
        self._page_at, self._next_at = (self._k.let(self._heads.keys_at(at, kv_head, WORD)) for at in (page, next_page))
        self._prefetch(self._heads.scales_at(0, 0, WORD), 2 * PAGE)

    def scores(self, top_row: Expr, out: Memory) -> None:
        """The keys are a matrix of weights, with a slot in each lane."""
        k, lanes, pieces, chunks = self._k, self._k.lanes, self._heads.dim // PIECE, range(PIECE // WORD)
        records = [k.let((top_row + row) * self._record) for row in range(self._band)]
        width = lanes * (2 if k.isa.registers > 16 else 1)
        with k.loop(PAGE // width) as panel:
            slots = [k.let(panel * width + offset) for offset in range(0, width, lanes)]
            starts = (0 if k.isa.signs(Q8) else bitcast("int32", self._queries[at + OFFSET_AT]) for at in records)
            tile = [[k.cell(splat(start, lanes)) for _ in slots] for start in starts]
            with k.loop(pieces) as piece:
                self._prefetch((panel * pieces + piece) * (width * len(chunks)), width * len(chunks))
                first = k.let(piece * len(chunks))
                keys = [[self._keys((first + chunk) * PAGE + slot) for chunk in chunks] for slot in slots]
                for record, cells in zip(records, tile, strict=True):
                    places = (
                        CODES_AT + plane * self._words + chunk for chunk in chunks for plane in range(self._planes)
                    )
                    query = [self._everywhere(self._queries, record + first + place) for place in places]
                    for cell, weights in zip(cells, keys, strict=True):
                        cell.value = k.isa.dot(k, Q8, weights, query, cell.value)
            for row, (record, cells) in enumerate(zip(records, tile, strict=True)):
                for slot, cell in zip(slots, cells, strict=True):
                    scale = self._scales(slot, lanes) * self._queries[record + SCALE_AT]
                    out.store(row * PAGE + slot, convert("float32", cell.value) * scale)

    def add_values(self, shares: Memory, out: Memory, top_row: Expr) -> None:
        """The shares take the place of weights, and the values, with a dimension in each lane, that of inputs."""
        k, lanes, dim, rows = self._k, self._k.lanes, self._heads.dim, range(self._band)
        with k.loop(self._band) as row:
            weighted = k.let(shares.load(row * PAGE, PAGE) * self._scales(PAGE, PAGE))
            peak = self._peak(bitcast("int32", weighted))
            self._codes.store(row * CHUNKS, bitcast("float32", _words_of(k.round(weighted * (127.0 / peak)))))
            self._steps[row] = peak * (1 / 127)
        values_at, out_at = self._heads.values_at(0, 0, WORD), k.let(top_row * dim)
        with k.loop(dim // lanes) as vector:
            self._prefetch(values_at + vector * (CHUNKS * lanes), CHUNKS * lanes)
            at = k.let(self._page_at + values_at + vector * lanes)
            values = [each for n in range(CHUNKS) for each in self._as_inputs(self._cache.load(at + n * dim, lanes))]
            values = list(map(k.let, values))
            for row in rows:
                weights = [self._everywhere(self._codes, row * CHUNKS + n) for n in range(CHUNKS)]
                each = k.let(k.isa.dot(k, SHARES, weights, values, splat(0, lanes)))
                place = k.let(out_at + row * dim + vector * lanes)
                out.store(place, out.load(place, lanes) + convert("float32", each) * self._steps[row])

    def _peak(self, sizes: Expr) -> Expr:
        """From the bits of floats that are not negative, which order as those do."""
        return self._k.let(greatest(bitcast("float32", self._k.across_lanes(greatest, sizes)), 1e-30))

    def _keys(self, at: Expr) -> Expr:
        words = self._cache.load(self._page_at + at, self._k.lanes)
        return self._k.let(words if self._k.isa.signs(Q8) else words ^ unsigned(0x80808080))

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

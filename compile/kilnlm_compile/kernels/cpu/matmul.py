"""Matrix products for one token or many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from kilnlm.devices.native import STREAMS_PAST_CACHE
from kilnlm_compile.formats import CHUNKS, F16, GROUP, TILE
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.codes import chunk_codes, words_of_chunk
from kilnlm_compile.kernels.cpu.builder import CACHE_LINE, KEEP, NON_TEMPORAL, CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.isa import MOST_OFFSETS
from kilnlm_compile.kernels.cpu.prepare import INPUTS_AT, OFFSETS_AT, SCALE_AT, TOKEN_BLOCK, Records
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, join, least, pick, splat, unsigned

STRIP_TILES = 2
# Far enough ahead to cover the latency of memory, and to cross the page boundaries where hardware prefetch stops.
PREFETCH_WORDS = 512


@dataclass(frozen=True)
class MatMul:
    """A unit of work is a strip of rows by a block of tokens. Each lane is a row, so no sum ever crosses lanes.

    There are two ways through it. A few tokens can keep their sums in registers while the weights stream past. Or a
    group's weights are unpacked into registers once, and every token of the block passes over them.
    """

    op: Linear
    single: bool

    @property
    def name(self) -> str:
        return f"{'matvec' if self.single else 'matmul'}_{self.op.epilogue.name}"

    @property
    def strip(self) -> int:
        return TILE if self.single else STRIP_TILES * TILE

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.op.rows // self.strip), 1 if self.single else TOKEN_BLOCK

    def emit(self, k: CpuBuilder) -> None:
        op, strip, records = self.op, self.strip, Records(k, self.op.input, self.op.format, self.single)
        if self.single:
            (value,) = self._stream(k, k.group, [0], records.stride)
            op.epilogue.apply(k, k.block, k.let(k.first_row + k.group * TILE), value)
            return
        sums = k.scratch(TOKEN_BLOCK * strip)
        count = k.let(least(State(k).rows(op.input.stage) - k.block * TOKEN_BLOCK, TOKEN_BLOCK))
        (self._stream_block if k.isa.streaming_tokens(op.format) else self._hold_weights)(k, sums, records, count)
        with k.loop(count) as token, k.loop(STRIP_TILES) as tile:
            row = k.let(k.group * strip + tile * TILE)
            with k.when(op.rows % strip == 0 or row < op.rows):
                value = k.let(sums.load(token * strip + tile * TILE, TILE))
                op.epilogue.apply(k, k.let(k.block * TOKEN_BLOCK + token), k.let(k.first_row + row), value)

    def _stream(self, k: CpuBuilder, tile: Expr, first_records: Sequence[Expr], stride: Expr) -> list[Expr]:
        """A tile of results for each token."""
        op, starts, together = self.op, range(0, TILE, k.lanes), k.isa.side_by_side
        # As `Memory.clear` leaves them, so that both ways agree even on the sign of a zero.
        sums = [[k.cell(splat(-0.0, k.lanes)) for _ in starts] for _ in first_records]
        with k.loop(op.input.groups) as group:
            block = k.let(self._block(tile, group))
            self._prefetch(k, block + PREFETCH_WORDS)
            records = [k.let(first + group * stride) for first in first_records]
            for first, part in product(range(0, len(starts), together), self._parts()):
                unpacked = [self._unpack(k, block, start, part) for start in starts[first : first + together]]
                cells = [cell for own in sums for cell in own[first : first + together]]
                self._accumulate(k, cells, records, unpacked, part)
        return [k.let(join([cell.value for cell in own])) for own in sums]

    def _stream_block(self, k: CpuBuilder, sums: Memory, records: Records, count: Expr) -> None:
        for tokens in _in_tiles(k, count, k.isa.streaming_tokens(self.op.format)):
            first = records.start(k.block * TOKEN_BLOCK + tokens[0])
            firsts = [first + index * records.size for index in range(len(tokens))]
            with k.loop(STRIP_TILES) as tile:
                values = self._stream(k, k.group * STRIP_TILES + tile, firsts, records.stride)
                for token, value in zip(tokens, values, strict=True):
                    sums.store(token * self.strip + tile * TILE, value)

    def _hold_weights(self, k: CpuBuilder, sums: Memory, records: Records, count: Expr) -> None:
        first, together = records.start(k.block * TOKEN_BLOCK), 2 if k.isa.registers >= 16 else 1
        with k.loop(count) as token:
            sums.clear(token * self.strip, self.strip)
        with k.loop(self.op.input.groups) as group:
            for tile in range(STRIP_TILES):
                self._prefetch(k, self._block((k.group + 1) * STRIP_TILES + tile, group))
            with k.loop(self.strip // (k.lanes * together)) as band:
                starts = [k.let((band * together + index) * k.lanes) for index in range(together)]
                blocks = [k.let(self._block(k.group * STRIP_TILES + start // TILE, group)) for start in starts]
                for part in self._parts():
                    unpacked = [
                        list(map(k.let, self._unpack(k, block, start % TILE, part)))
                        for block, start in zip(blocks, starts, strict=True)
                    ]
                    with k.loop(count) as token:
                        places = [k.let(token * self.strip + start) for start in starts]
                        cells = [k.cell(sums.load(place, k.lanes)) for place in places]
                        record = k.let(first + group * records.stride + token * records.size)
                        self._accumulate(k, cells, [record], unpacked, part)
                        for cell, place in zip(cells, places, strict=True):
                            sums.store(place, cell.value)

    def _block(self, tile: Expr, group: Expr) -> Expr:
        return (tile * self.op.input.groups + group) * self.op.format.block_words

    def _parts(self) -> range:
        """The first column of each run that is unpacked at once. A run is eight vectors."""
        return range(0, GROUP, CHUNKS if self.op.format == F16 else GROUP)

    def _prefetch(self, k: CpuBuilder, block: Expr) -> None:
        """One token reads each weight once, so on some processors the caches need not keep it."""

        def lines(locality: int) -> None:
            for offset in range(0, self.op.format.block_words, CACHE_LINE // 4):
                k.memory("weights", "uint32").prefetch(block + offset, locality)

        if not (self.single and k.isa.streams_past_cache):
            lines(KEEP)
            return
        streams = k.setting(STREAMS_PAST_CACHE)
        with k.when(streams != 0):
            lines(NON_TEMPORAL)
        with k.when(streams == 0):
            lines(KEEP)

    def _unpack(self, k: CpuBuilder, block: Expr, start: Expr, part: int) -> list[Expr]:
        """Eight vectors of the rows from `start`, followed by their scales if the format has them.

        Codes are unpacked where they are used, so that a single token's products need not wait for all of them.
        """
        format, weights, lanes = self.op.format, k.memory("weights", "uint32"), k.lanes

        def word(index: int) -> Expr:
            return weights.load(block + index * TILE + start, lanes)

        if format == F16:
            pairs = [k.let(k.unpack_halves(word(index))) for index in range(part // 2, (part + CHUNKS) // 2)]
            return [k.let(pick(pair, range(half, 2 * lanes, 2))) for pair in pairs for half in (0, 1)]
        words = [word(index) for index in range(format.row_words)]
        codes = [chunk_codes(format, [words[at] for at in words_of_chunk(format, n)], n) for n in range(CHUNKS)]
        if k.isa.signs(format):
            codes = [packed ^ unsigned(0x80808080) for packed in codes]
        scales = k.unpack_halves(weights.load(block + format.scales_at + start // 2, lanes // 2))
        return [*codes, scales]

    def _accumulate(
        self, k: CpuBuilder, cells: Sequence[Cell], records: Sequence[Expr], unpacked: Sequence[list[Expr]], part: int
    ) -> None:
        """There is a cell for each record and, within that, for each vector of rows."""
        x, pairs = k.memory("x", "int32"), [(record, vectors) for record in records for vectors in unpacked]
        if self.op.format == F16:
            for cell, (record, columns) in zip(cells, pairs, strict=True):
                for index, column in enumerate(columns):
                    cell.value += column * bitcast("float32", x[record + part + index])
            return
        products = [
            (
                vectors[:-1],
                [splat(x[record + INPUTS_AT + index], k.lanes) for index in range(k.isa.input_words)],
                [splat(x[record + OFFSETS_AT + index], k.lanes) for index in range(MOST_OFFSETS)],
            )
            for record, vectors in pairs
        ]
        for cell, dots, (record, vectors) in zip(cells, k.isa.dots(k, self.op.format, products), pairs, strict=True):
            cell.value += convert("float32", dots) * (vectors[-1] * bitcast("float32", x[record + SCALE_AT]))


def _in_tiles(k: CpuBuilder, count: Expr, size: int) -> Iterator[list[Expr]]:
    """Loops over that many tokens, `size` at a time and then half as many, down to one. The caller emits the bodies."""
    with k.loop(count // size) as index:
        yield [k.let(index * size + offset) for offset in range(size)]
    while size := size // 2:
        with k.when(count & size != 0):
            yield [k.let((count & -2 * size) + offset) for offset in range(size)]

"""Matrix products for one token or many, and the kernel that turns their input into int8."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add

from kilnlm_compile.formats import CHUNKS, F16, GROUP, TILE, Format
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.codes import chunk_codes, words_of_chunk
from kilnlm_compile.kernels.cpu.builder import CACHE_LINE, CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.isa import MOST_OFFSETS
from kilnlm_compile.kernels.linear import Input, Linear, hadamard
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import (
    Expr,
    bitcast,
    convert,
    greatest,
    join,
    least,
    pick,
    splat,
    split_index,
    unsigned,
)

# Tokens that share one unpacking of the weights.
TOKEN_BLOCK = 32
SCALE_AT, OFFSETS_AT = range(2)
INPUTS_AT = OFFSETS_AT + MOST_OFFSETS
# Far enough ahead to cover the latency of memory, and to cross the page boundaries where hardware prefetch stops.
PREFETCH_WORDS = 512


def record_words(format: Format, input_words: int) -> int:
    """One token's group of prepared input: 32 floats, or a scale, what the codes' offset adds, and 32 integers."""
    return GROUP if format == F16 else INPUTS_AT + input_words


def prepared_words(input: Input, format: Format, tokens: int) -> int:
    """Enough for any instruction set."""
    width = min(tokens, TOKEN_BLOCK)
    return -(-tokens // width) * width * input.groups * record_words(format, 2 * CHUNKS)


@dataclass(frozen=True)
class Prepare:
    """Gathers, transforms and quantizes rows into `[token block][group][token]` records, in the order they are read."""

    input: Input
    format: Format
    name = "prepare"
    grid = (1, 1)

    def emit(self, k: CpuBuilder) -> None:
        input, state = self.input, State(k)
        x, out = k.memory("x", "float32"), k.memory("out", "int32")
        x_at, factor = k.let(state.source(input.stage, k.block) * input.columns), 1.0
        if input.norm_eps is not None:
            squares = k.zeros(GROUP)
            with k.loop(input.groups) as group:
                value = k.let(x.load(x_at + group * GROUP, GROUP))
                squares.value += value * value
            factor = k.let(input.norm_factor(k.across_lanes(add, squares.value)))

        width = k.let(least(state.rows(input.stage), TOKEN_BLOCK))
        block, token = split_index(k.block, TOKEN_BLOCK)
        with k.loop(input.groups) as group:
            value = x.load(x_at + group * GROUP, GROUP)
            if input.has_gain:
                value *= k.memory("gain", "float32").load(group * GROUP, GROUP)
            (value,) = hadamard(k, [value]) if input.rotated else [k.let(value)]
            at = k.let(((block * input.groups + group) * width + token) * record_words(self.format, k.isa.input_words))
            if self.format == F16:
                out.store(at, bitcast("int32", value * factor))
                return
            # Floats of one sign order as their bits do, and an integer maximum has no NaN to look out for.
            largest = bitcast("float32", k.across_lanes(greatest, bitcast("int32", value) & 0x7FFFFFFF))
            codes = k.let(k.round(value * (127.0 / greatest(largest, 1e-30))))
            out.store(at + INPUTS_AT, k.isa.pack_inputs(codes))
            out[at + SCALE_AT] = bitcast("int32", largest * (factor / 127.0))
            out.store(at + OFFSETS_AT, k.isa.offsets(k, self.format, codes))


@dataclass(frozen=True)
class MatMul:
    """A unit of work is a strip of rows by a block of tokens.

    A group's weights are unpacked into registers once, and every token of the block then passes over them. Each lane
    is a row, so no sum ever crosses lanes. With `single`, there is one token and its sums stay in registers.
    """

    op: Linear
    single: bool

    @property
    def name(self) -> str:
        return f"{'matvec' if self.single else 'matmul'}_{self.op.epilogue.name}"

    @property
    def strip(self) -> int:
        return TILE if self.single else 2 * TILE

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.op.rows // self.strip), 1 if self.single else TOKEN_BLOCK

    def emit(self, k: CpuBuilder) -> None:
        (self._emit_single if self.single else self._emit_block)(k)

    def _emit_single(self, k: CpuBuilder) -> None:
        op, weights, starts = self.op, k.memory("weights", "uint32"), range(0, TILE, k.lanes)
        sums = [k.zeros(k.lanes) for _ in starts]
        with k.loop(op.input.groups) as group:
            block = k.let((k.group * op.input.groups + group) * op.format.block_words)
            self._prefetch(weights, block + PREFETCH_WORDS)
            record, together = k.let(group * self._record_words(k)), k.isa.side_by_side
            for first in range(0, len(starts), together):
                for part in self._parts():
                    unpacked = [self._unpack(k, block, start, part) for start in starts[first : first + together]]
                    self._accumulate(k, sums[first : first + together], [record], unpacked, part)
        op.epilogue.apply(k, k.block, k.let(k.first_row + k.group * TILE), k.let(join([cell.value for cell in sums])))

    def _emit_block(self, k: CpuBuilder) -> None:
        op, lanes, strip = self.op, k.lanes, self.strip
        weights, sums = k.memory("weights", "uint32"), k.scratch(TOKEN_BLOCK * strip)
        rows = k.let(State(k).rows(op.input.stage))
        width, count = k.let(least(rows, TOKEN_BLOCK)), k.let(least(rows - k.block * TOKEN_BLOCK, TOKEN_BLOCK))
        tile_words = op.input.groups * op.format.block_words
        together = 2 if k.isa.registers >= 16 else 1
        with k.loop(count) as token:
            sums.clear(token * strip, strip)
        with k.loop(op.input.groups) as group:
            records = k.let((k.block * op.input.groups + group) * width * self._record_words(k))
            first_block = k.let(k.group * (strip // TILE) * tile_words + group * op.format.block_words)
            for tile in range(strip // TILE):
                self._prefetch(weights, first_block + (strip // TILE + tile) * tile_words)
            with k.loop(strip // (lanes * together)) as band:
                starts = [k.let((band * together + index) * lanes) for index in range(together)]
                for part in self._parts():
                    unpacked = [
                        list(map(k.let, self._unpack(k, first_block + at // TILE * tile_words, at % TILE, part)))
                        for at in starts
                    ]
                    for tokens in _in_tiles(k, count, k.isa.side_by_side):
                        places = [k.let(token * strip + start) for token in tokens for start in starts]
                        cells = [k.cell(sums.load(place, lanes)) for place in places]
                        inputs = [k.let(records + token * self._record_words(k)) for token in tokens]
                        self._accumulate(k, cells, inputs, unpacked, part)
                        for cell, place in zip(cells, places, strict=True):
                            sums.store(place, cell.value)
        with k.loop(count) as token, k.loop(strip // TILE) as tile:
            row = k.let(k.group * strip + tile * TILE)
            with k.when(op.rows % strip == 0 or row < op.rows):
                value = k.let(sums.load(token * strip + tile * TILE, TILE))
                op.epilogue.apply(k, k.let(k.block * TOKEN_BLOCK + token), k.let(k.first_row + row), value)

    def _parts(self) -> range:
        """The first column of each run that is unpacked at once. A run is eight vectors."""
        return range(0, GROUP, CHUNKS if self.op.format == F16 else GROUP)

    def _prefetch(self, weights: Memory, block: Expr) -> None:
        for offset in range(0, self.op.format.block_words, CACHE_LINE // 4):
            weights.prefetch(block + offset)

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
                *(splat(x[record + OFFSETS_AT + index], k.lanes) for index in range(MOST_OFFSETS)),
            )
            for record, vectors in pairs
        ]
        for cell, dots, (record, vectors) in zip(cells, k.isa.dots(k, self.op.format, products), pairs, strict=True):
            cell.value += convert("float32", dots) * (vectors[-1] * bitcast("float32", x[record + SCALE_AT]))

    def _record_words(self, k: CpuBuilder) -> int:
        return record_words(self.op.format, k.isa.input_words)


def _in_tiles(k: CpuBuilder, count: Expr, size: int) -> Iterator[list[Expr]]:
    """Loops over that many tokens, `size` at a time and then singly. The caller emits each loop's body."""
    with k.loop(count // size) as index:
        yield [k.let(index * size + offset) for offset in range(size)]
    if size > 1:
        with k.loop(count // size * size, count) as token:
            yield [token]

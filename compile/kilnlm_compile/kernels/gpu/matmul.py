"""The tiled matrix product of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from tvm import tirx

from kilnlm_compile.formats import CHUNKS, GROUP, MAX_HALF, TILE
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.codes import read_chunk
from kilnlm_compile.kernels.gpu.blocks import QUADS, Blocks
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.registers import hold, refill
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, ceil_div, clamp, convert, lane, least, split_index

Sums = Sequence[Sequence[Cell]]
"""A thread's results, by token and then by quad of rows."""


@dataclass(frozen=True)
class MatMul:
    """A workgroup takes `rows` by `tokens` of the result, a group of columns at a time, through shared memory.

    Weights are dequantized once as they are staged. A thread keeps `thread_rows` by `thread_tokens` sums, and
    fetches the next group into registers before it multiplies the current one.
    """

    op: Linear
    rows: int
    tokens: int
    thread_rows: int
    thread_tokens: int
    half: bool = False
    """Whether shared memory holds f16, which halves its size and its traffic."""

    @property
    def name(self) -> str:
        return f"matmul_{self.op.epilogue.name}"

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.op.rows, self.rows), self.tokens

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.tokens // self.thread_tokens)

    def emit(self, k: GpuBuilder) -> None:
        op, row_lanes, token_lanes = self.op, self.rows // self.thread_rows, self.tokens // self.thread_tokens
        token_lane, row_lane = split_index(k.thread, row_lanes)
        quads = [k.let(first + row_lane) for first in range(0, self.rows // 4, row_lanes)]
        tokens = [k.let(first + token_lane) for first in range(0, self.tokens, token_lanes)]
        count, first_token = k.let(State(k).rows(op.input.stage)), k.let(k.block * self.tokens)
        stage = self._staging(k, first_token, count)
        sums = [[k.zeros(4) for _ in quads] for _ in tokens]

        with k.loop(op.input.groups) as group:
            stage.publish()
            k.barrier()
            stage.fetch(k.let(least(group + 1, op.input.groups - 1)))
            stage.multiply(sums, quads, tokens)
            k.barrier()

        for cells, within in zip(sums, tokens, strict=True):
            token = k.let(first_token + within)
            for cell, quad in zip(cells, quads, strict=True):
                row = k.let(k.group * self.rows + quad * 4)
                with k.when(tirx.all(token < count, row < op.rows)):
                    op.epilogue.apply(k, token, k.let(row + k.first_row), k.let(cell.value))

    def _staging(self, k: GpuBuilder, first_token: Expr, count: Expr) -> "Staging":
        return Staging(k, self, first_token, count, "float32x4", CHUNKS)


class Staging:
    """Moves one group of columns from global memory to registers, from there to shared memory, and multiplies it."""

    def __init__(self, k: GpuBuilder, tile: MatMul, first_token: Expr, count: Expr, dtype: str, vectors: int) -> None:
        """A token's group of the input is this many vectors of this type."""
        self._k, self._tile, self._blocks = k, tile, Blocks(k, tile.op)
        self._x, self._vectors = k.buffer("x", dtype), vectors
        self._quads = tile.rows // 4
        self._allocate()

        def items(size: int) -> list[Expr]:
            # Spare threads repeat an item, which costs less than a branch.
            return [k.let(split_index(k.thread + first, size)[1]) for first in range(0, size, tile.threads)]

        # Each weight item is a quad of rows by four columns; each input item is one vector of a token.
        self._weight_items = [tuple(map(k.let, split_index(item, self._quads))) for item in items(self._quads * CHUNKS)]
        self._input_items = items(tile.tokens * vectors)
        self._input_starts = [
            k.let(least(first_token + token, count - 1) * (tile.op.input.groups * vectors) + vector)
            for token, vector in (split_index(item, vectors) for item in self._input_items)
        ]
        words, values = self._load(0)
        self._words, self._values = [hold(k, each) for each in words], hold(k, values)

    def fetch(self, group: Expr) -> None:
        words, values = self._load(group)
        for cells, each in zip(self._words, words, strict=True):
            refill(cells, each)
        refill(self._values, values)

    def publish(self) -> None:
        for (chunk, quad), cells in zip(self._weight_items, self._words, strict=True):
            self._publish_weights(chunk, quad, [cell.value for cell in cells])
        for item, cell in zip(self._input_items, self._values, strict=True):
            self._inputs[item] = self._narrow(cell.value)

    def multiply(self, sums: Sums, quads: Sequence[Expr], tokens: Sequence[Expr]) -> None:
        k = self._k
        with k.loop(CHUNKS) as chunk:
            inputs = [k.let(convert("float32", self._inputs[token * CHUNKS + chunk])) for token in tokens]
            for column, (index, quad) in product(range(4), enumerate(quads)):
                weights = k.let(convert("float32", self._weights[(chunk * 4 + column) * self._quads + quad]))
                for cells, value in zip(sums, inputs, strict=True):
                    cells[index].value += weights * lane(value, column)

    def _allocate(self) -> None:
        dtype = "float16x4" if self._tile.half else "float32x4"
        self._weights = self._k.shared(dtype, GROUP * self._quads)
        self._inputs = self._k.shared(dtype, CHUNKS * self._tile.tokens)

    def _publish_weights(self, chunk: Expr, quad: Expr, words: Sequence[Expr]) -> None:
        format = self._tile.op.format
        columns = read_chunk(self._k, format, words[:-1] if format.scaled else words, chunk)
        if format.scaled:
            scales = self._blocks.scales(words[-1], quad % QUADS)
            columns = [column * scales for column in columns]
        for index, column in enumerate(columns):
            self._weights[(chunk * 4 + index) * self._quads + quad] = self._narrow(column)

    def _narrow(self, value: Expr) -> Expr:
        return convert("float16", clamp(value, -MAX_HALF, MAX_HALF)) if self._tile.half else value

    def _load(self, group: Expr) -> tuple[list[list[Expr]], list[Expr]]:
        """The words of each weight item, with its scales last, and a vector for each input item."""
        blocks, words = self._blocks, []
        for chunk, quad in self._weight_items:
            tile_index = blocks.clamp_tile(self._k.group * (self._tile.rows // TILE) + quad // QUADS)
            block, within = blocks.at(tile_index, group), quad % QUADS
            scales = [blocks.scale_words(block, within)] if self._tile.op.format.scaled else []
            words.append(blocks.chunk_words(block, within, chunk) + scales)
        return words, [self._x[start + group * self._vectors] for start in self._input_starts]

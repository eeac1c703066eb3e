"""The tiled matrix product of prefill, and the kernel that prepares its input."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from kilnlm_compile.formats import CHUNKS, GROUP, MAX_HALF
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.gpu.blocks import QUADS, Blocks
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.linear import Input, Linear, hadamard, read_chunk, row_norm_factor
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, clamp, convert, lane, least, split_index

Sums = Sequence[Sequence[Cell]]
"""A thread's results, by token and then by quad of rows."""


@dataclass(frozen=True)
class Transform:
    """Gathers and transforms the rows of an `Input`, once, where a tiled product would do it for every tile."""

    input: Input
    name = "transform"
    grid = (1, 1)
    threads = 64

    def emit(self, k: GpuBuilder) -> None:
        x, input, vectors = k.buffer("x", "float32x4"), self.input, self.input.columns // 4
        x_at, factor = k.let(State(k).source(input.stage, k.block) * vectors), 1.0
        if input.norm_eps is not None:
            factor = row_norm_factor(k, x_at, input.columns, input.norm_eps)
        with k.spread(input.groups) as group:
            indices = [k.let(group * CHUNKS + chunk) for chunk in range(CHUNKS)]
            values = [x[x_at + index] * factor for index in indices]
            if input.has_gain:
                values = [value * k.buffer("gain", "float32x4")[at] for value, at in zip(values, indices, strict=True)]
            values = hadamard(k, values) if input.rotated else list(map(k.let, values))
            self._store(k, k.let(k.block * input.groups + group), values)

    def _store(self, k: GpuBuilder, group: Expr, values: Sequence[Expr]) -> None:
        for chunk, value in enumerate(values):
            k.buffer("out", "float32x4")[group * CHUNKS + chunk] = value


@dataclass(frozen=True)
class MatMul:
    """A workgroup takes `rows` by `tokens` of the result, `depth` columns at a time, through shared memory.

    Weights are dequantized once as they are staged. A thread keeps `thread_rows` by `thread_tokens` sums, and
    fetches the next slice into registers before it multiplies the current one.
    """

    op: Linear
    rows: int
    tokens: int
    thread_rows: int
    thread_tokens: int
    depth: int = GROUP
    half: bool = False
    """Whether shared memory holds f16, which halves its size and its traffic."""

    @property
    def name(self) -> str:
        return f"matmul_{self.op.epilogue.name}"

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.op.rows // self.rows), self.tokens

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

        steps = op.input.columns // self.depth
        with k.loop(steps) as step:
            stage.publish(step)
            k.barrier()
            stage.fetch(k.let(least(step + 1, steps - 1)))
            stage.multiply(sums, quads, tokens)
            k.barrier()

        for cells, within in zip(sums, tokens, strict=True):
            token = k.let(first_token + within)
            for cell, quad in zip(cells, quads, strict=True):
                row = k.let(k.group * self.rows + quad * 4)
                with k.when(tirx.all(token < count, row < op.rows)):
                    op.epilogue.apply(k, token, k.let(row + k.first_row), k.let(cell.value))

    def _staging(self, k: GpuBuilder, first_token: Expr, count: Expr) -> "Staging":
        return Staging(k, self, first_token, count, "float32x4", self.depth // 4)


class Staging:
    """Moves one slice of columns from global memory to registers, from there to shared memory, and multiplies it."""

    def __init__(self, k: GpuBuilder, tile: MatMul, first_token: Expr, count: Expr, dtype: str, vectors: int) -> None:
        """A token's slice of the input is this many vectors of this type."""
        self._k, self._tile, self._blocks = k, tile, Blocks(k, tile.op)
        self._x, self._vectors = k.buffer("x", dtype), vectors
        quads, chunks, steps = tile.rows // 4, tile.depth // 4, tile.op.input.columns // tile.depth
        self._allocate()

        def items(size: int) -> list[Expr]:
            # Spare threads repeat an item, which costs less than a branch.
            return [k.let(split_index(k.thread + first, size)[1]) for first in range(0, size, tile.threads)]

        # Each weight item is a quad of rows by four columns; each input item is one vector of a token.
        self._weight_items = [tuple(map(k.let, split_index(item, quads))) for item in items(quads * chunks)]
        self._input_items = items(tile.tokens * vectors)
        self._input_starts = [
            k.let(least(first_token + token, count - 1) * (steps * vectors) + vector)
            for token, vector in (split_index(item, vectors) for item in self._input_items)
        ]
        words, values = self._load(0)
        self._words = [[k.cell(word) for word in pair] for pair in words]
        self._values = [k.cell(value) for value in values]

    def fetch(self, step: Expr) -> None:
        words, values = self._load(step)
        for cells, pair in zip(self._words, words, strict=True):
            for cell, word in zip(cells, pair, strict=True):
                cell.value = word
        for cell, value in zip(self._values, values, strict=True):
            cell.value = value

    def publish(self, step: Expr) -> None:
        for (chunk, quad), cells in zip(self._weight_items, self._words, strict=True):
            self._publish_weights(step, chunk, quad, [cell.value for cell in cells])
        for item, cell in zip(self._input_items, self._values, strict=True):
            self._inputs[item] = self._narrow(cell.value)

    def multiply(self, sums: Sums, quads: Sequence[Expr], tokens: Sequence[Expr]) -> None:
        k, chunks, stride = self._k, self._tile.depth // 4, self._tile.rows // 4
        with k.loop(chunks) as chunk:
            inputs = [k.let(convert("float32", self._inputs[token * chunks + chunk])) for token in tokens]
            for column in range(4):
                for index, quad in enumerate(quads):
                    weights = k.let(convert("float32", self._weights[(chunk * 4 + column) * stride + quad]))
                    for cells, value in zip(sums, inputs, strict=True):
                        cells[index].value += weights * lane(value, column)

    def _allocate(self) -> None:
        tile, dtype = self._tile, "float16x4" if self._tile.half else "float32x4"
        self._weights = self._k.shared(dtype, tile.depth * tile.rows // 4)
        self._inputs = self._k.shared(dtype, tile.depth * tile.tokens // 4)

    def _publish_weights(self, step: Expr, chunk: Expr, quad: Expr, words: Sequence[Expr]) -> None:
        format = self._tile.op.format
        columns = read_chunk(self._k, format, words[:-1] if format.scaled else words, self._chunk(step, chunk))
        if format.scaled:
            scales = self._blocks.scales(words[-1], quad % QUADS)
            columns = [column * scales for column in columns]
        for index, column in enumerate(columns):
            self._weights[(chunk * 4 + index) * (self._tile.rows // 4) + quad] = self._narrow(column)

    def _narrow(self, value: Expr) -> Expr:
        return convert("float16", clamp(value, -MAX_HALF, MAX_HALF)) if self._tile.half else value

    def _chunk(self, step: Expr, chunk: Expr) -> Expr:
        """The chunk's place in its block."""
        return self._k.let(step % (GROUP // self._tile.depth) * (self._tile.depth // 4) + chunk)

    def _load(self, step: Expr) -> tuple[list[list[Expr]], list[Expr]]:
        """The words of each weight item, with its scales last, and a vector for each input item."""
        k, tile, blocks, format = self._k, self._tile, self._blocks, self._tile.op.format
        words = []
        for chunk, quad in self._weight_items:
            tile_index = blocks.clamp_tile(k.group * (tile.rows // 4 // QUADS) + quad // QUADS)
            block, within = blocks.at(tile_index, step // (GROUP // tile.depth)), quad % QUADS
            scales = [blocks.scale_words(block, within)] if format.scaled else []
            words.append(blocks.chunk_words(block, within, self._chunk(step, chunk)) + scales)
        return words, [self._x[start + step * self._vectors] for start in self._input_starts]

"""The tiled matrix product of prefill, and the kernel that prepares its input."""

from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm_compile.formats import CHUNKS, GROUP
from kilnlm_compile.kernels.gpu.blocks import QUADS, Blocks
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.linear import Input, Linear, hadamard, read_chunk
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, lane, least, split_index


@dataclass(frozen=True)
class Transform:
    """Gathers and transforms the rows of an `Input`, once, where a tiled product would do it for every tile."""

    input: Input
    name = "transform"
    grid = (1, 1)
    threads = 64

    def emit(self, k: GpuBuilder) -> None:
        x, gain, out = (k.buffer(name, "float32x4") for name in ("x", "gain", "out"))
        input, vectors = self.input, self.input.columns // 4
        x_at, factor = k.let(State(k).source(input.stage, k.block) * vectors), 1.0
        if input.norm_eps is not None:
            squares = k.zeros(4)
            with k.spread(vectors) as index:
                value = k.let(x[x_at + index])
                squares.value += value * value
            factor = k.let(input.norm_factor(k.reduce((add, squares.value))[0]))
        with k.spread(input.groups) as group:
            indices = [k.let(group * CHUNKS + chunk) for chunk in range(CHUNKS)]
            values = [x[x_at + index] * factor * gain[index] for index in indices]
            for index, value in zip(indices, hadamard(k, values) if input.rotated else values, strict=True):
                out[k.block * vectors + index] = value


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
        op, quads, chunks = self.op, self.rows // 4, self.depth // 4
        row_lanes, token_lanes = self.rows // self.thread_rows, self.tokens // self.thread_tokens
        token_lane, row_lane = map(k.let, split_index(k.thread, row_lanes))
        count, first_token = k.let(State(k).rows(op.input.stage)), k.let(k.block * self.tokens)
        stage = _Staging(k, self, first_token, count)
        sums = [[k.zeros(4) for _ in range(self.thread_rows // 4)] for _ in range(self.thread_tokens)]

        steps = op.input.columns // self.depth
        with k.loop(steps) as step:
            stage.publish(step)
            k.barrier()
            stage.fetch(k.let(least(step + 1, steps - 1)))
            with k.loop(chunks) as chunk:
                inputs = [
                    k.let(stage.inputs[(token_lane + token * token_lanes) * chunks + chunk])
                    for token in range(self.thread_tokens)
                ]
                for column in range(4):
                    for quad in range(self.thread_rows // 4):
                        weights = k.let(stage.weights[(chunk * 4 + column) * quads + quad * row_lanes + row_lane])
                        for cells, value in zip(sums, inputs, strict=True):
                            cells[quad].value += weights * lane(value, column)
            k.barrier()

        for token_index, cells in enumerate(sums):
            token = k.let(first_token + token_lane + token_index * token_lanes)
            for quad, cell in enumerate(cells):
                row = k.let((k.group * quads + quad * row_lanes + row_lane) * 4)
                with k.when(tirx.all(token < count, row < op.rows)):
                    op.epilogue.apply(k, token, k.let(row + k.first_row), k.let(cell.value))


class _Staging:
    """Moves one slice of columns from global memory to registers, and from there to shared memory."""

    def __init__(self, k: GpuBuilder, tile: MatMul, first_token: Expr, count: Expr) -> None:
        self._k, self._tile, self._blocks = k, tile, Blocks(k, tile.op)
        quads, chunks = tile.rows // 4, tile.depth // 4
        self.weights = k.shared("float32x4", tile.depth * quads)
        self.inputs = k.shared("float32x4", tile.tokens * chunks)

        def items(size: int) -> list[Expr]:
            # Spare threads repeat an item, which costs less than a branch.
            return [k.let((k.thread + first) % size) for first in range(0, size, tile.threads)]

        # Each weight item is a quad of rows by four columns; each input item is a token by four columns.
        self._weight_items = [tuple(map(k.let, split_index(item, quads))) for item in items(quads * chunks)]
        self._input_items = items(tile.tokens * chunks)
        self._input_starts = [
            k.let(least(first_token + item // chunks, count - 1) * (tile.op.input.columns // 4) + item % chunks)
            for item in self._input_items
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
        k, format, quads = self._k, self._tile.op.format, self._tile.rows // 4
        for (chunk, quad), cells in zip(self._weight_items, self._words, strict=True):
            words = [cell.value for cell in cells]
            columns = read_chunk(k, format, words[:-1] if format.scaled else words, self._chunk(step, chunk))
            if format.scaled:
                scales = self._blocks.scales(words[-1], quad % QUADS)
                columns = [column * scales for column in columns]
            for index, column in enumerate(columns):
                self.weights[(chunk * 4 + index) * quads + quad] = column
        for item, cell in zip(self._input_items, self._values, strict=True):
            self.inputs[item] = cell.value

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
        x = k.buffer("x", "float32x4")
        return words, [x[start + step * (tile.depth // 4)] for start in self._input_starts]

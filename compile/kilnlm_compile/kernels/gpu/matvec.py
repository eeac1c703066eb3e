"""The matrix-vector product of decoding, with its input's transform and its epilogue in the same launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from kilnlm_compile.formats import CHUNKS, F16, TILE
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.codes import chunk_codes, read_chunk, words_of_chunk
from kilnlm_compile.kernels.gpu.blocks import QUADS, Blocks
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.linear import Linear, hadamard
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, bitcast, ceil_div, lane, least, select, split_index, total, unsigned

ONE = 0x3F800000
# Where a byte is shifted to, so that it fills the top of a float's mantissa.
BYTE_AT = 15
# Partial sums that one thread adds in the first of the reduction's two stages.
FAN_IN = 8


@dataclass(frozen=True)
class MatVec:
    """A workgroup takes `tiles` tiles of 16 rows. Its threads are quads of rows by lanes along the columns.

    A thread takes a whole group at a time, which lets it rotate the input in its own registers. That work and the
    input's loads are shared by its `4 * tiles` rows.
    """

    op: Linear
    threads: int
    tiles: int

    @property
    def name(self) -> str:
        return f"matvec_{self.op.epilogue.name}"

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.op.rows, TILE * self.tiles), 1

    def emit(self, k: GpuBuilder) -> None:
        op, blocks = self.op, Blocks(k, self.op)
        column_lane, quad = map(k.let, split_index(k.thread, QUADS))
        # Workgroups that start together take the same rows for different tokens, so all but one find them cached.
        state = State(k)
        strip, token = map(k.let, split_index(k.let(k.block * self.grid[0] + k.group), state.rows(op.input.stage)))
        x_at = k.let(state.source(op.input.stage, token) * (op.input.columns // 4))
        sums, squares = [k.zeros(4) for _ in range(self.tiles)], k.zeros(4)

        def accumulate(group: Expr, live: Expr) -> None:
            """Add one group. A thread past the end reads the last group and adds zero."""
            starts = [blocks.at(strip * self.tiles + tile, group) for tile in range(self.tiles)]
            stored = [[k.let(blocks.word(at, quad, word)) for word in range(op.format.row_words)] for at in starts]
            scales = [k.let(blocks.scale_words(at, quad)) if op.format.scaled else None for at in starts]
            inputs = [self._input(k, x_at, group * CHUNKS + chunk, live, squares) for chunk in self._chunks(quad)]
            multiply = self._multiplier(k, self._rotate(k, inputs, quad) if op.input.rotated else inputs)
            for cell, words, scale in zip(sums, stored, scales, strict=True):
                product = k.let(multiply(words))
                cell.value += product if scale is None else product * blocks.scales(scale, quad)

        stride = self.threads // QUADS
        rounds = op.input.groups // stride
        if rounds:
            with k.loop(rounds) as step:
                accumulate(k.let(step * stride + column_lane), True)
        if op.input.groups % stride:
            group = k.let(rounds * stride + column_lane)
            accumulate(k.let(least(group, op.input.groups - 1)), group < op.input.groups)

        self._finish(k, [cell.value for cell in sums], squares.value, strip, token)

    def _input(self, k: GpuBuilder, x_at: Expr, index: Expr, live: Expr, squares: Cell) -> Expr:
        """One vector of the row, times its gain. Its squares go towards the norm."""
        index = k.let(index)
        value = k.buffer("x", "float32x4")[x_at + index]
        value = k.let(value if live is True else select(live, value, 0.0))
        if self.op.input.norm_eps is not None:
            squares.value += value * value
        return k.let(value * k.buffer("gain", "float32x4")[index]) if self.op.input.has_gain else value

    def _chunks(self, quad: Expr) -> Sequence[Expr]:
        """Those of a group's input that this thread reads."""
        return range(CHUNKS)

    def _rotate(self, k: GpuBuilder, values: list[Expr], quad: Expr) -> list[Expr]:
        return hadamard(k, values)

    def _multiplier(self, k: GpuBuilder, values: list[Expr]) -> Callable[[list[Expr]], Expr]:
        """The function from a quad's words in a block to its products with this input, unscaled."""
        factors, offset = self._prescale(k, values)

        def multiply(stored: list[Expr]) -> Expr:
            pairs = zip(self._columns(k, stored), (lane(f, at) for f in factors for at in range(4)), strict=True)
            return total([*offset, *(column * factor for column, factor in pairs)])

        return multiply

    def _sum_squares(self, k: GpuBuilder, squares: Expr) -> Expr:
        """Over all the groups that this thread has taken."""
        return k.across_lanes(add, squares)

    def _field(self, chunk: int) -> int:
        """Where in its byte a chunk's code is left. Codes of a single plane are used where they lie."""
        bits = self.op.format.bits
        return chunk // bits * bits if len(self.op.format.planes) == 1 else 0

    def _columns(self, k: GpuBuilder, stored: list[Expr]) -> list[Expr]:
        """One vector of four rows for each of a block's columns.

        Integer conversion runs at a fraction of a GPU's float rate. So a code is masked into the mantissa of 1.0
        instead, and `_prescale` takes the offset and the gain back out.
        """
        format, columns = self.op.format, []
        for chunk in range(CHUNKS):
            words = [stored[at] for at in words_of_chunk(format, chunk)]
            if format == F16:
                columns += read_chunk(k, format, words, chunk)
                continue
            codes = words[0] if len(words) == 1 else k.let(chunk_codes(format, words, chunk))
            mask = unsigned(2**format.bits - 1 << BYTE_AT + self._field(chunk))
            for by in (BYTE_AT - 8 * byte for byte in range(4)):
                moved = codes << unsigned(by) if by > 0 else codes >> unsigned(-by)
                columns.append(bitcast("float32", moved & mask | unsigned(ONE)))
        return columns

    def _prescale(self, k: GpuBuilder, inputs: list[Expr]) -> tuple[list[Expr], list[Expr]]:
        """Factors for `_columns`, whose values are `1 + code / gain`, and any sum that cancels their offsets."""
        if self.op.format == F16:
            return inputs, []
        gains = [256.0 / 2 ** self._field(chunk) for chunk in range(CHUNKS)]
        factors = [k.let(value * gain) for value, gain in zip(inputs, gains, strict=True)]
        offsets = (value * -(gain + self.op.format.zero) for value, gain in zip(inputs, gains, strict=True))
        return factors, [k.across_lanes(add, total(offsets))]

    def _finish(self, k: GpuBuilder, sums: list[Expr], squares: Expr, strip: Expr, token: Expr) -> None:
        """Add up the lanes through shared memory, then run the epilogue on one thread for each quad."""
        op, lanes, outputs = self.op, self.threads // QUADS, QUADS * self.tiles
        normed, (column_lane, quad) = op.input.norm_eps is not None, split_index(k.thread, QUADS)
        partial = k.shared("float32x4", lanes * outputs)
        for tile, value in enumerate(sums):
            partial[column_lane * outputs + tile * QUADS + quad] = value
        if normed:
            partial_squares = k.shared("float32", lanes)
            squares = self._sum_squares(k, squares)
            with k.when(quad == 0):
                partial_squares[column_lane] = squares
        k.barrier()
        if lanes > 2 * FAN_IN:
            lanes //= FAN_IN
            with k.when(k.thread < lanes * outputs):
                partial[k.thread] = total(partial[k.thread + step * lanes * outputs] for step in range(FAN_IN))
            if normed:
                with k.when(k.thread < lanes):
                    partial_squares[k.thread] = total(partial_squares[k.thread + i * lanes] for i in range(FAN_IN))
            k.barrier()
        row = k.let((strip * outputs + k.thread) * 4)
        with k.when(k.thread < outputs), k.when(op.rows % (outputs * 4) == 0 or row < op.rows):
            value = total(partial[k.thread + index * outputs] for index in range(lanes))
            if normed:
                value *= k.let(op.input.norm_factor(total(partial_squares[index] for index in range(lanes))))
            op.epilogue.apply(k, token, k.let(row + k.first_row), k.let(value))

"""The matrix-vector product of decoding, with its norm and its epilogue in the same launch."""

from dataclasses import dataclass
from operator import add

from kilnlm_compile.formats import F16, GROUP, Q4, TILE
from kilnlm_compile.kernels.gpu.blocks import QUADS, Blocks
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.linear import Linear, read_chunk
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, bitcast, lane, least, select, split_index, total, unsigned

ONE = 0x3F800000
# Where a byte is shifted to, so that it fills the top of a float's mantissa.
BYTE_AT = 15
# Partial sums that one thread adds in the first of the reduction's two stages.
FAN_IN = 8


@dataclass(frozen=True)
class MatVec:
    """A workgroup takes `tiles` tiles of 16 rows. Its threads are quads of rows by lanes along the columns.

    Neighbouring threads read neighbouring 16 bytes, and each activation that a thread loads serves `4 * tiles` rows.
    """

    op: Linear
    threads: int
    tiles: int
    span: int
    """Threads of one quad that share a block: 1, 2 or 4."""
    unroll: int = 1

    @property
    def name(self) -> str:
        return f"matvec_{self.op.epilogue.name}"

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.op.rows // (TILE * self.tiles)), 1

    def emit(self, k: GpuBuilder) -> None:
        op, blocks = self.op, Blocks(k, self.op)
        x = k.buffer("x", "float32x4")
        column_lane, quad = map(k.let, split_index(k.thread, QUADS))
        first_group, part = map(k.let, split_index(column_lane, self.span))
        x_at = k.let(State(k).source(op.input.stage, k.block) * (op.input.columns // 4))
        sums, squares = [k.zeros(4) for _ in range(self.tiles)], k.zeros(4)

        def accumulate(group: Expr, live: Expr) -> None:
            """Add this thread's share of one group. A thread past the end reads the last group and adds zero."""
            inputs = []
            for chunk in self._chunks(part):
                index = k.let(group * (GROUP // 4) + chunk)
                value = k.let(x[x_at + index] if live is True else select(live, x[x_at + index], 0.0))
                if op.input.norm_eps is not None:
                    squares.value += value * value
                    value = k.let(value * k.buffer("norm", "float32x4")[index])
                inputs.append(value)
            factors, offset = self._prescale(k, inputs)
            for tile, cell in enumerate(sums):
                block = blocks.at(k.group * self.tiles + tile, group)
                product = cell.value if offset is None else offset
                columns = self._columns(k, blocks, block, quad, part)
                for column, factor in zip(columns, (lane(f, at) for f in factors for at in range(4)), strict=True):
                    product = column * factor + product
                if op.format.scaled:
                    product = k.let(product) * blocks.scales(blocks.scale_words(block, quad), quad) + cell.value
                cell.value = product

        stride = self.threads // (QUADS * self.span)
        rounds = op.input.groups // (stride * self.unroll)
        if rounds:
            with k.loop(rounds) as step:
                for offset in range(self.unroll):
                    accumulate(k.let((step * self.unroll + offset) * stride + first_group), True)
        for start in range(rounds * stride * self.unroll, op.input.groups, stride):
            group = k.let(start + first_group)
            live = start + stride <= op.input.groups or group < op.input.groups
            accumulate(k.let(least(group, op.input.groups - 1)), live)

        self._finish(k, [cell.value for cell in sums], squares.value, quad, column_lane)

    def _chunks(self, part: Expr) -> list[Expr]:
        """The runs of four columns that a thread takes from each block, in the order `_columns` reads them."""
        if self.op.format == Q4:
            return [part + word + half for word in range(0, 4, self.span) for half in (0, 4)]
        return [part + first for first in range(0, GROUP // 4, self.span)]

    def _columns(self, k: GpuBuilder, blocks: Blocks, block: Expr, quad: Expr, part: Expr) -> list[Expr]:
        """One vector of four rows for each of the thread's columns.

        Integer conversion runs at a fraction of a GPU's float rate. So a code is masked into the mantissa of 1.0
        instead, and `_prescale` takes the offset and the gain back out.
        """
        if self.op.format == F16:
            return [
                column
                for chunk in self._chunks(part)
                for column in read_chunk(k, F16, blocks.chunk_words(block, quad, chunk), chunk)
            ]
        # Flipping a signed byte's top bit adds 128.
        masks, pattern = ((0x0F, 0xF0), ONE) if self.op.format == Q4 else ((0xFF,), ONE | 0x80 << BYTE_AT)
        columns = []
        for index in range(0, self.op.format.row_words, self.span):
            word = k.let(blocks.word(block, quad, part + index))
            shifts = (BYTE_AT - 8 * byte for byte in range(4))
            moved = [k.let(word << unsigned(by) if by > 0 else word >> unsigned(-by)) for by in shifts]
            for mask in masks:
                columns += [bitcast("float32", bits & unsigned(mask << BYTE_AT) ^ unsigned(pattern)) for bits in moved]
        return columns

    def _prescale(self, k: GpuBuilder, inputs: list[Expr]) -> tuple[list[Expr], Expr | None]:
        """Factors for `_columns`, whose values are `1 + code / gain`, and the sum that cancels their offsets."""
        if self.op.format == F16:
            return inputs, None
        gains, zero = ((256.0, 16.0), 8.0) if self.op.format == Q4 else ((256.0,), 128.0)
        factors = [k.let(value * gains[index % len(gains)]) for index, value in enumerate(inputs)]
        offsets = (total(inputs[first :: len(gains)]) * -(gain + zero) for first, gain in enumerate(gains))
        return factors, k.across_lanes(add, total(offsets))

    def _finish(self, k: GpuBuilder, sums: list[Expr], squares: Expr, quad: Expr, column_lane: Expr) -> None:
        """Add up the lanes through shared memory, then run the epilogue on one thread for each quad."""
        op, lanes, outputs = self.op, self.threads // QUADS, QUADS * self.tiles
        normed = op.input.norm_eps is not None
        partial = k.shared("float32x4", lanes * outputs)
        for tile, value in enumerate(sums):
            partial[column_lane * outputs + tile * QUADS + quad] = value
        if normed:
            partial_squares = k.shared("float32", lanes)
            with k.when(quad == 0):
                partial_squares[column_lane] = k.across_lanes(add, squares)
        k.barrier()
        if lanes > 2 * FAN_IN:
            lanes //= FAN_IN
            with k.when(k.thread < lanes * outputs):
                partial[k.thread] = total(partial[k.thread + step * lanes * outputs] for step in range(FAN_IN))
            if normed:
                with k.when(k.thread < lanes):
                    partial_squares[k.thread] = total(partial_squares[k.thread + i * lanes] for i in range(FAN_IN))
            k.barrier()
        row = k.let((k.group * outputs + k.thread) * 4)
        with k.when(k.thread < outputs), k.when(op.rows % (outputs * 4) == 0 or row < op.rows):
            value = total(partial[k.thread + index * outputs] for index in range(lanes))
            if normed:
                value *= k.let(op.input.norm_factor(total(partial_squares[index] for index in range(lanes))))
            op.epilogue.apply(k, k.block, k.let(row + k.first_row), k.let(value))

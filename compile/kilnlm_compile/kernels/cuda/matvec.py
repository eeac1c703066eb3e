"""The matrix-vector product of decoding, with its input's transform and its epilogue in the same launch."""

from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm_compile.formats import CHUNKS, GROUP
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.cuda.builder import WARP, CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import (
    BOTH_HALVES,
    STRIP,
    TEAMS,
    Strip,
    code_shift,
    input_pairs,
    read_input,
    result_column,
    rotate,
    row_pairs,
)
from kilnlm_compile.kernels.gpu.registers import hold, peak, refill
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, ceil_div, greatest, least, select, splat, total, unsigned

# A code masked out of its word is a subnormal f16, whose unit is this.
SUBNORMAL = 2.0**-24
NEGATIVE = 0x8000
# By the bits of a code, so that a thread has about 32 words on their way.
GROUPS_IN_FLIGHT = {3: 4, 4: 8, 5: 4, 6: 4, 8: 4, 16: 2}


@dataclass(frozen=True)
class TensorMatVec:
    """A block takes one strip. Its warps share the columns, eight groups at a time.

    Each team transforms one of the eight groups and keeps it as its column of the right operand. Multiplying a
    group's codes by that column alone leaves the eight groups' sums side by side, so scales are applied once for all
    eight, and the input never passes through shared memory. Weights are loaded well ahead, the first of them while the
    launch before is still running.
    """

    op: Linear
    warps: int
    registers = 128
    awaits_inputs = True

    @property
    def name(self) -> str:
        return f"matvec_{self.op.epilogue.name}"

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.op.rows, STRIP), 1

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def emit(self, k: CudaBuilder) -> None:
        op, groups, stride = self.op, self.op.input.groups, self.warps * TEAMS
        strip, sums, squares = Strip(k, op, k.group, TEAMS), k.zeros(4), k.zeros(4)
        depth = GROUPS_IN_FLIGHT[op.format.bits]

        def scales_of(first: Expr) -> list[Expr]:
            return [words for index in (0, 1) for words in strip.scales(first + 2 * k.member, index)]

        # A warp with no groups at all loads the last eight, and never uses them.
        opening = k.let(least(k.warp, (groups - 1) // TEAMS) * TEAMS)
        ring, scales = [hold(k, strip.codes(opening, index)) for index in range(depth)], hold(k, scales_of(opening))
        if op.input.has_gain:
            with k.leader(), k.when(k.group == 0):
                k.prefetch(k.buffer("gain", "float32x4"), 0, 4 * GROUP * groups)
        row_at = k.let(State(k).source(op.input.stage, k.block) * (groups * CHUNKS))
        k.await_inputs()

        def reload(cells: list[Cell], first: Expr, following: Expr, index: int) -> None:
            """With the codes of the group `index` places on, which may belong to the warp's next turn."""
            if index < TEAMS:
                refill(cells, strip.codes(first, index))
            elif groups > stride:
                with k.when(following < groups):
                    refill(cells, strip.codes(following, index - TEAMS))

        def take_turn(first: Expr) -> None:
            inputs, offsets, factors = self._input(k, row_at, first + k.team, squares)
            results, following = [offsets, offsets], k.let(first + stride)
            for index in range(TEAMS):
                results = _multiply(k, strip, ring[index % depth], inputs, index, results)
                reload(ring[index % depth], first, following, index + depth)
            for index, factor in enumerate(factors):
                scale = k.unpack_four_halves(scales[index].value) * factor if scales else factor
                sums.value += result_column(results, index) * scale
            if scales and groups > stride:
                with k.when(following < groups):
                    refill(scales, scales_of(following))

        with k.loop(ceil_div(groups, stride)) as turn:
            first = k.let(turn * stride + k.warp * TEAMS)
            with k.when(groups % stride == 0 or first < groups):
                take_turn(first)
        self._finish(k, sums.value, squares.value)

    def _input(
        self, k: CudaBuilder, row_at: Expr, group: Expr, squares: Cell
    ) -> tuple[list[list[Expr]], Expr, list[Expr]]:
        """Both halves as right operands, the sums that cancel the codes' zero, and a member's two columns' factors."""
        input, format = self.op.input, self.op.format
        raw, values = read_input(k, input, row_at, k.let(group))
        if input.norm_eps is not None:
            squares.value += total(value * value for value in raw)
        values = rotate(k, values) if input.rotated else values
        # Each group is brought to a peak of one, since a model's activations can be far outside f16's range.
        top = k.across_threads(greatest, peak(k, values), 4)
        reciprocal = k.let(1.0 / top)
        inputs, offsets = [], splat(0.0, 4)
        for half, value in enumerate(values):
            shift = code_shift(format, half)
            inputs.append(input_pairs(k, format, value * (reciprocal * 2.0**-shift)))
            if format.scaled:
                offsets = k.mma([unsigned((NEGATIVE | format.zero << shift) * BOTH_HALVES)] * 4, inputs[-1], offsets)
        unit = 1 / SUBNORMAL if format.scaled else 1.0
        return inputs, offsets, [k.let(k.from_lane(top, (2 * k.member + index) * 4) * unit) for index in (0, 1)]

    def _finish(self, k: CudaBuilder, sums: Expr, squares: Expr) -> None:
        op, warps, normed = self.op, range(self.warps), self.op.input.norm_eps is not None
        partial, sums = k.shared("float32x4", self.warps * TEAMS), k.across_threads(add, sums, 4)
        with k.when(k.member == 0):
            partial[k.warp * TEAMS + k.team] = sums
        if normed:
            partial_squares = k.shared("float32", self.warps)
            squares = k.across_threads(add, k.across_lanes(add, squares), WARP)
            with k.when(k.lane == 0):
                partial_squares[k.warp] = squares
        k.barrier()
        row = k.let(k.group * STRIP + k.thread * 4)
        with k.when(tirx.all(k.thread < TEAMS, row < op.rows)):
            value = total(partial[k.thread + warp * TEAMS] for warp in warps)
            if normed:
                value *= k.let(op.input.norm_factor(total(partial_squares[warp] for warp in warps)))
            op.epilogue.apply(k, k.block, k.let(row + k.first_row), k.let(value))


def _multiply(
    k: CudaBuilder, strip: Strip, loaded: list[Cell], inputs: list[list[Expr]], team: int, sums: list[Expr]
) -> list[Expr]:
    """`sums`, plus one group's codes times the column of the input that this team holds."""
    for half, pair in enumerate(inputs):
        codes = strip.unpack([cell.value for cell in loaded], half)
        lefts = row_pairs([[word & unsigned(codes.mask) for word in each] for each in codes.pairs])
        right = [select(k.team == team, word, unsigned(0)) for word in pair]
        sums = [k.mma(left, right, so_far) for left, so_far in zip(lefts, sums, strict=True)]
    return sums

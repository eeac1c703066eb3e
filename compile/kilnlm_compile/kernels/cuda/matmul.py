"""The matrix product of a batch, on tensor cores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx

from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.cuda.builder import MAX_REGISTERS, WARP, CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import STRIP, TEAMS, Strip, result_column
from kilnlm_compile.kernels.cuda.pack import OCTET, Pack
from kilnlm_compile.kernels.cuda.pipeline import Pipeline
from kilnlm_compile.kernels.gpu.registers import hold, refill
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, bitcast, ceil_div, lane, least, split_index, total

Sums = Sequence[Sequence[Cell]]
"""A thread's results, by octet of tokens and then by pair of rows."""


@dataclass(frozen=True)
class TensorMatMul:
    """A warp multiplies one strip by `tokens` tokens of packed input, `depth` groups a step.

    No two warps need the same weights, so those go from memory to registers and are dequantized there. A block's
    warps either take different strips and share the input through shared memory or, where there are too few tokens to
    fill a GPU that way, take turns along the columns of one strip.
    """

    op: Linear
    tokens: int
    warps: int
    depth: int
    split_columns: bool = False
    narrow_registers: int = MAX_REGISTERS
    """The limit for codes of under eight bits. Wider ones need the room for their weights."""
    awaits_inputs = True

    @property
    def name(self) -> str:
        return f"matmul_{self.op.epilogue.name}"

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.op.rows, STRIP * (1 if self.split_columns else self.warps)), self.tokens

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def registers(self) -> int:
        return self.narrow_registers if self.op.format.bits < 8 else MAX_REGISTERS

    @property
    def _steps(self) -> int:
        return -(-self.op.input.groups // self.depth)

    @property
    def _pack(self) -> Pack:
        return Pack(self.op.input, self.op.format)

    def emit(self, k: CudaBuilder) -> None:
        count = k.let(State(k).rows(self.op.input.stage))
        # Blocks that start together take the same rows for different tokens, so all but one find them cached.
        band, batch = split_index(k.let(k.block * self.grid[0] + k.group), ceil_div(count, self.tokens))
        first_token = k.let(batch * self.tokens)
        number = k.let(band if self.split_columns else band * self.warps + k.warp)
        strip = Strip(k, self.op, number, self.depth)
        opening, stride = (k.warp, self.warps) if self.split_columns else (0, 1)

        def weights(step: Expr, index: int) -> list[Expr]:
            first = k.let(least(step, self._steps - 1) * self.depth)
            return strip.codes(first, index) + strip.scales(first, index)

        ring = [hold(k, weights(opening, index)) for index in range(self.depth)]
        sums = [[k.zeros(4), k.zeros(4)] for _ in range(self.tokens // OCTET)]
        k.await_inputs()
        inputs = self._inputs(k, first_token, count)

        with k.loop(ceil_div(self._steps, stride)) as turn:
            step = k.let(turn * stride + opening)
            with k.when(self._steps % stride == 0 or step < self._steps):
                for index, (held, rights) in enumerate(zip(ring, inputs(step), strict=True)):
                    lefts = strip.dequantize([cell.value for cell in held])
                    refill(held, weights(step + stride, index))
                    _multiply(k, sums, lefts, rights)
        self._finish(k, sums, number * STRIP, first_token, count)

    def _inputs(self, k: CudaBuilder, first_token: Expr, count: Expr) -> Callable[[Expr], list[list[Expr]]]:
        """What gives a step's right operands, by group and octet."""
        packed, octets, run = k.buffer("x", "uint32x4"), range(self.tokens // OCTET), self.depth * WARP

        def start(octet: Expr) -> Expr:
            return least(first_token // OCTET + octet, (count - 1) // OCTET) * self._pack.octet_vectors

        def direct(step: Expr) -> list[list[Expr]]:
            starts = [k.let(start(octet) + step * run + k.lane) for octet in octets]
            return [[k.let(packed[at + within]) for at in starts] for within in range(0, run, WARP)]

        def shared(step: Expr) -> list[list[Expr]]:
            at = k.let(pipeline.advance(step) + k.lane)
            return [[pipeline.slots[at + (octet * run + within)] for octet in octets] for within in range(0, run, WARP)]

        if self.split_columns:
            return direct
        assert len(octets) * run % self.threads == 0
        places = [first + k.thread for first in range(0, len(octets) * run, self.threads)]
        sources = [k.let(start(place // run) + place % run) for place in places]

        def copies(step: Expr) -> list[tuple[Expr, Expr]]:
            return [(place, packed[at + step * run]) for place, at in zip(places, sources, strict=True)]

        pipeline = Pipeline(k, "uint32x4", len(octets) * run, 3, self._steps, copies)
        return shared

    def _finish(self, k: CudaBuilder, sums: Sums, first_row: Expr, first_token: Expr, count: Expr) -> None:
        results = [
            (2 * k.member + (octet * OCTET + index), result_column([cell.value for cell in cells], index))
            for octet, cells in enumerate(sums)
            for index in (0, 1)
        ]

        def factor(offset: Expr) -> Expr:
            record = k.buffer("x", "uint32x4")[self._pack.factor_at(k.let(least(first_token + offset, count - 1)))]
            return k.let(bitcast("float32", k.let(lane(record, 0))))

        def store(offset: Expr, quad: Expr, value: Expr) -> None:
            token, row = k.let(first_token + offset), k.let(first_row + quad * 4)
            with k.when(tirx.all(token < count, row < self.op.rows)):
                self.op.epilogue.apply(k, token, k.let(row + k.first_row), k.let(value))

        if not self.split_columns:
            # Every factor is loaded before the first store, which later loads would have to wait behind.
            for offset, value in [(offset, k.let(value * factor(offset))) for offset, value in results]:
                store(offset, k.team, value)
            return
        outputs = self.tokens * TEAMS
        partial = k.shared("float32x4", self.warps * outputs)
        for offset, value in results:
            partial[k.warp * outputs + offset * TEAMS + k.team] = value
        k.barrier()
        with k.spread(outputs) as index:
            offset, quad = split_index(index, TEAMS)
            store(offset, quad, total(partial[index + warp * outputs] for warp in range(self.warps)) * factor(offset))


def _multiply(k: CudaBuilder, sums: Sums, lefts: list[list[list[Expr]]], rights: Iterable[Expr]) -> None:
    """Add one group's product. A right operand holds both halves."""
    for cells, right in zip(sums, map(k.let, rights), strict=True):
        for half, operands in enumerate(lefts):
            for left, cell in zip(operands, cells, strict=True):
                cell.value = k.mma(left, [lane(right, 2 * half + at) for at in (0, 1)], cell.value)

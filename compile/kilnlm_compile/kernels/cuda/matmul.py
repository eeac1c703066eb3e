"""The matrix product of a batch, and the kernel that packs its input."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

import numpy as np
from tvm import tirx

from kilnlm_compile.formats import CHUNKS, Format
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.cuda.builder import MAX_REGISTERS, WARP, CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import (
    BOTH_HALVES,
    STRIP,
    TEAMS,
    TINY,
    Strip,
    hold,
    input_pairs,
    read_input,
    refill,
    result_column,
    rotate,
    row_pairs,
)
from kilnlm_compile.kernels.cuda.pipeline import Pipeline
from kilnlm_compile.kernels.linear import Input, Linear
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import (
    Expr,
    bitcast,
    ceil_div,
    greatest,
    join,
    lane,
    least,
    splat,
    split_index,
    total,
    unsigned,
)

# The tokens of one right operand.
OCTET = 8
# Packed inputs are padded with zeros to a multiple of this many groups, which every `depth` divides.
GROUP_MULTIPLE = 4


@dataclass(frozen=True)
class Pack:
    """Transforms each row of an `Input` into f16 right operands, scaled to stay in range.

    For each eight tokens come a 16-byte vector for each group and lane, then one for each token with its factor.
    """

    input: Input
    format: Format
    name = "pack"
    grid = (1, 1)

    @property
    def groups(self) -> int:
        return -(-self.input.groups // GROUP_MULTIPLE) * GROUP_MULTIPLE

    @property
    def threads(self) -> int:
        return min(-(-self.groups // TEAMS), 16) * WARP

    @property
    def octet_vectors(self) -> int:
        return self.groups * WARP + OCTET

    def words(self, rows: int) -> int:
        return -(-rows // OCTET) * self.octet_vectors * 4

    def factor_at(self, token: Expr) -> Expr:
        return token // OCTET * self.octet_vectors + self.groups * WARP + token % OCTET

    def emit(self, k: CudaBuilder) -> None:
        input, out = self.input, k.buffer("out", "uint32x4")
        row_at = k.let(State(k).source(input.stage, k.block) * (input.groups * CHUNKS))
        groups = [k.let(first + k.thread // 4) for first in range(0, self.groups, self.threads // 4)]
        raw, gained = zip(*(read_input(k, input, row_at, group) for group in groups), strict=True)
        peak = k.cell(splat(TINY, 4))
        for value in (value for halves in gained for value in halves):
            peak.value = greatest(peak.value, greatest(value, 0.0 - value))
        if input.norm_eps is None:
            (top,), norm = k.reduce((greatest, peak.value)), 1.0
        else:
            top, squares = k.reduce((greatest, peak.value), (add, total(v * v for halves in raw for v in halves)))
            norm = input.norm_factor(squares)
        with k.leader():
            out[self.factor_at(k.block)] = splat(bitcast("uint32", k.let(top * norm)), 4)
        reciprocal, at = k.let(1.0 / top), k.let(k.block // OCTET * self.octet_vectors + k.block % OCTET * 4 + k.member)
        for group, halves in zip(groups, gained, strict=True):
            values = [value * reciprocal for value in halves]
            values = rotate(k, values) if input.rotated else values
            words = join([word for value in values for word in input_pairs(k, self.format, value)])
            with k.when(group < self.groups):
                out[at + group * WARP] = words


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
        return -(-self.op.rows // (STRIP * (1 if self.split_columns else self.warps))), self.tokens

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
        first_token, number = (
            k.let(batch * self.tokens),
            k.let(band if self.split_columns else band * self.warps + k.warp),
        )
        strip = Strip(k, self.op, number, self.depth)
        opening, stride = (k.warp, self.warps) if self.split_columns else (0, 1)

        def weights(step: Expr, index: int) -> list[Expr]:
            first = k.let(least(step, self._steps - 1) * self.depth)
            return strip.codes(first, index) + strip.scales(first, index)

        ring = [hold(k, weights(opening, index)) for index in range(self.depth)]
        sums = [[k.zeros(4), k.zeros(4)] for _ in range(self.tokens // OCTET)]
        k.await_inputs()
        inputs = self._inputs(k, first_token, count)

        with k.loop(-(-self._steps // stride)) as turn:
            step = k.let(turn * stride + opening)
            with k.when(self._steps % stride == 0 or step < self._steps):
                for index, (held, rights) in enumerate(zip(ring, inputs(step), strict=True)):
                    lefts = self._dequantize(k, strip, [cell.value for cell in held])
                    refill(held, weights(step + stride, index))
                    for cells, right in zip(sums, map(k.let, rights), strict=True):
                        for half, left in enumerate(lefts):
                            for a, cell in zip(left, cells, strict=True):
                                cell.value = k.mma(a, [lane(right, 2 * half + at) for at in (0, 1)], cell.value)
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

    def _dequantize(self, k: CudaBuilder, strip: Strip, loaded: list[Expr]) -> list[list[list[Expr]]]:
        """For each half, the two left operands."""
        format = self.op.format
        if not format.scaled:
            loaded = [k.let(vector) for vector in loaded]
            return [row_pairs(strip.unpack(loaded, half).pairs) for half in (0, 1)]
        words = [lane(loaded[-1], row // 2) for row in range(4)]
        scales = [k.interleave_halves(word, word, row % 2) for row, word in enumerate(words)]

        def twice(value: float) -> Expr:
            return unsigned(int(np.float16(value).view(np.uint16)) * BOTH_HALVES)

        def operands(half: int) -> list[list[Expr]]:
            codes = strip.unpack(loaded[:-1], half)
            # Set in the mantissa of this number, a code counts in ones.
            base = 1024 >> codes.shift

            def weight(word: Expr, scale: Expr) -> Expr:
                biased = k.call("uint32", "mask_and_set", word, unsigned(codes.mask), twice(base))
                signed = k.call("uint32", "subtract_halves", biased, twice(base + format.zero))
                return k.call("uint32", "multiply_halves", signed, scale)

            return row_pairs([list(map(weight, pair, scales)) for pair in codes.pairs])

        return [operands(half) for half in (0, 1)]

    def _finish(self, k: CudaBuilder, sums: list[list[Cell]], first_row: Expr, first_token: Expr, count: Expr) -> None:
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

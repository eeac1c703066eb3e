"""The kernel that prepares the input of a batch's product on tensor cores."""

from dataclasses import dataclass
from itertools import chain
from operator import add

from kilnlm_compile.formats import CHUNKS, Format
from kilnlm_compile.kernels.cuda.builder import WARP, CudaBuilder
from kilnlm_compile.kernels.cuda.fragments import TEAMS, input_pairs, read_input, rotate
from kilnlm_compile.kernels.gpu.registers import TINY
from kilnlm_compile.kernels.linear import Input
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr, bitcast, greatest, join, splat, total

# The tokens of one right operand.
OCTET = 8
# Packed inputs are padded with zeros to a multiple of this many groups, which every product's `depth` divides.
GROUP_MULTIPLE = 4
MAX_WARPS = 16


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
        return min(-(-self.groups // TEAMS), MAX_WARPS) * WARP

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
        for value in chain.from_iterable(gained):
            peak.value = greatest(peak.value, k.abs(value))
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

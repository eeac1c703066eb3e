"""Weights and inputs as tensor-core fragments, straight from the stored layout.

A warp takes a strip of 32 rows, a group of 32 columns at a time. A team has four neighbouring rows, and each member
has chunks `member` and `member + 4` of them, called its two halves. For 4-bit codes that is one 16-byte load. A dot
product does not care about the order of its columns, so the input is arranged to suit the codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kilnlm_compile.formats import CHUNKS, F16, Q4, TILE, Format, padded
from kilnlm_compile.kernels.codes import chunk_codes, words_of_chunk
from kilnlm_compile.kernels.cuda.builder import CudaBuilder
from kilnlm_compile.kernels.linear import Input, Linear, shared_hadamard
from kilnlm_compile.kernels.vectors import Expr, join, lane, least, select, unsigned

STRIP = 2 * TILE
TEAMS = 8
BOTH_HALVES = 0x10001


@dataclass(frozen=True)
class Codes:
    """One half of a team's rows. `pairs[i][row] & mask` is two columns' codes, each shifted left by `shift`."""

    pairs: list[list[Expr]]
    mask: int
    shift: int


class Strip:
    """Reads one strip, in runs of `run` groups. Past the matrix's end, its last strip or group is read again."""

    def __init__(self, k: CudaBuilder, op: Linear, number: Expr, run: int) -> None:
        self._k, self._format, self._groups, self._ragged = k, op.format, op.input.groups, op.input.groups % run != 0
        self._words, self._quad = k.buffer("weights", "uint32"), k.let(k.team % 4)
        tile = least(number, padded(op.rows) // STRIP - 1) * 2 + k.team // 4
        self._start = k.let(tile * (self._groups * op.format.block_words))

    def codes(self, first: Expr, index: int) -> list[Expr]:
        """Those of group `first + index`."""
        k, format = self._k, self._format
        block, offset = self._block(first, index)
        starts = [block + self._quad * 4 + word * TILE for word in words_of_chunk(format, k.member)]
        # Narrow codes have both halves in the same words.
        halves = (0, format.row_words // 2 * TILE) if format.bits >= 8 else (0,)
        return [k.stream(self._words, start, offset + half, 4) for half in halves for start in starts]

    def scales(self, first: Expr, index: int) -> list[Expr]:
        """The team's four f16 scales in one vector, if the format has any."""
        if not self._format.scaled:
            return []
        block, offset = self._block(first, index)
        return [self._k.stream(self._words, block + self._quad * 2, offset + self._format.scales_at, 2)]

    def unpack(self, loaded: Sequence[Expr], half: int) -> Codes:
        k, format = self._k, self._format
        if format.bits >= 8:
            loaded = loaded[len(loaded) // 2 :] if half else loaded[: len(loaded) // 2]
        rows = [[lane(vector, row) for vector in loaded] for row in range(4)]
        if format == F16:
            return Codes([list(column) for column in zip(*rows, strict=True)], 0xFFFFFFFF, 0)
        codes = [words[0] if format == Q4 else k.let(chunk_codes(format, words, k.member + 4 * half)) for words in rows]
        shift = code_shift(format, half)
        return Codes(
            [codes, [code >> unsigned(8) for code in codes]], (2**format.bits - 1 << shift) * BOTH_HALVES, shift
        )

    def dequantize(self, loaded: Sequence[Expr]) -> list[list[list[Expr]]]:
        """For each half, the two left operands, from a group's codes and then its scales."""
        k = self._k
        if not self._format.scaled:
            loaded = [k.let(vector) for vector in loaded]
            return [row_pairs(self.unpack(loaded, half).pairs) for half in (0, 1)]
        words = [lane(loaded[-1], row // 2) for row in range(4)]
        scales = [k.interleave_halves(word, word, row % 2) for row, word in enumerate(words)]
        return [row_pairs(self._scaled(self.unpack(loaded[:-1], half), scales)) for half in (0, 1)]

    def _scaled(self, codes: Codes, scales: Sequence[Expr]) -> list[list[Expr]]:
        # Set in the mantissa of this number, a code counts in ones.
        k, base = self._k, 1024 >> codes.shift

        def weight(word: Expr, scale: Expr) -> Expr:
            biased = k.call("uint32", "mask_and_set", word, unsigned(codes.mask), _in_both_halves(base))
            signed = k.call("uint32", "subtract_halves", biased, _in_both_halves(base + self._format.zero))
            return k.call("uint32", "multiply_halves", signed, scale)

        return [list(map(weight, pair, scales)) for pair in codes.pairs]

    def _block(self, first: Expr, index: int) -> tuple[Expr, int]:
        if self._ragged:
            first, index = least(first + index, self._groups - 1), 0
        return self._k.let(self._start + first * self._format.block_words), index * self._format.block_words


def code_shift(format: Format, half: int) -> int:
    """4-bit codes are used where they lie."""
    return 4 * half if format == Q4 else 0


def row_pairs(pairs: Sequence[Sequence[Expr]]) -> list[list[Expr]]:
    """The two left operands: for the team's rows 0 and 1, and for its rows 2 and 3."""
    return [[pair[row] for pair in pairs for row in (first, first + 1)] for first in (0, 2)]


def result_column(sums: Sequence[Expr], index: int) -> Expr:
    """From those two products, the team's four rows in column `2 * member + index`."""
    return join([lane(result, at + index) for result in sums for at in (0, 2)])


def read_input(k: CudaBuilder, input: Input, row_at: Expr, group: Expr) -> tuple[list[Expr], list[Expr]]:
    """A member's two halves of one group, as they are and times the gain. Groups past the end are zero."""
    x, live = k.buffer("x", "float32x4"), k.let(select(group < input.groups, 1.0, 0.0))
    at = k.let(least(group, input.groups - 1) * CHUNKS + k.member)
    values = [k.let(x[row_at + at + 4 * half] * live) for half in (0, 1)]
    if not input.has_gain:
        return values, values
    return values, [k.let(value * k.buffer("gain", "float32x4")[at + 4 * half]) for half, value in enumerate(values)]


def rotate(k: CudaBuilder, halves: Sequence[Expr]) -> list[Expr]:
    """The Hadamard transform of a team's group."""
    return shared_hadamard(k, halves, k.member, k.from_partner)


def input_pairs(k: CudaBuilder, format: Format, half: Expr) -> list[Expr]:
    """Four floats as the right operand, in the order that `Strip.unpack` gives their columns."""
    half, order = k.let(half), ((0, 1), (2, 3)) if format == F16 else ((0, 2), (1, 3))
    return [k.pack_halves(lane(half, low), lane(half, high)) for low, high in order]


def _in_both_halves(value: float) -> Expr:
    return unsigned(int(np.float16(value).view(np.uint16)) * BOTH_HALVES)

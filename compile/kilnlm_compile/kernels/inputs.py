"""The kernels that open a step: the embedding lookup, and each token's rotary angles."""

import math
from dataclasses import dataclass
from operator import add, mul

from tvm import tirx

from kilnlm_compile.formats import CHUNKS, GROUP, TILE, Format
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.codes import read_chunk, words_of_chunk
from kilnlm_compile.kernels.linear import hadamard
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import (
    Expr,
    bitcast,
    convert,
    greatest,
    join,
    lane,
    least,
    polynomial,
    select,
    split_index,
    unsigned,
)

QUARTER_TURN = 2**30
# Taylor terms of sin(x) / x in x squared. Up to a quarter turn they are good to float32's last bit.
SINE_TERMS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]


@dataclass(frozen=True)
class Embed:
    """Looks up those tokens that fall in one part of the embedding matrix."""

    format: Format
    rows: int
    columns: int
    rotated: bool
    """Whether rows were stored for a rotated input. The transform is its own inverse, and `gain` does the rest."""
    scale: float = 1.0
    name = "embed"
    grid = (1, 1)

    def emit(self, k: Builder) -> None:
        weights, out = k.buffer("weights", "uint32"), k.buffer("out", "float32x4")
        row = k.let(State(k).token_id(k.block) - k.first_row)
        format, groups = self.format, self.columns // GROUP
        with k.when(tirx.all(row >= 0, row < self.rows)), k.spread(groups) as group:
            tile, within = split_index(row, TILE)
            block = k.let((tile * groups + group) * format.block_words)
            words = [k.let(weights[block + word * TILE + within]) for word in range(format.row_words)]
            values = [
                join(read_chunk(k, format, [words[at] for at in words_of_chunk(format, chunk)], chunk))
                for chunk in range(CHUNKS)
            ]
            if format.scaled:
                scales = k.let(k.unpack_halves(weights[block + format.scales_at + within // 2]))
                scale = k.let(select(within % 2 == 0, lane(scales, 0), lane(scales, 1)))
                values = [value * scale for value in values]
            if self.rotated:
                gain = k.buffer("gain", "float32x4")
                values = [value * gain[group * CHUNKS + chunk] for chunk, value in enumerate(hadamard(k, values))]
            for chunk, value in enumerate(values):
                out[(k.block * groups + group) * CHUNKS + chunk] = value if self.scale == 1 else value * self.scale


@dataclass(frozen=True)
class Rotations:
    """For each token, `dim` cosines and then `dim` signed sines, laid out to multiply neighbouring pairs.

    Angles are fractions of a turn in 32 bits, so whole turns fall away exactly, however long the context. The sine
    is our own because WGSL promises only eleven bits of it.
    """

    dim: int
    rotated_dims: int
    gain: float = 1.0
    switches: bool = False
    """Whether a second table of frequencies, for long sequences, follows the first."""
    name = "rotations"
    grid = (1, 1)

    def emit(self, k: Builder) -> None:
        frequencies, out = k.buffer("frequencies", "uint32"), k.buffer("out", "float32x2")
        position = k.let(convert("uint32", State(k).position(k.block)))
        table = k.let(select(State(k).is_long(k.block), self.dim // 2, 0)) if self.switches else 0
        with k.spread(self.dim // 2) as pair:
            angle = k.let(k.wrapping(mul, frequencies[table + pair], position))
            sine, cosine = _sine(k, angle), _sine(k, k.wrapping(add, angle, unsigned(QUARTER_TURN)))
            if self.gain != 1:
                # The other pairs have a frequency of zero.
                gain = k.let(select(pair < self.rotated_dims // 2, self.gain, 1.0))
                sine, cosine = k.let(sine * gain), k.let(cosine * gain)
            out[k.block * self.dim + pair] = join([cosine, cosine])
            out[k.block * self.dim + self.dim // 2 + pair] = join([0.0 - sine, sine])


def _sine(k: Builder, angle: Expr) -> Expr:
    turns = k.let(convert("float32", bitcast("int32", angle)) * 2.0**-32)
    # Angles past a quarter turn are mirrored back.
    radians = k.let(greatest(least(turns, 0.5 - turns), -0.5 - turns) * math.tau)
    return k.let(radians * polynomial(k.let(radians * radians), SINE_TERMS))

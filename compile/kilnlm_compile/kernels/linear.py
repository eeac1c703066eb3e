"""The description of a fused matrix product, and the plain way to read its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm.plan import Stage
from kilnlm_compile.formats import F16, GROUP, Format
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import Epilogue
from kilnlm_compile.kernels.vectors import (
    Expr,
    convert,
    join,
    lane,
    lanes_of,
    pick,
    select,
    splat,
    unsigned,
    vector_type,
)


@dataclass(frozen=True)
class Input:
    """The rows of `x` that a product reads, and what is done to them first."""

    columns: int
    stage: Stage = "layers"
    """In the `head` stage, row `i` is the token that output `i` names."""
    norm_eps: float | None = None
    """If set, rows are RMS-normalised."""
    rotated: bool = False
    """Whether each group of 32 goes through a Hadamard transform, last of all."""

    @property
    def groups(self) -> int:
        return self.columns // GROUP

    @property
    def has_gain(self) -> bool:
        """Whether rows are multiplied by the `gain` buffer, which holds a norm's weights and a rotation's scales."""
        return self.norm_eps is not None or self.rotated

    def norm_factor(self, squares: Expr) -> Expr:
        assert self.norm_eps is not None
        return norm_factor(squares, self.columns, self.norm_eps)


@dataclass(frozen=True)
class Linear:
    """`epilogue(weights @ input)` over `rows` rows of a matrix. A split matrix has one of these for each part."""

    input: Input
    format: Format
    rows: int
    epilogue: Epilogue


def norm_factor(squares: Expr, count: int, eps: float) -> Expr:
    return 1.0 / tirx.sqrt(squares * (1 / count) + eps)


def row_norm_factor(k: Builder, start: Expr, width: int, eps: float) -> Expr:
    """For the row of `x` that starts at that vector. The group's threads share the work, and all get the result."""
    squares = k.zeros(k.lanes)
    with k.spread(width // k.lanes) as index:
        value = k.let(k.buffer("x", vector_type("float32", k.lanes))[start + index])
        squares.value += value * value
    return k.let(norm_factor(k.reduce((add, squares.value))[0], width, eps))


def hadamard(k: Builder, vectors: Sequence[Expr]) -> list[Expr]:
    """Sylvester's transform, unscaled, of the vectors laid end to end."""
    vectors = [k.let(vector) for vector in vectors]
    lanes = range(lanes_of(vectors[0]))
    for stride in (1 << bit for bit in range(len(lanes).bit_length() - 1)):
        signs = join([splat(-1.0 if at & stride else 1.0, 1) for at in lanes])
        vectors = [k.let(vector * signs + pick(vector, (at ^ stride for at in lanes))) for vector in vectors]
    for stride in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        pairs = ((at, vector, vectors[at ^ stride]) for at, vector in enumerate(vectors))
        vectors = [k.let(other - vector if at & stride else vector + other) for at, vector, other in pairs]
    return vectors


def shared_hadamard(k: Builder, vectors: Sequence[Expr], place: Expr, swap: Callable[[Expr, int], Expr]) -> list[Expr]:
    """The same, where each of four threads holds every fourth vector, from its `place`.

    The stages commute, so the two that cross threads come last. `swap` gets a value from the thread whose place
    differs in that bit.
    """
    vectors = hadamard(k, vectors)
    for bit in (1, 2):
        sign = k.let(select(place & bit == 0, 1.0, -1.0))
        vectors = [k.let(vector * sign + swap(vector, bit)) for vector in vectors]
    return vectors


def words_of_chunk(format: Format, chunk: Expr) -> list[Expr]:
    """Which of a row's words in a block hold columns `4 * chunk` to `4 * chunk + 3`."""
    if format == F16:
        return [2 * chunk, 2 * chunk + 1]
    return [plane.low_bit + chunk % plane.width for plane in format.planes]


def chunk_codes(format: Format, words: Sequence[Expr], chunk: Expr) -> Expr:
    """The stored codes of those columns, one in each byte, from one row's words or from vectors of several rows'."""
    codes = None
    for (width, low_bit), word in zip(format.planes, words, strict=True):
        shift = convert("uint32", splat(chunk // width * width, 1))
        bits = word if width == 8 else (word >> shift & unsigned(0x01010101 * (2**width - 1)))
        codes = bits if codes is None else codes | bits << unsigned(low_bit)
    return codes


def read_chunk(k: Builder, format: Format, words: Sequence[Expr], chunk: Expr) -> list[Expr]:
    """The same four columns as floats, unscaled."""
    if format == F16:
        return [column for word in words for column in _halves(k, k.let(word))]
    codes = k.let(chunk_codes(format, words, chunk))
    return [convert("float32", codes >> unsigned(8 * byte) & unsigned(255)) - float(format.zero) for byte in range(4)]


def _halves(k: Builder, words: Expr) -> list[Expr]:
    """The low halves of each word, then the high ones."""
    each = [words] if lanes_of(words) == 1 else [lane(words, index) for index in range(lanes_of(words))]
    pairs = [k.let(k.unpack_halves(word)) for word in each]
    columns = ([lane(pair, half) for pair in pairs] for half in (0, 1))
    return [column[0] if len(column) == 1 else join(column) for column in columns]

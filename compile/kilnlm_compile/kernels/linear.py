"""The description of a fused matrix product, and the norm and rotation of its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm.plan import Stage
from kilnlm_compile.formats import GROUP, Format
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import Epilogue
from kilnlm_compile.kernels.vectors import (
    Expr,
    join,
    lanes_of,
    pick,
    select,
    splat,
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
    # Every processor keeps the same sixteen sums, and so gets the same bits.
    squares = [k.zeros(k.lanes) for _ in range(16 // k.lanes if k.threads == 1 else 1)]
    with k.spread(width // (len(squares) * k.lanes)) as index:
        for offset, cell in enumerate(squares):
            value = k.let(k.buffer("x", vector_type("float32", k.lanes))[start + index * len(squares) + offset])
            cell.value += value * value
    sums = join([cell.value for cell in squares]) if squares[1:] else squares[0].value
    return k.let(norm_factor(k.reduce((add, sums))[0], width, eps))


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

"""The norms that some families add, which no product can fuse because they need all of its result."""

from collections.abc import Callable
from dataclasses import dataclass

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import Residual, RotateAndCache
from kilnlm_compile.kernels.linear import row_norm_factor
from kilnlm_compile.kernels.state import Heads
from kilnlm_compile.kernels.vectors import Expr, select, vector_type


def head_reader(k: Builder, heads: Heads, eps: float | None) -> Callable[[Expr], Expr]:
    """Reads the group's head of `x`, a vector at a time. Given `eps`, it normalises queries and keys.

    `gain` is the queries' weights and then the keys'.
    """
    x, vectors = k.buffer("x", vector_type("float32", k.lanes)), heads.dim // k.lanes
    start = k.let((k.block * (heads.queries + 2 * heads.kv) + k.group) * vectors)
    if eps is None:
        return lambda index: k.let(x[start + index])
    gain, factor = k.buffer("gain", vector_type("float32", k.lanes)), row_norm_factor(k, start, heads.dim, eps)
    gain_at = k.let(select(k.group < heads.queries, 0, vectors))

    def read(index: Expr) -> Expr:
        value = k.let(x[start + index])
        return k.let(select(k.group < heads.queries + heads.kv, value * factor * gain[gain_at + index], value))

    return read


@dataclass(frozen=True)
class NormalizeHeads:
    """Normalises each query and key head of `x`, and then finishes as the QKV product would have."""

    then: RotateAndCache
    eps: float
    name = "normalize_heads"
    threads = 64

    @property
    def grid(self) -> tuple[int, int]:
        return self.then.heads.queries + 2 * self.then.heads.kv, 1

    def emit(self, k: Builder) -> None:
        heads = self.then.heads
        read = head_reader(k, heads, self.eps)
        with k.spread(heads.dim // k.lanes) as index:
            value = read(index)
            self.then.apply(k, k.block, k.let(k.group * heads.dim + index * k.lanes), value)


@dataclass(frozen=True)
class NormalizeAndAdd:
    """`out[token] += norm(x[token]) * gain`."""

    width: int
    eps: float
    name = "normalize_and_add"
    grid = (1, 1)

    def emit(self, k: Builder) -> None:
        x, gain = (k.buffer(name, vector_type("float32", k.lanes)) for name in ("x", "gain"))
        start = k.let(k.block * (self.width // k.lanes))
        factor = row_norm_factor(k, start, self.width, self.eps)
        with k.spread(self.width // k.lanes) as index:
            # The last product is left beside the sum, so that every processor fuses the two.
            Residual(self.width).apply(k, k.block, index * k.lanes, k.let(x[start + index] * factor) * gain[index])

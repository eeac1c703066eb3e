"""The norms that some families add, which no product can fuse because they need all of its result."""

from dataclasses import dataclass

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import Residual, RotateAndCache
from kilnlm_compile.kernels.linear import row_norm_factor
from kilnlm_compile.kernels.vectors import select, vector_type


@dataclass(frozen=True)
class NormalizeHeads:
    """Normalises each query and key head of `x`, and then finishes as the QKV product would have.

    `gain` is the queries' weights and then the keys'.
    """

    then: RotateAndCache
    eps: float
    name = "normalize_heads"
    threads = 64

    @property
    def grid(self) -> tuple[int, int]:
        return self.then.heads.queries + 2 * self.then.heads.kv, 1

    def emit(self, k: Builder) -> None:
        heads, vectors = self.then.heads, self.then.heads.dim // k.lanes
        x, gain = (k.buffer(name, vector_type("float32", k.lanes)) for name in ("x", "gain"))
        start = k.let((k.block * self.grid[0] + k.group) * vectors)
        factor, gain_at = (
            row_norm_factor(k, start, heads.dim, self.eps),
            k.let(select(k.group < heads.queries, 0, vectors)),
        )
        with k.spread(vectors) as index:
            value = k.let(x[start + index])
            value = k.let(select(k.group < heads.queries + heads.kv, value * factor * gain[gain_at + index], value))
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
            Residual(self.width).apply(k, k.block, index * k.lanes, k.let(x[start + index] * factor * gain[index]))

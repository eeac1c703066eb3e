"""The kernel that prepares the input of a tiled product."""

from collections.abc import Sequence
from dataclasses import dataclass

from kilnlm_compile.formats import CHUNKS
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.linear import Input, hadamard, row_norm_factor
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import Expr


@dataclass(frozen=True)
class Transform:
    """Gathers and transforms the rows of an `Input`, once, where a tiled product would do it for every tile."""

    input: Input
    name = "transform"
    grid = (1, 1)
    threads = 64

    def emit(self, k: GpuBuilder) -> None:
        x, input, vectors = k.buffer("x", "float32x4"), self.input, self.input.columns // 4
        x_at, factor = k.let(State(k).source(input.stage, k.block) * vectors), 1.0
        if input.norm_eps is not None:
            factor = row_norm_factor(k, x_at, input.columns, input.norm_eps)
        with k.spread(input.groups) as group:
            indices = [k.let(group * CHUNKS + chunk) for chunk in range(CHUNKS)]
            values = [x[x_at + index] * factor for index in indices]
            if input.has_gain:
                values = [value * k.buffer("gain", "float32x4")[at] for value, at in zip(values, indices, strict=True)]
            values = hadamard(k, values) if input.rotated else list(map(k.let, values))
            self._store(k, k.let(k.block * input.groups + group), values)

    def _store(self, k: GpuBuilder, group: Expr, values: Sequence[Expr]) -> None:
        for chunk, value in enumerate(values):
            k.buffer("out", "float32x4")[group * CHUNKS + chunk] = value

"""The operators that the decoder is written in. Each target lists the variants that carry them out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kilnlm import plan
from kilnlm_compile.choices import Choice
from kilnlm_compile.graph import Graph, Kernel, Tensor
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.epilogues import Epilogue
from kilnlm_compile.kernels.inputs import Embed
from kilnlm_compile.kernels.linear import Input
from kilnlm_compile.kernels.state import Heads
from kilnlm_compile.variants import Product, Variant
from kilnlm_compile.weights import Matrix, Piece, Vector


@dataclass(frozen=True)
class Bounds:
    """The largest step that one program serves."""

    rows: int
    context: int


class Operators(ABC):
    """Emits one program into a graph."""

    max_buffer_bytes: int
    """The largest weight buffer. A matrix beyond it takes several launches."""
    target = "the CPU"
    max_cache_bytes = 2**32
    """Of one layer."""
    key_run: int | None = None
    """The builder's, for a target whose variants are checked and chosen on the device. Others use their first."""

    def __init__(
        self, graph: Graph, bounds: Bounds, layout: plan.StateLayout, stage: plan.Stage, norm_eps: float
    ) -> None:
        self.graph, self.bounds, self.layout, self.stage = graph, bounds, layout, stage
        self._norm_eps = norm_eps
        self._state = graph.persistent(plan.STATE, layout["words"])

    def launch(self, template: Template, first_row: int = 0, **buffers: Tensor) -> plan.Launch:
        buffers[plan.STATE] = self._state
        return self.graph.launch(self.kernel(template, tuple(sorted(buffers)), first_row), first_row, buffers)

    def begin_tail(self) -> None:  # noqa: B027
        """What follows feeds only the logits."""

    def rows_of(self, width: int) -> Tensor:
        return self.graph.temporary(self.bounds.rows * width)

    def vector(self, vector: Vector) -> Tensor:
        return self.graph.persistent(vector.name, vector.length, [vector.name])

    def embed(self, matrix: Matrix, scale: float = 1.0, **buffers: Tensor) -> None:
        if matrix.rotated:
            buffers["gain"] = self.vector(matrix.row_gain)
        for weights, rows in self._parts(matrix):
            template = Embed(matrix.format, len(rows), matrix.columns, matrix.rotated, scale)
            self.launch(template, rows.start, weights=weights, **buffers)

    def linear(self, x: Tensor, matrix: Matrix, then: Epilogue, **buffers: Tensor) -> None:
        """The matrix says how `x` is normalised and rotated first. `buffers` are the epilogue's."""
        input = Input(matrix.columns, self.stage, self._norm_eps if matrix.normed else None, matrix.rotated)
        parts = dict(enumerate(self._parts(matrix)))
        work = Product(input, matrix.format, then, tuple(rows for _, rows in parts.values()), tuple(buffers))
        buffers |= {"x": x} | {f"weights.{index}": weights for index, (weights, _) in parts.items()}
        if matrix.gain:
            buffers["gain"] = self.vector(matrix.gain)
        choice = Choice(work, self.product_variants(work), self.bounds.rows, self.bounds.context)
        self._carry_out(f"{matrix.name.split('.')[-1]}.{matrix.format.name}/{self.bounds.rows}", choice, buffers)

    def attend(self, heads: Heads, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        choice = Choice(heads, self.attention_variants(heads), self.bounds.rows, self.bounds.context)
        label = f"{'sliding_' if heads.window else ''}attention/{self.bounds.rows}/{self.bounds.context}"
        self._carry_out(label, choice, {"queries": queries, "cache": cache, "out": out})

    @abstractmethod
    def kernel(self, template: Template, bindings: tuple[str, ...], first_row: int) -> Kernel: ...

    @abstractmethod
    def product_variants(self, work: Product) -> Sequence[Variant]:
        """The first is the portable one, which needs no feature. A later one is taken only where it is faster."""

    @abstractmethod
    def attention_variants(self, heads: Heads) -> Sequence[Variant]: ...

    def _carry_out(self, label: str, choice: Choice, buffers: dict[str, Tensor]) -> None:
        """The program gets the portable variant. Its first launch names the choice, which equal operators share."""
        portable, resources = choice.variants[0], self.graph.resources
        buffers |= {role: self.graph.temporary(words) for role, words in portable.temporaries.items()}
        launches = [
            self.launch(step.template, step.first_row, **{name: buffers[role] for name, role in step.roles.items()})
            for step in portable.steps
        ]
        if self.key_run is None:
            return
        key = label, choice.work, *(step.template for variant in choice.variants for step in variant.steps)
        if key not in resources.choice_names:
            name = f"{label}#{len(resources.choices)}" if label in resources.choices else label
            resources.choices[name] = choice.describe(resources, self.kernel, self.key_run)
            resources.choice_names[key] = name
        launches[0]["choice"] = resources.choice_names[key]

    def _parts(self, matrix: Matrix) -> Iterator[tuple[Tensor, range]]:
        """The matrix's pieces, joined into as few buffers as the target allows."""

        def size(pieces: list[Piece]) -> int:
            return sum(matrix.format.size(len(piece.rows), matrix.columns) for piece in pieces)

        parts: list[list[Piece]] = []
        for piece in matrix.pieces:
            if parts and size([*parts[-1], piece]) <= self.max_buffer_bytes:
                parts[-1].append(piece)
            else:
                parts.append([piece])
        for part in parts:
            buffer = self.graph.persistent(part[0].name, size(part) // 4, [piece.name for piece in part])
            yield buffer, range(part[0].rows.start, part[-1].rows.stop)

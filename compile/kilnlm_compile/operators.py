"""The operators that the decoder is written in. Each target says which kernels carry them out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from kilnlm import plan
from kilnlm_compile.formats import Format
from kilnlm_compile.graph import Graph, Kernel, Tensor
from kilnlm_compile.kernels.attention import Merge
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.epilogues import Epilogue
from kilnlm_compile.kernels.inputs import Embed
from kilnlm_compile.kernels.linear import Input, Linear
from kilnlm_compile.kernels.state import Heads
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

    def __init__(
        self, graph: Graph, bounds: Bounds, layout: plan.StateLayout, stage: plan.Stage, norm_eps: float
    ) -> None:
        self.graph, self.bounds, self.layout, self.stage = graph, bounds, layout, stage
        self._norm_eps = norm_eps
        self._state = graph.persistent(plan.STATE, layout["pages_at"] + layout["pages"])

    def launch(self, template: Template, first_row: int = 0, **buffers: Tensor) -> None:
        buffers[plan.STATE] = self._state
        self.graph.launch(self.kernel(template, tuple(sorted(buffers)), first_row), first_row, buffers)

    def rows_of(self, width: int) -> Tensor:
        return self.graph.temporary(self.bounds.rows * width)

    def vector(self, vector: Vector) -> Tensor:
        return self.graph.persistent(vector.name, vector.length, [vector.name])

    def embed(self, matrix: Matrix, **buffers: Tensor) -> None:
        if matrix.rotated:
            buffers["gain"] = self.vector(matrix.row_gain)
        for weights, rows in self._parts(matrix):
            template = Embed(matrix.format, len(rows), matrix.columns, matrix.rotated)
            self.launch(template, rows.start, weights=weights, **buffers)

    def linear(self, x: Tensor, matrix: Matrix, then: Epilogue, **buffers: Tensor) -> None:
        """The matrix says how `x` is normalised and rotated first. `buffers` are the epilogue's."""
        input = Input(matrix.columns, self.stage, self._norm_eps if matrix.normed else None, matrix.rotated)
        source = {"x": x} | ({"gain": self.vector(matrix.gain)} if matrix.gain else {})
        input, source = self.prepare(input, source, matrix.format)
        for weights, rows in self._parts(matrix):
            template = self.product(Linear(input, matrix.format, len(rows), then))
            self.launch(template, rows.start, weights=weights, **source, **buffers)

    def attend(self, heads: Heads, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        template, splits = self.attention(heads)
        if splits == 1:
            self.launch(template, queries=queries, cache=cache, out=out)
        else:
            merge = Merge(heads, splits)
            partial = self.rows_of(heads.queries * splits * merge.record)
            self.launch(template, queries=queries, cache=cache, out=partial)
            self.launch(merge, partial=partial, out=out)

    @abstractmethod
    def kernel(self, template: Template, bindings: tuple[str, ...], first_row: int) -> Kernel: ...

    @abstractmethod
    def prepare(self, input: Input, source: dict[str, Tensor], format: Format) -> tuple[Input, dict[str, Tensor]]:
        """Do whatever the product will not do to its input itself, and return what is left for it."""

    @abstractmethod
    def product(self, op: Linear) -> Template: ...

    @abstractmethod
    def attention(self, heads: Heads) -> tuple[Template, int]:
        """The kernel, and the number of parts that it splits the context into."""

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

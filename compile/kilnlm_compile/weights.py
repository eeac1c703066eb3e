"""The tensors that an artifact stores for a spec: names, shapes, formats and pieces."""

from dataclasses import dataclass

from kilnlm_compile.formats import Q4, Q8, ROW_MULTIPLE, Format, padded
from kilnlm_compile.spec import Spec

# A shard stays under 24 MiB with its header.
PIECE_BYTES = 24 * 2**20 - 2**16


@dataclass(frozen=True)
class Vector:
    """32-bit values. The length is a multiple of 16, which keeps every tensor aligned in its shard."""

    name: str
    length: int


@dataclass(frozen=True)
class Piece:
    """A range of a matrix's rows, stored as one tensor."""

    name: str
    rows: range


@dataclass(frozen=True)
class Matrix:
    name: str
    rows: int
    columns: int
    format: Format

    @property
    def pieces(self) -> list[Piece]:
        """The fewest pieces that fit a shard each, of nearly equal size."""
        strips = padded(self.rows) // ROW_MULTIPLE
        count = -(-strips // (PIECE_BYTES // self.format.size(ROW_MULTIPLE, self.columns)))
        step = -(-strips // count) * ROW_MULTIPLE
        ranges = [range(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]
        return [Piece(f"{self.name}.{index}", rows) for index, rows in enumerate(ranges)]


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Vector
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    rope: Vector
    embedding: Matrix
    layers: list[LayerWeights]
    final_norm: Vector
    head: Matrix
    """The same record as `embedding` when the two are tied."""


def describe_weights(spec: Spec, format: Format) -> Weights:
    hidden = spec.hidden_size

    def layer(prefix: str) -> LayerWeights:
        return LayerWeights(
            attention_norm=Vector(f"{prefix}.attention_norm", hidden),
            qkv=Matrix(f"{prefix}.qkv", (spec.heads + 2 * spec.kv_heads) * spec.head_dim, hidden, format),
            attention_out=Matrix(f"{prefix}.attention_out", hidden, spec.heads * spec.head_dim, format),
            mlp_norm=Vector(f"{prefix}.mlp_norm", hidden),
            gate_up=Matrix(f"{prefix}.gate_up", 2 * spec.intermediate_size, hidden, format),
            down=Matrix(f"{prefix}.down", hidden, spec.intermediate_size, format),
        )

    # An error in the output matrix reaches the logits undamped, so it never goes below eight bits.
    head = Matrix("head", spec.vocab_size, hidden, Q8 if format == Q4 else format)
    return Weights(
        rope=Vector("rope", -(-spec.head_dim // 32) * 16),
        embedding=head if spec.tied_embeddings else Matrix("embedding", spec.vocab_size, hidden, format),
        layers=[layer(f"layers.{index}") for index in range(spec.layers)],
        final_norm=Vector("final_norm", hidden),
        head=head,
    )

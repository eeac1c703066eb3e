"""The tensors that an artifact stores for a spec: names, shapes, formats and pieces."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from kilnlm_compile.formats import Q3, Q4, Q5, Q6, ROW_MULTIPLE, Format, padded
from kilnlm_compile.spec import Spec

# A shard stays under 24 MiB with its header.
PIECE_BYTES = 24 * 2**20 - 2**16
HEAD_FORMATS = {Q3: Q5, Q4: Q6}
WIDER_FORMATS = {Q3: Q4, Q4: Q5}
# One layer in this many has a wider MLP. Five bits are slow to unpack, so more would cost over 5% of decoding.
LAYERS_PER_WIDE_MLP = 10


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
    normed: bool = False
    """Whether its input comes through an RMS norm."""
    rotated: bool = False
    """Whether it is stored for an input that is scaled by channel and then put through Hadamard transforms."""
    repacked: bool = False
    """Whether its codes and scales are the checkpoint's own."""

    @property
    def gain(self) -> Vector | None:
        """What its input is multiplied by: the norm's weights, the rotation's scales, or their product."""
        return Vector(f"{self.name}.gain", self.columns) if self.normed or self.rotated else None

    @property
    def row_gain(self) -> Vector:
        """What turns a rotated row back into the checkpoint's, after the transforms. An embedding needs it."""
        return Vector(f"{self.name}.row_gain", self.columns)

    @property
    def size(self) -> int:
        return self.format.size(self.rows, self.columns)

    @property
    def pieces(self) -> list[Piece]:
        """The fewest pieces that fit a shard each, of nearly equal size."""
        strips = padded(self.rows) // ROW_MULTIPLE
        count = -(-strips // (PIECE_BYTES // self.format.size(ROW_MULTIPLE, self.columns)))
        step = -(-strips // count) * ROW_MULTIPLE
        ranges = [range(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]
        return [Piece(f"{self.name}.{index}", rows) for index, rows in enumerate(ranges)]


class LayerWeights(NamedTuple):
    qkv: Matrix
    attention_out: Matrix
    gate_up: Matrix
    down: Matrix


class LayerVectors(NamedTuple):
    qkv_bias: Vector | None
    head_norms: Vector | None
    attention_norm: Vector | None
    mlp_norm: Vector | None


@dataclass(frozen=True)
class Weights:
    rope: Vector
    sliding_rope: Vector | None
    layer_vectors: list[LayerVectors]
    embedding: Matrix
    layers: list[LayerWeights]
    head: Matrix
    """The same record as `embedding` when the two are tied."""

    @property
    def vectors(self) -> list[Vector]:
        """Those that belong to no matrix's input."""
        return list(filter(None, [self.rope, self.sliding_rope, *chain.from_iterable(self.layer_vectors)]))

    @property
    def matrices(self) -> list[Matrix]:
        """In the order that a token meets them."""
        untied = [] if self.embedding == self.head else [self.embedding]
        return [*untied, *(matrix for layer in self.layers for matrix in layer), self.head]


def describe_weights(spec: Spec, format: Format) -> Weights:
    hidden, attended, rotated = spec.hidden_size, spec.heads * spec.head_dim, format.scaled
    projected = attended + 2 * spec.kv_heads * spec.head_dim
    # An error in the output matrix reaches the logits undamped, so it gets more bits than the rest.
    head = Matrix("head", spec.vocab_size, hidden, HEAD_FORMATS.get(format, format), normed=True, rotated=rotated)
    # A tied model saves enough on its one vocabulary matrix to pay for another bit where it helps most: in QKV if
    # there are only three, and in the last MLPs, whose errors no later layer makes up for.
    wider = WIDER_FORMATS.get(format, format) if spec.tied_embeddings else format
    qkv_format = wider if format == Q3 else format

    def layer(index: int) -> LayerWeights:
        prefix = f"layers.{index}"
        mlp_format = wider if spec.layers - index <= spec.layers // LAYERS_PER_WIDE_MLP else format
        return LayerWeights(
            Matrix(f"{prefix}.qkv", projected, hidden, qkv_format, normed=True, rotated=rotated),
            Matrix(f"{prefix}.attention_out", hidden, attended, format, rotated=rotated),
            Matrix(f"{prefix}.gate_up", 2 * spec.intermediate_size, hidden, mlp_format, normed=True, rotated=rotated),
            Matrix(f"{prefix}.down", hidden, spec.intermediate_size, mlp_format, rotated=rotated),
        )

    def vectors(prefix: str) -> LayerVectors:
        return LayerVectors(
            Vector(f"{prefix}.qkv.bias", projected) if spec.qkv_bias else None,
            Vector(f"{prefix}.head_norms", 2 * spec.head_dim) if spec.head_norms else None,
            Vector(f"{prefix}.attention_norm", hidden) if spec.output_norms else None,
            Vector(f"{prefix}.mlp_norm", hidden) if spec.output_norms else None,
        )

    one_table = -(-spec.head_dim // 32) * 16
    return Weights(
        rope=Vector("rope", spec.head_dim if spec.rope_switch else one_table),
        sliding_rope=Vector("sliding_rope", one_table) if spec.sliding_rope_theta else None,
        layer_vectors=[vectors(f"layers.{index}") for index in range(spec.layers)],
        embedding=head if spec.tied_embeddings else Matrix("embedding", spec.vocab_size, hidden, format),
        layers=[layer(index) for index in range(spec.layers)],
        head=head,
    )

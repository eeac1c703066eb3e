"""Says where in a checkpoint each of the artifact's tensors comes from."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile.checkpoint import Checkpoint, StoredTensor
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Matrix, Vector, Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Old checkpoints store these frequencies, which transformers also recomputes from the config.
IGNORED_SUFFIX = "rotary_emb.inv_freq"


@dataclass(frozen=True)
class Stack:
    """Checkpoint matrices, one above the other, with their rows then put in `order`."""

    parts: list[StoredTensor]
    order: NDArray[np.intp] | None = None
    twin: StoredTensor | None = None
    """A second stored copy of a tied matrix, which has to agree with the first."""
    norm: NDArray[np.float32] | float = 1.0
    """The weights of the norm that its input comes through."""

    def read(self, rows: range) -> NDArray[np.float32]:
        wanted = np.array(rows) if self.order is None else self.order[rows.start : rows.stop]
        result = np.empty((len(rows), self.parts[0].shape[1]), np.float32)
        for part in self.parts:
            inside = (wanted >= 0) & (wanted < part.shape[0])
            if inside.any():
                local = wanted[inside]
                result[inside] = part.read(local.min(), local.max() + 1)[local - local.min()]
            wanted = wanted - part.shape[0]
        if self.twin and not np.array_equal(result, self.twin.read(rows.start, rows.stop)):
            raise self.twin.error(f"differs from {self.parts[0].name}, although config.json sets tie_word_embeddings")
        return result


@dataclass(frozen=True)
class Origins:
    rope: NDArray[np.uint32]
    matrices: dict[Matrix, Stack]


def map_tensors(checkpoint: Checkpoint, spec: Spec, weights: Weights) -> Origins:
    """Check every name and shape, and read the vectors. Matrices are read later, a strip at a time."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    rotated = queries + keys

    def norm(name: str) -> NDArray[np.float32]:
        return checkpoint.take(f"{name}.weight", hidden).read(0, hidden)

    def linear(name: str, rows: int, columns: int = hidden) -> StoredTensor:
        return checkpoint.take(f"{name}_proj.weight", rows, columns)

    origins = Origins(_rope_frequencies(spec, weights.rope), _vocabulary_matrices(checkpoint, spec, weights))
    origins.matrices[weights.head] = replace(origins.matrices[weights.head], norm=norm("model.norm"))
    for index, layer in enumerate(weights.layers):
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = [linear(f"{attention}.q", queries), linear(f"{attention}.k", keys), linear(f"{attention}.v", keys)]
        gate_up = [linear(f"{mlp}.gate", inner), linear(f"{mlp}.up", inner)]
        paired = np.r_[_interleaved(rotated, spec.head_dim), rotated : rotated + keys]
        origins.matrices[layer.qkv] = Stack(qkv, paired, norm=norm(f"{prefix}.input_layernorm"))
        origins.matrices[layer.attention_out] = Stack([linear(f"{attention}.o", hidden, queries)])
        origins.matrices[layer.gate_up] = Stack(
            gate_up, _interleaved(2 * inner, 2 * inner), norm=norm(f"{prefix}.post_attention_layernorm")
        )
        origins.matrices[layer.down] = Stack([linear(f"{mlp}.down", hidden, inner)])
    for tensor in checkpoint.untaken():
        if not tensor.name.endswith(IGNORED_SUFFIX):
            raise tensor.error(f"has no place in the {spec.family} model that config.json describes")
    return origins


def _vocabulary_matrices(checkpoint: Checkpoint, spec: Spec, weights: Weights) -> dict[Matrix, Stack]:
    def take(name: str) -> StoredTensor:
        return checkpoint.take(name, spec.vocab_size, spec.hidden_size)

    if not spec.tied_embeddings:
        return {weights.embedding: Stack([take(EMBEDDING)]), weights.head: Stack([take(HEAD)])}
    # A tied matrix may be saved under either name, or both.
    first, *others = [take(name) for name in (EMBEDDING, HEAD) if name in checkpoint] or [take(EMBEDDING)]
    return {weights.head: Stack([first], twin=others[0] if others else None)}


def _interleaved(rows: int, span: int) -> NDArray[np.intp]:
    """Row numbers that alternate between the two halves of each span: 0, span/2, 1, span/2 + 1, ..."""
    return np.arange(rows).reshape(-1, 2, span // 2).transpose(0, 2, 1).ravel()


def _rope_frequencies(spec: Spec, vector: Vector) -> NDArray[np.uint32]:
    """In 2**-32 turns a position, so that a kernel's multiplication wraps to the exact angle."""
    turns = np.rint(spec.rope_frequencies / (2 * np.pi) * 2**32).astype(np.uint32)
    return np.pad(turns, (0, vector.length - len(turns)))

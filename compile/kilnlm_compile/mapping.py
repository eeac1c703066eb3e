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
    """One checkpoint matrix as it is, or several, one above the other, with their rows then put in `order`."""

    parts: list[StoredTensor]
    order: NDArray[np.intp] | None = None
    twin: StoredTensor | None = None
    """A second stored copy of a tied matrix, which has to agree with the first."""
    norm: NDArray[np.float32] | float = 1.0
    """The weights of the norm that its input comes through."""

    def read(self, rows: range) -> NDArray[np.float32]:
        start, stop = rows.start, rows.stop
        result = self.parts[0].read(start, stop) if self.order is None else self._gather(self.order[start:stop])
        if self.twin and not np.array_equal(result, self.twin.read(start, stop)):
            raise self.twin.error(f"differs from {self.parts[0].name}, although config.json sets tie_word_embeddings")
        return result

    def _gather(self, wanted: NDArray[np.intp]) -> NDArray[np.float32]:
        result = np.empty((len(wanted), self.parts[0].shape[1]), np.float32)
        for part in self.parts:
            inside = (wanted >= 0) & (wanted < part.shape[0])
            if inside.any():
                local = wanted[inside]
                result[inside] = part.read(local.min(), local.max() + 1)[local - local.min()]
            wanted = wanted - part.shape[0]
        return result


@dataclass(frozen=True)
class Origins:
    vectors: dict[Vector, NDArray[np.uint32] | NDArray[np.float32]]
    matrices: dict[Matrix, Stack]


def map_tensors(checkpoint: Checkpoint, spec: Spec, weights: Weights) -> Origins:
    """Check every name and shape, and read the vectors. Matrices are read later, a strip at a time."""
    hidden, inner, dim = spec.hidden_size, spec.intermediate_size, spec.head_dim
    widths = {"q": spec.heads * dim, "k": spec.kv_heads * dim, "v": spec.kv_heads * dim}
    in_head = np.r_[_interleaved(spec.rotated_dims), spec.rotated_dims : dim]
    paired = np.arange(sum(widths.values())).reshape(-1, dim)
    paired[: -spec.kv_heads] = paired[: -spec.kv_heads, in_head]

    def norm(name: str, size: int = hidden) -> NDArray[np.float32]:
        return checkpoint.take(f"{name}.weight", size).whole() + np.float32(spec.norm_offset)

    def stacked(prefix: str, joined: str, rows: dict[str, int]) -> list[StoredTensor]:
        if not spec.joined_matrices:
            return [checkpoint.take(f"{prefix}.{name}_proj.weight", count, hidden) for name, count in rows.items()]
        # Apart, so that a strip with rows of two parts does not read all that lies between them.
        return checkpoint.take(f"{prefix}.{joined}_proj.weight", sum(rows.values()), hidden).split(rows.values())

    origins = Origins(_rope_tables(spec, weights), _vocabulary_matrices(checkpoint, spec, weights))
    matrices, vectors = origins.matrices, origins.vectors
    matrices[weights.head] = replace(matrices[weights.head], norm=norm("model.norm"))
    for index, (layer, extra) in enumerate(zip(weights.layers, weights.layer_vectors, strict=True)):
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        # Llama's norm of this name comes before the MLP. Gemma's is on the output of attention.
        between = norm(f"{prefix}.post_attention_layernorm")
        if extra.attention_norm and extra.mlp_norm:
            vectors[extra.attention_norm], between = between, norm(f"{prefix}.pre_feedforward_layernorm")
            vectors[extra.mlp_norm] = norm(f"{prefix}.post_feedforward_layernorm")
        if extra.head_norms:
            vectors[extra.head_norms] = np.concatenate([norm(f"{attention}.{of}_norm", dim)[in_head] for of in "qk"])
        if extra.qkv_bias:
            biases = [checkpoint.take(f"{attention}.{of}_proj.bias", size).whole() for of, size in widths.items()]
            vectors[extra.qkv_bias] = np.concatenate(biases)[paired.ravel()]
        qkv, gate_up = stacked(attention, "qkv", widths), stacked(mlp, "gate_up", {"gate": inner, "up": inner})
        matrices[layer.qkv] = Stack(qkv, paired.ravel(), norm=norm(f"{prefix}.input_layernorm"))
        matrices[layer.attention_out] = Stack([checkpoint.take(f"{attention}.o_proj.weight", hidden, widths["q"])])
        matrices[layer.gate_up] = Stack(gate_up, _interleaved(2 * inner), norm=between)
        matrices[layer.down] = Stack([checkpoint.take(f"{mlp}.down_proj.weight", hidden, inner)])
    for tensor in checkpoint.untaken():
        if not tensor.name.endswith(IGNORED_SUFFIX):
            raise tensor.error(f"has no place in the {spec.family} model that {checkpoint.described_by} describes")
    return origins


def _vocabulary_matrices(checkpoint: Checkpoint, spec: Spec, weights: Weights) -> dict[Matrix, Stack]:
    def take(name: str) -> StoredTensor:
        return checkpoint.take(name, spec.vocab_size, spec.hidden_size)

    if not spec.tied_embeddings:
        return {weights.embedding: Stack([take(EMBEDDING)]), weights.head: Stack([take(HEAD)])}
    # A tied matrix may be saved under either name, or both.
    first, *others = [take(name) for name in (EMBEDDING, HEAD) if name in checkpoint] or [take(EMBEDDING)]
    return {weights.head: Stack([first], twin=others[0] if others else None)}


def _interleaved(rows: int) -> NDArray[np.intp]:
    """Row numbers that alternate between the two halves: 0, rows/2, 1, rows/2 + 1, ..."""
    return np.arange(rows).reshape(2, -1).T.ravel()


def _rope_tables(spec: Spec, weights: Weights) -> dict[Vector, NDArray[np.uint32] | NDArray[np.float32]]:
    def turns(vector: Vector, *tables: NDArray[np.float64]) -> NDArray[np.uint32]:
        """In 2**-32 turns a position, so that a kernel's multiplication wraps to the exact angle."""
        radians = np.concatenate([np.pad(table, (0, spec.unrotated_dims // 2)) for table in tables])
        wrapped = np.rint(radians / (2 * np.pi) * 2**32) % 2**32
        return np.pad(wrapped.astype(np.uint32), (0, vector.length - len(wrapped)))

    long = [spec.rope_frequencies(long=True)] if spec.rope_switch else []
    tables = {weights.rope: [spec.rope_frequencies(), *long]}
    if weights.sliding_rope:
        tables[weights.sliding_rope] = [spec.rope_frequencies(sliding=True)]
    return {vector: turns(vector, *frequencies) for vector, frequencies in tables.items()}

"""The record that describes a decoder. Everything after the checkpoint reader works from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

# GELU's tanh form is `x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x ** 3))`.
GELU_SLOPE, GELU_CUBIC = (8 / math.pi) ** 0.5, 0.044715
KV_CACHES = "f16", "q8"


@dataclass(frozen=True)
class Spec:
    """The fields with defaults are the ways in which a family departs from Llama."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    max_positions: int
    tied_embeddings: bool

    unrotated_dims: int = 0
    """The last dimensions of each head, which carry no position."""
    rope_factors: Sequence[float] = ()
    """What each rotary frequency is divided by."""
    rope_gain: float = 1.0
    """What the rotated dimensions are multiplied by."""
    rope_switch: int | None = None
    """A sequence longer than this is rotated with `long_rope_factors`, from its first token."""
    long_rope_factors: Sequence[float] = ()

    window: int | None = None
    """The keys that a token sees in a sliding layer, its own included."""
    sliding_layers: Sequence[int] = ()
    sliding_rope_theta: float | None = None
    """If set, sliding layers are rotated with this and no scaling."""

    qkv_bias: bool = False
    head_norms: bool = False
    """Whether each query and key head is normalised before it is rotated."""
    output_norms: bool = False
    """Whether attention and the MLP are normalised before they join the residual."""
    gelu: bool = False
    """Whether the gate is GELU in its tanh form, instead of SiLU."""
    embedding_scale: float = 1.0
    score_scale: float | None = None
    """In place of `head_dim ** -0.5`."""
    score_cap: float | None = None
    logit_cap: float | None = None

    joined_matrices: bool = False
    """Whether the checkpoint holds QKV as one matrix, and the gate and up matrices as another."""
    norm_offset: float = 0.0
    """What is added to the checkpoint's norm weights."""
    tokenizer_size: int | None = None
    """If set, the rows from here on only pad the vocabulary, and are never sampled."""
    kv_cache: str = KV_CACHES[0]
    """The user's choice, not the family's."""

    @property
    def rotated_dims(self) -> int:
        return self.head_dim - self.unrotated_dims

    def rope_frequencies(self, *, sliding: bool = False, long: bool = False) -> NDArray[np.float64]:
        """Radians a position, for each rotary pair."""
        exponents: NDArray[np.float64] = -np.arange(0, self.rotated_dims, 2) / self.rotated_dims
        if sliding and self.sliding_rope_theta:
            return self.sliding_rope_theta**exponents
        factors = np.array((self.long_rope_factors if long else self.rope_factors) or 1.0, np.float64)
        return self.rope_theta**exponents / factors

    def record(self) -> dict[str, Any]:
        """For the manifest, without the fields that are at their defaults."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

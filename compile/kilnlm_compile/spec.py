"""The record that describes a decoder. Everything after the checkpoint reader works from it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Spec:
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

    @property
    def rope_frequencies(self) -> NDArray[np.float64]:
        """Radians a position, for each rotary pair."""
        return self.rope_theta ** (-np.arange(0, self.head_dim, 2) / self.head_dim)

"""The host's side of sampling: what a request asks for, and its record in each step. The sampler itself is compiled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kilnlm.state import HostState


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Draw(NamedTuple):
    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens, with their log-probabilities."""


class Constraint(Protocol):
    def mask(self) -> NDArray[np.int32]:
        """Bit `i % 32` of word `i // 32` is set if token `i` may come next."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    """It ends after a stop id or `max_tokens` draws. Prompt and draws must fit the context."""

    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    stop_ids: Collection[int] = ()
    constraint: Constraint | None = None


class Sampler:
    """One request's. Only the constructor and `accept` may raise, which ends that request alone."""

    needs_last_token = False
    """Whether a step has to wait until the last one's draw has been accepted."""
    result_words = 1
    """How much of the `sampled` buffer a step has to read back, for each of its outputs."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._sampling, self._vocab_size = request.sampling, vocab_size

    def write(self, state: HostState, output: int) -> None:
        """Fill in an output's record, all but the index of its token."""
        sampling = self._sampling
        top_k = min(sampling.top_k, self._vocab_size)
        state.set_sampling(output, sampling.temperature, top_k, sampling.top_p, sampling.seed)

    def accept(self, sampled: NDArray[np.int32], output: int) -> Draw:
        return Draw(int(sampled[output]))

"""The host's side of sampling: what a request asks for, and its record in each step. The sampler itself is compiled."""

import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kilnlm import plan
from kilnlm.penalties import Entries
from kilnlm.state import HostState

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Sampling:
    """These defaults turn every stage off."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    tfs_z: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = -1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logprobs: bool = False
    top_logprobs: int = 0


class Draw(NamedTuple):
    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens, with their log-probabilities."""


class Constraint(Protocol):
    def mask(self) -> "NDArray[np.int32]":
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

    def __init__(self, request: Request, vocab_size: int) -> None:
        self._request, self._vocab_size, self._draws = request, vocab_size, 0
        self._sampling = sampling = request.sampling
        self.needs_last_token = request.constraint is not None
        """Whether a step has to wait until the last one's draw has been accepted."""
        self.takes_drafts = not (self.needs_last_token or sampling.mirostat)
        """Whether one step can draw at several positions."""
        self.result_words = plan.RESULT_WORDS if sampling.logprobs or sampling.mirostat else 1
        """How much of the `sampled` buffer a step has to read back, for each of its outputs."""
        self._record, self._mask = _record(sampling, vocab_size), self._next_mask()
        penalties = sampling.repetition_penalty - 1, sampling.frequency_penalty, sampling.presence_penalty
        self._penalised, self._entries = any(penalties) and sampling.repeat_last_n != 0, None
        if self._penalised or sampling.logit_bias:
            self._entries = Entries(request.prompt, sampling.logit_bias, self._window(len(request.prompt) - 1))

    def write(self, state: HostState, output: int, target: int | None = None) -> None:
        """Fill in the record of an output that names its token already. A `target` is reported in place of a draw."""
        record = state.output(output)
        record[plan.OUTPUT_TOKEN + 1 :] = self._record[plan.OUTPUT_TOKEN + 1 :]
        if target is not None:
            record[plan.OUTPUT_TARGET] = target + 1
        if self._mask is not None:
            record[plan.OUTPUT_MASK_AT] = state.add_list(self._mask)
        if self._entries:
            position = state.tokens[record[plan.OUTPUT_TOKEN], plan.TOKEN_POSITION]
            entries = self._entries.over(self._window(position))
            record[plan.OUTPUT_ENTRIES_AT] = state.add_list(entries)
            record[plan.OUTPUT_ENTRIES] = len(entries) // plan.ENTRY_WORDS
            record[plan.OUTPUT_OWN_USE] = self._penalised * (1 + (position >= len(self._request.prompt)))

    def write_draft(self, state: HostState, output: int, draft: Sequence[int]) -> None:
        """Fill in the outputs after this one, as if `draft` followed the draws so far. It leaves no trace here."""
        tokens = self._entries.tokens if self._entries else []
        known = len(tokens)
        tokens += draft
        for following in range(output + 1, output + 1 + len(draft)):
            self.write(state, following)
        if self._entries:
            self._entries.over(self._window(known - 1))
        del tokens[known:]

    def accept(self, sampled: memoryview, output: int) -> Draw:
        token, request, sampling = int(sampled[output]), self._request, self._sampling
        self._draws += 1
        if self._entries:
            self._entries.tokens.append(token)
        if request.constraint and self._draws < request.max_tokens and token not in request.stop_ids:
            request.constraint.accept(token)
            self._mask = self._next_mask()
        if self.result_words == 1:
            return Draw(token)
        details = sampled[plan.MAX_OUTPUTS + output * plan.DETAIL_WORDS :][: plan.DETAIL_WORDS]
        self._record[plan.OUTPUT_MU] = details[plan.DETAIL_MU]
        if not sampling.logprobs:
            return Draw(token)
        numbers = struct.unpack(f"{len(details)}f", details)
        total, ids = numbers[plan.DETAIL_LOG_TOTAL], details[plan.DETAIL_TOP_IDS :][: sampling.top_logprobs].tolist()
        top = [(each, numbers[plan.DETAIL_TOP_LOGITS + rank] - total) for rank, each in enumerate(ids)]
        return Draw(token, numbers[plan.DETAIL_LOGIT] - total, top)

    def _window(self, position: int) -> range:
        """The positions that the host counts. The device adds the output's own token, which may not be known here."""
        sampling = self._sampling
        if not self._penalised:
            return range(0)
        first = 0 if sampling.repetition_penalty != 1 else min(len(self._request.prompt), position)
        return range(
            max(first, position + 1 - sampling.repeat_last_n) if sampling.repeat_last_n > 0 else first, position
        )

    def _next_mask(self) -> memoryview | None:
        if self._request.constraint is None:
            return None
        size = 4 * -(-self._vocab_size // 32)
        return memoryview(self._request.constraint.mask().tobytes()[:size].ljust(size, b"\0")).cast("i")


def _record(s: Sampling, vocab_size: int) -> memoryview:
    """In the order of `plan.OUTPUT_...`. A `top_k` that keeps everything is off."""
    integers = 0, s.seed % 2**64, s.top_k * (s.top_k < vocab_size), s.mirostat, s.logprobs * (1 + s.top_logprobs)
    filters = s.temperature, s.tfs_z, s.typical_p, s.top_p, s.min_p
    penalties = s.repetition_penalty, s.frequency_penalty, s.presence_penalty
    mirostat = s.mirostat_tau, s.mirostat_eta, 2 * s.mirostat_tau
    record = memoryview(bytearray(4 * plan.OUTPUT_WORDS)).cast("i")
    struct.pack_into("<iQ3i11f", record, 0, *integers, *filters, *penalties, *mirostat)
    return record

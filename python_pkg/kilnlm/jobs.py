"""A sequence that the engine is working on, as its reader and the scheduler share it."""

from collections import deque
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING

from kilnlm.errors import KilnError
from kilnlm.kv_cache import Lease
from kilnlm.options import in_range
from kilnlm.plan import MAX_TOP_LOGPROBS
from kilnlm.sampling import Draw, Request, Sampler, Sampling
from kilnlm.state import HostState

if TYPE_CHECKING:
    from asyncio import Future

# A job that is this far ahead of its reader gives up its place until the reader has caught up.
MAX_UNREAD = 64


class Job:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        """While a draw has not been read back, the last of them is `-1 - n` for output `n` of its step."""
        self.lease: Lease | None = None
        self.follows: tuple[Job, int] | None = None
        """The job that it is waiting for, and how many tokens they share."""
        self.cached_tokens: int | None = None
        """How much of the prompt was in the cache, once that has been looked up."""
        self.unread = deque[Draw]()
        self.waiter: Future[None] | None = None
        self.ended = self.paused = self.woken = False
        self.error: Exception | None = None

    def is_ready(self) -> bool:
        return self.ended or bool(self.unread)

    def wants_steps(self) -> bool:
        self.paused = len(self.unread) >= (1 if self.paused else MAX_UNREAD)
        return not (self.ended or self.paused)

    def reusable(self) -> list[int]:
        """The tokens that need not be computed if the cache has them."""
        return []

    def outputs(self, start: int, end: int) -> range:
        """The positions whose logits it needs from a run of its tokens, which are the last of that run."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.error, self.ended = error, True


class Generation(Job):
    def __init__(self, request: Request, vocab_size: int) -> None:
        super().__init__(request.prompt)
        self.request, self.sampler = request, Sampler(request, vocab_size)
        self.longest = len(self.tokens) + request.max_tokens

    def reusable(self) -> list[int]:
        return self.tokens[:-1]

    def outputs(self, start: int, end: int) -> range:
        return range(len(self.tokens) - 1, end)

    def write(self, state: HostState, output: int, positions: range, draft: Sequence[int]) -> None:
        self.sampler.write(state, output)
        if draft:
            self.sampler.write_draft(state, output, draft)
        self.tokens.append(-1 - output)

    def accept(self, sampled: memoryview, output: int, positions: range, draft: Sequence[int]) -> int:
        """A draw after a drafted token counts only if that token was what the draw before it gave."""
        for count, position in enumerate(positions):
            draw = self.sampler.accept(sampled, output + count)
            self.tokens[position + 1 : position + 2] = [draw.token]
            self.unread.append(draw)
            if position + 2 == self.longest or draw.token in self.request.stop_ids:
                self.ended = True
            if self.ended or count == len(draft) or draw.token != draft[count]:
                break
        return count + 1


class Scoring(Job):
    """How likely the model finds each token after the first."""

    def __init__(self, tokens: Sequence[int], top: int, vocab_size: int) -> None:
        if not in_range(Integral, 0, MAX_TOP_LOGPROBS)(top):
            raise KilnError(f"top must be an integer from 0 to {MAX_TOP_LOGPROBS}, not {top!r}.")
        super().__init__(tokens[:-1])
        self.draws, self._targets, self.ended = list[Draw](), tokens[1:], not self.tokens
        self.sampler = Sampler(Request(tokens, Sampling(logprobs=True, top_logprobs=int(top)), 0), vocab_size)

    def reusable(self) -> list[int]:
        return self.tokens[: len(self.draws)]

    def outputs(self, start: int, end: int) -> range:
        return range(max(start, len(self.draws)), end)

    def write(self, state: HostState, output: int, positions: range, draft: Sequence[int]) -> None:
        for index, position in enumerate(positions, output):
            self.sampler.write(state, index, self._targets[position])

    def accept(self, sampled: memoryview, output: int, positions: range, draft: Sequence[int]) -> int:
        self.draws[positions.start :] = (self.sampler.accept(sampled, output + row) for row in range(len(positions)))
        if len(self.draws) == len(self._targets):
            self.ended = True
        return 0


class Logits(Job):
    """A row for each position after the first `skip`, computed afresh whatever the cache holds."""

    def __init__(self, tokens: Sequence[int], skip: int, vocab_size: int) -> None:
        import numpy as np

        super().__init__(tokens)
        self.skip, self.rows = skip, np.empty((len(tokens) - skip, vocab_size), np.float32)

    def outputs(self, start: int, end: int) -> range:
        return range(max(start, self.skip), end)

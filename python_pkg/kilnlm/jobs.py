"""A sequence that the engine is working on, as its reader and the scheduler share it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kilnlm.kv_cache import Lease
from kilnlm.sampling import Draw, Request, Sampler

if TYPE_CHECKING:
    from asyncio import Future

# A job that is this far ahead of its reader gives up its place until the reader has caught up.
MAX_UNREAD = 64


class Job:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens)
        """While a draw has not been read back, the last of them is `-1 - n` for output `n` of its step."""
        self.lease: Lease | None = None
        self.cached_tokens: int | None = None
        """How much of the prompt was in the cache, once that has been looked up."""
        self.unread = deque[Draw]()
        self.waiter: Future[None] | None = None
        self.ended = self.paused = False
        self.error: Exception | None = None

    def is_ready(self) -> bool:
        return self.ended or bool(self.unread)

    def wants_steps(self) -> bool:
        self.paused = len(self.unread) >= (1 if self.paused else MAX_UNREAD)
        return not (self.ended or self.paused)

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.error, self.ended = error, True


class Generation(Job):
    def __init__(self, request: Request, vocab_size: int) -> None:
        super().__init__(request.prompt)
        self.sampler = Sampler(request, vocab_size)
        self.longest = len(self.tokens) + request.max_tokens
        self._stop_ids = request.stop_ids

    def accept(self, sampled: NDArray[np.int32], output: int, position: int) -> None:
        draw = self.sampler.accept(sampled, output)
        self.tokens[position] = draw.token
        self.unread.append(draw)
        if position + 1 == self.longest or draw.token in self._stop_ids:
            self.ended = True


class Scoring(Job):
    """Hands over the logits of each position after the first `skip`, a few rows at a time."""

    def __init__(self, tokens: Sequence[int], skip: int, receive: Callable[[int, NDArray[np.float32]], None]) -> None:
        super().__init__(tokens)
        self.skip, self.receive = skip, receive

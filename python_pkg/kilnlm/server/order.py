"""What an endpoint makes of a request: some choices to generate, and the shapes to give them in."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from typing import Any, ClassVar

from kilnlm.model import Model
from kilnlm.reply import Chunk, Reply
from kilnlm.server.errors import Json
from kilnlm.server.parameters import Parameters
from kilnlm.stream import Stream

# As in the browser. Counting on by one would repeat the choices of the next seed.
SEED_STRIDE = 0x9E3779B97F4A7C15


class Choice(ABC):
    def __init__(self, index: int, prompt_tokens: int, stream: Stream | None) -> None:
        self.index, self.prompt_tokens = index, prompt_tokens
        self.stream = stream
        """None if no token is wanted."""

    @abstractmethod
    def opening(self) -> list[Json]:
        """The choice as it is in each of the events that come before any token."""

    @abstractmethod
    def deltas(self, chunk: Chunk) -> list[Json]:
        """The same for the events that carry a chunk."""

    @abstractmethod
    def whole(self, reply: Chunk) -> Json: ...


class Order(ABC):
    path: ClassVar[str]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, model: Model, body: Json) -> None:
        self.model, self.parameters = model, Parameters(body)
        self.size = self.parameters.n
        """How many choices there will be."""
        self.choices: list[Choice] = []

    @abstractmethod
    async def prepare(self) -> None:
        """Make the choices, or refuse. Each takes a call of its own on a thread, so a hang-up spares the later ones."""

    @abstractmethod
    async def score(self) -> None:
        """Whatever the model must work out before the first event."""

    async def streams(self, first: Reply) -> list[Stream]:
        """The choices of one prompt."""
        replies, seed = [first], first.request.sampling.seed
        for choice in range(1, self.parameters.n):
            replies.append(await asyncio.to_thread(first.reseeded, (seed + choice * SEED_STRIDE) % 2**53))
        return [Stream(self.model.engine, reply) for reply in replies]

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self.parameters.n]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        cached = sum(choice.stream.cached_tokens for choice in firsts if choice.stream)
        completion = sum(choice.stream.completion_tokens for choice in self.choices if choice.stream)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


async def together(coroutines: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Their results. The first to fail cancels the others, and its exception is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]

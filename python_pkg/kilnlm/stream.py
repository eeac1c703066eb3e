"""A reply as it is written, for `for` and `async for` alike."""

import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Self

from kilnlm.engine import Engine
from kilnlm.errors import KilnError
from kilnlm.jobs import MAX_UNREAD, Generation
from kilnlm.reply import Chunk, Reply, join_chunks

# Of a batch. More than a step holds, so that a place never stays empty.
OPEN_STREAMS = 64


class Stream:
    """It joins the engine's batch when it is first read, and leaves when it ends, is closed or is dropped."""

    def __init__(self, engine: Engine, reply: Reply) -> None:
        self.prompt_tokens, self.completion_tokens = len(reply.request.prompt), 0
        self._engine, self._reply = engine, reply
        self._job = Generation(reply.request, engine.vocab_size)
        self._leave: Callable[[], object] | None = None
        self._closed = False

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be computed."""
        return self._job.cached_tokens or 0

    def close(self) -> None:
        self._closed = True
        if self._leave:
            self._leave()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            if self._join():
                self._engine.work_until(self._job.is_ready)
            if not self._closed:
                return self._take()
        except BaseException:
            # As a generator would: an interrupted or cancelled reader rarely comes back.
            self.close()
            raise
        raise StopIteration

    async def __anext__(self) -> Chunk:
        for chunk in await self.ready(1):
            return chunk
        raise StopAsyncIteration

    async def ready(self, most: int = MAX_UNREAD) -> list[Chunk]:
        """The chunks that are waiting, once there is one. After the last there are none."""
        try:
            if self._join():
                await self._engine.wait_for(self._job)
            return self._take_ready(most)
        except BaseException:
            self.close()
            raise

    def _join(self) -> bool:
        if not self._closed and not self._leave:
            self._leave = weakref.finalize(self, self._engine.cancel, self._job)
            self._engine.start(self._job)
        return not self._closed

    def _take_ready(self, most: int) -> list[Chunk]:
        chunks = [] if self._closed else [self._take()]
        while len(chunks) < most and self._job.unread and not self._closed:
            chunks.append(self._take())
        return chunks

    def _take(self) -> Chunk:
        if not self._job.unread:
            raise self._job.error or KilnError("A stream can have only one reader at a time.")
        chunk = self._reply.push(self._job.unread.popleft())
        self.completion_tokens += 1
        if chunk.finish_reason:
            self.close()
        return chunk


def read_together(engine: Engine, streams: Iterable[Stream]) -> list[Chunk]:
    """The whole of each reply, in order. Streams are taken as there is room for them."""
    numbered, reading, replies = enumerate(streams), dict[Stream, tuple[int, list[Chunk]]](), dict[int, Chunk]()
    try:
        while True:
            for index, stream in islice(numbered, OPEN_STREAMS - len(reading)):
                if not isinstance(stream, Stream) or stream._engine is not engine or stream._leave or stream._closed:
                    raise KilnError("A batch takes streams from this model's `generate` or `chat`, new and each once.")
                reading[stream] = index, []
                stream._join()
            if not reading:
                return [replies[index] for index in range(len(replies))]
            engine.work_until(lambda: any(stream._job.is_ready() for stream in reading))
            for stream, (index, chunks) in list(reading.items()):
                if stream._job.is_ready():
                    chunks += stream._take_ready(MAX_UNREAD)
                if stream._closed:
                    replies[index] = join_chunks(chunks)
                    del reading[stream]
    finally:
        for stream in reading:
            stream.close()

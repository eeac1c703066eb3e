"""Carries each request from its arrival to its last byte, and ends it early if it has to."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kilnlm.errors import KilnError
from kilnlm.model import Model
from kilnlm.reply import Chunk, join_chunks
from kilnlm.server.body import read_body
from kilnlm.server.errors import ApiError, Json, encode, failure, invalid, refusal
from kilnlm.server.metrics import Metrics
from kilnlm.server.order import Choice, Order, together
from kilnlm.server.parameters import MAX_CHOICES

# nginx's status for a client that hung up. It shows only in the metrics.
HUNG_UP = 499
# A client that leaves its connection full for this long counts as one.
STALL_SECONDS = 60
# The last keeps nginx from holding events back.
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    """`max_queue` is the most choices that may be running or waiting."""

    def __init__(self, model: Model, max_queue: int) -> None:
        self.model, self.max_queue = model, max_queue
        self.name = model.artifact.manifest["name"]
        self.places: dict[Exchange, int] = {}
        self.metrics = Metrics(model.engine, lambda: sum(self.places.values()))

    def reserve(self, exchange: "Exchange", places: int) -> None:
        if places > (most := min(MAX_CHOICES, self.max_queue)):
            raise invalid("n", f"times the number of prompts is {places}, and may be at most {most}")
        self.places.pop(exchange, None)
        if sum(self.places.values()) + places > self.max_queue:
            raise ApiError(429, f"The queue of {self.max_queue} is full. Try again shortly.", "queue_full")
        self.places[exchange] = places

    def stop(self) -> None:
        for exchange in self.places:
            exchange.interrupt(ApiError(503, "The server is shutting down."))


class Endpoint:
    def __init__(self, service: Service, kind: type[Order]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._service, self._kind, Request(scope, receive), send).run()


class Exchange:
    def __init__(self, service: Service, kind: type[Order], request: Request, send: Send) -> None:
        self._service, self._kind, self._request, self._send = service, kind, request, send
        self._arrival = time.perf_counter()
        self._deadline = asyncio.timeout(None)
        self._interruption: ApiError | None = None
        self._in_stream = self._ending = False

    async def run(self) -> None:
        status = HUNG_UP
        try:
            # Before the body, so that a full queue is quick to say so and bodies cannot pile up.
            self._service.reserve(self, 1)
            async with self._deadline:
                await self._answer(await read_body(self._request))
            status = 200
        except ClientDisconnect:
            pass
        except Exception as cause:
            error = self._interruption or failure(cause)
            status = error.status
            with suppress(ClientDisconnect):
                await (self._end_events([encode(error.body)]) if self._in_stream else self._end(error.response()))
        finally:
            self._service.places.pop(self, None)
            self._service.metrics.count_request(self._kind.path, status, time.perf_counter() - self._arrival)

    def interrupt(self, reason: ApiError) -> None:
        if not self._ending:
            self._interruption, self._ending = reason, True
            self._deadline.reschedule(0)

    async def _answer(self, body: Json) -> None:
        watcher = asyncio.create_task(self._watch())
        try:
            order = await self._prepare(body)
            await order.score()
            await (self._answer_in_events(order) if order.parameters.streaming else self._answer_whole(order))
        finally:
            watcher.cancel()

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ApiError(HUNG_UP, "The client hung up."))

    async def _prepare(self, body: Json) -> Order:
        try:
            order = self._kind(self._service.model, body)
            self._service.reserve(self, order.size)
            await order.prepare()
        except KilnError as error:
            raise refusal(error, body) from None
        return order

    async def _answer_whole(self, order: Order) -> None:
        async def collect(choice: Choice) -> str:
            chunks = [chunk async for chunk in self._read(choice)]
            # Log-probabilities can make a choice megabytes long.
            return await asyncio.to_thread(lambda: encode(choice.whole(join_chunks(chunks))))

        choices = ",".join(await together(map(collect, order.choices)))
        start = _before_choices(self._head(order.whole_object) | {"usage": order.usage()})
        await self._end(Response(f"{start}{choices}]}}", media_type="application/json"))

    async def _answer_in_events(self, order: Order) -> None:
        head, include_usage = self._head(order.event_object), order.parameters.include_usage
        start = _before_choices(head | {"usage": None} if include_usage else head)

        async def relay(choice: Choice) -> None:
            async with aclosing(self._read(choice)) as chunks:
                async for chunk in chunks:
                    await self._write([f"{start}{encode(delta)}]}}" for delta in choice.deltas(chunk)])

        self._in_stream = True
        await self._send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS.copy()})
        for choice in order.choices:
            await self._write([f"{start}{encode(delta)}]}}" for delta in choice.opening()])
        await together(map(relay, order.choices))
        usage = [encode(head | {"choices": [], "usage": order.usage()})] if include_usage else []
        await self._end_events([*usage, "[DONE]"])

    async def _read(self, choice: Choice) -> AsyncGenerator[Chunk, None]:
        """Chunks that are ready together come as one."""
        if not (stream := choice.stream):
            yield Chunk("", [], "length")
            return
        try:
            chunks = await stream.ready()
            first_time, first_count = time.perf_counter(), stream.completion_tokens
            self._service.metrics.first_token.observe(first_time - self._arrival)
            while chunks:
                yield join_chunks(chunks)
                chunks = await stream.ready()
            if later := stream.completion_tokens - first_count:
                self._service.metrics.later_token.observe((time.perf_counter() - first_time) / later)
        finally:
            stream.close()

    def _head(self, kind: str) -> Json:
        name = f"{self._kind.id_prefix}-{secrets.token_hex(12)}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self._service.name}

    async def _write(self, events: list[str], more: bool = True) -> None:
        if text := "".join([f"data: {event}\n\n" for event in events]):
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            except TimeoutError:
                raise ClientDisconnect from None

    async def _end_events(self, events: list[str]) -> None:
        self._ending = True
        await self._write(events, more=False)

    async def _end(self, response: Response) -> None:
        self._ending = True
        await response(self._request.scope, self._request.receive, self._send)


def _before_choices(fields: Json) -> str:
    """An object's JSON, left open inside its list of choices."""
    return encode(fields)[:-1] + ',"choices":['

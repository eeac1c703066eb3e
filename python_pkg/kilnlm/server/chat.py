"""`/v1/chat/completions`."""

import asyncio

from kilnlm.model import Model
from kilnlm.reply import Chunk
from kilnlm.server.errors import Json, invalid
from kilnlm.server.order import Choice, Order
from kilnlm.stream import Stream


class ChatOrder(Order):
    path, id_prefix = "/chat/completions", "chatcmpl"
    whole_object, event_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, body: Json) -> None:
        super().__init__(model, body)
        options = self.parameters.options
        self._messages = options.pop("messages", None)
        if not isinstance(self._messages, list) or not self._messages:
            raise invalid("messages", "must be a list of at least one message")
        limit = options.pop("max_completion_tokens", None)
        if limit is not None and options.setdefault("max_tokens", limit) != limit:
            raise invalid("max_completion_tokens", "differs from max_tokens. Give one of them")

    async def prepare(self) -> None:
        options = self.parameters.options
        streams = await self.streams(await asyncio.to_thread(self.model.generator.chat_reply, self._messages, options))
        self.choices = [ChatChoice(index, each, bool(options.get("logprobs"))) for index, each in enumerate(streams)]

    async def score(self) -> None:
        """A chat's prompt is never scored."""


class ChatChoice(Choice):
    def __init__(self, index: int, stream: Stream, logprobs: bool) -> None:
        super().__init__(index, stream.prompt_tokens, stream)
        self._wants_logprobs = logprobs

    def opening(self) -> list[Json]:
        return [self._event({"role": "assistant", "content": ""})]

    def deltas(self, chunk: Chunk) -> list[Json]:
        delta: Json = {"content": chunk.text} if chunk.text else {}
        if chunk.tool_calls:
            delta["tool_calls"] = chunk.tool_calls
        events = [self._event(delta, self._logprobs(chunk))] if delta or chunk.logprobs else []
        # As OpenAI sends it: some clients read nothing else from the event that has a reason.
        return [*events, self._event({}, None, chunk.finish_reason)] if chunk.finish_reason else events

    def whole(self, reply: Chunk) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            calls = [{key: value for key, value in call.items() if key != "index"} for call in reply.tool_calls]
            message |= {"content": reply.text or None, "tool_calls": calls}
        logprobs = self._logprobs(reply)
        return {"index": self.index, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _event(self, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, chunk: Chunk) -> Json | None:
        return {"content": chunk.logprobs, "refusal": None} if self._wants_logprobs else None

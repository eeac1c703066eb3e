"""`/v1/completions`, which can also repeat and score its prompts."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kilnlm.model import Model
from kilnlm.plan import MAX_TOP_LOGPROBS
from kilnlm.reply import Chunk, Reply
from kilnlm.sampling import Draw
from kilnlm.server.errors import Json, invalid
from kilnlm.server.order import Choice, Order, together
from kilnlm.stream import Stream

# OpenAI's, for this endpoint alone.
DEFAULT_MAX_TOKENS = 16

Entry = Mapping[str, Any]
Columns = dict[str, list[Any]]
"""This endpoint's log-probabilities: four lists, with an item for each token."""


@dataclass
class Prompt:
    ids: list[int]
    text: str
    scores: Columns = field(default_factory=dict)


class CompletionOrder(Order):
    path, id_prefix = "/completions", "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, model: Model, body: Json) -> None:
        super().__init__(model, body)
        options = self.parameters.options
        options.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        given = options.pop("prompt", None)
        if not isinstance(given, str | list):
            raise invalid("prompt", "must be a string, a list of token ids, or a list of either")
        self._given = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        self._prompts: list[Prompt] = []
        self.size *= len(self._given)
        self._echo = self.parameters.take_flag("echo")
        self._top = self.parameters.take_count("logprobs", 0, MAX_TOP_LOGPROBS)
        if "top_logprobs" in options:
            raise invalid("top_logprobs", "is for chats. Here, logprobs gives the number")
        if self._top is not None:
            options |= {"logprobs": True, "top_logprobs": self._top}
            # Evaluation harnesses score with these settings, and drop the last entry: a stop token must have one too.
            if self._echo and options.get("max_tokens") == 1:
                options.setdefault("ignore_eos", True)

    async def prepare(self) -> None:
        for given in self._given:
            prompt, reply = await asyncio.to_thread(self._open, given)
            self._prompts.append(prompt)
            for stream in await self.streams(reply) if reply else [None] * self.parameters.n:
                self.choices.append(TextChoice(len(self.choices), prompt, stream, self._echo, self._top is not None))

    async def score(self) -> None:
        if self._echo and self._top is not None:
            await together(self._score(prompt, self._top) for prompt in self._prompts)

    def _open(self, given: Any) -> tuple[Prompt, Reply | None]:
        generator, tokenizer, options = self.model.generator, self.model.tokenizer, self.parameters.options
        ids = generator.check_ids(tokenizer.encode(given) if isinstance(given, str) else given)
        prompt = Prompt(ids, given if isinstance(given, str) else tokenizer.decode(ids))
        if type(limit := options["max_tokens"]) is not int or limit:
            return prompt, generator.reply(ids, options)
        generator.reply(ids[:1], options | {"max_tokens": 1})  # Only to check the other options.
        return prompt, None

    async def _score(self, prompt: Prompt, top: int) -> None:
        entries = [self.model.generator.describe(Draw(prompt.ids[0], 0.0))]
        entries += await self.model.score_async(prompt.ids, top)
        prompt.scores = await asyncio.to_thread(lambda: _columns(entries, _places(entries, prompt.text)))
        # Nothing predicts the first token.
        prompt.scores["token_logprobs"][0] = prompt.scores["top_logprobs"][0] = None


class TextChoice(Choice):
    def __init__(self, index: int, prompt: Prompt, stream: Stream | None, echo: bool, logprobs: bool) -> None:
        super().__init__(index, len(prompt.ids), stream)
        self._prompt, self._echo, self._wants_logprobs = prompt, echo, logprobs
        self._offset = len(prompt.text)

    def opening(self) -> list[Json]:
        return [self._shape(self._prompt.text, self._prompt.scores, None)] if self._echo else []

    def deltas(self, chunk: Chunk) -> list[Json]:
        wanted = chunk.text or chunk.logprobs or chunk.finish_reason
        return [self._shape(chunk.text, self._advance(chunk), chunk.finish_reason)] if wanted else []

    def whole(self, reply: Chunk) -> Json:
        columns = {name: self._prompt.scores.get(name, []) + items for name, items in self._advance(reply).items()}
        return self._shape(self._prompt.text + reply.text if self._echo else reply.text, columns, reply.finish_reason)

    def _advance(self, chunk: Chunk) -> Columns:
        if not self._wants_logprobs:
            return {}
        widths = (_characters(entry["bytes"]) for entry in chunk.logprobs)
        *offsets, self._offset = accumulate(widths, initial=self._offset)
        return _columns(chunk.logprobs, offsets)

    def _shape(self, text: str, columns: Columns, reason: str | None) -> Json:
        return {"index": self.index, "text": text, "logprobs": columns or None, "finish_reason": reason}


def _columns(entries: Sequence[Entry], offsets: list[int]) -> Columns:
    return {
        "tokens": list(map(_spelling, entries)),
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": list(map(_rivals, entries)),
        "text_offset": offsets,
    }


def _rivals(entry: Entry) -> dict[str, float]:
    """The likeliest tokens and the chosen one. Of two with one spelling, the likelier stays."""
    rivals: dict[str, float] = {}
    for each in *entry["top_logprobs"], entry:
        rivals.setdefault(_spelling(each), each["logprob"])
    return rivals


def _spelling(entry: Entry) -> str:
    try:
        return bytes(entry["bytes"]).decode() or str(entry["token"])
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])


def _places(entries: Sequence[Entry], text: str) -> list[int]:
    """Where each token starts in a prompt, which may lack a special token or a space that the tokenizer added."""
    data, at, offsets = text.encode(), 0, [0]
    for entry in entries[:-1]:
        piece, name = bytes(entry["bytes"]), entry["token"].encode()
        if not piece and data.startswith(name, at):
            piece = name
        elif not data.startswith(piece, at):
            piece = piece.removeprefix(b" ")
        at += len(piece)
        offsets.append(offsets[-1] + _characters(piece))
    return offsets


def _characters(data: Iterable[int]) -> int:
    """How many start in some bytes of UTF-8."""
    return sum(byte >> 6 != 0b10 for byte in data)

"""From a prompt and options to chunks of text."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from kilnlm.artifact import Manifest
from kilnlm.errors import KilnError
from kilnlm.options import in_range, resolve_options
from kilnlm.sampling import Draw, Request
from kilnlm.text import StopStrings, TextStream
from kilnlm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kilnlm.template import ChatTemplate, Message

TokenIds = Sequence[int] | NDArray[np.integer]


@dataclass(frozen=True)
class Chunk:
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
    return Chunk("".join(chunk.text for chunk in chunks), ids, chunks[-1].finish_reason if chunks else None)


class Reply:
    """Turns the draws for one request into chunks."""

    def __init__(self, request: Request, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self.request = request
        self._stream, self._stops, self._count = TextStream(tokenizer), StopStrings(stop_strings), 0

    def push(self, draw: Draw) -> Chunk:
        self._count += 1
        ended = draw.token in self.request.stop_ids
        text = "" if ended else self._stream.push(draw.token)
        last = ended or self._count == self.request.max_tokens
        text = self._stops.push(text + self._stream.finish() if last else text, last)
        if ended or self._stops.found:
            return Chunk(text, [], "stop")
        return Chunk(text, [draw.token], "length" if last else None)


class Generator:
    def __init__(self, manifest: Manifest, tokenizer_json: str, chat_template: str | None) -> None:
        self._manifest = manifest
        self._context_length = manifest["context_length"]
        self.tokenizer = Tokenizer(tokenizer_json, manifest["stop_token_ids"], self._context_length)
        self._chat_template = chat_template

    @cached_property
    def template(self) -> "ChatTemplate":
        if self._chat_template is None:
            raise KilnError("This model has no chat template, so it cannot chat. It can still continue a plain prompt.")
        from kilnlm.template import ChatTemplate  # Only chat pays for importing Jinja.

        return ChatTemplate(self._chat_template, self._manifest["special_tokens"], self.tokenizer)

    def check_ids(self, ids: TokenIds) -> list[int]:
        """The ids as a list, if they are in the vocabulary and fit the context."""
        if isinstance(ids, np.ndarray):
            ids = ids.tolist()
        if not isinstance(ids, list | tuple | range):
            raise KilnError(f"Expected a list of token ids, not {reprlib.repr(ids)}.")
        if not ids:
            raise KilnError("The prompt is empty.")
        if len(ids) > self._context_length:
            raise KilnError(f"The prompt has {len(ids)} tokens, but the model's context holds {self._context_length}.")
        highest = self._manifest["spec"]["vocab_size"] - 1
        is_token = in_range(Integral, 0, highest)
        for token_id in ids:
            if not is_token(token_id):
                raise KilnError(f"A token id must be an integer from 0 to {highest}, not {reprlib.repr(token_id)}.")
        return [int(token_id) for token_id in ids]

    def encode_prompt(self, text_or_ids: str | TokenIds) -> list[int]:
        """The ids of a prompt that leaves room for a reply."""
        ids = self.check_ids(self.tokenizer.encode(text_or_ids) if isinstance(text_or_ids, str) else text_or_ids)
        if len(ids) == self._context_length:
            raise KilnError(f"The prompt fills the model's context of {len(ids)} tokens, leaving no room for a reply.")
        return ids

    def reply(self, text_or_ids: str | TokenIds, options: Mapping[str, Any]) -> Reply:
        """Bad input fails here, not at the first chunk."""
        settings = resolve_options(options, self._manifest["sampling"])
        prompt = self.encode_prompt(text_or_ids)
        limit = min(settings.max_tokens, self._context_length - len(prompt))
        request = Request(
            prompt, settings.sampling, limit, [] if settings.ignore_eos else self._manifest["stop_token_ids"]
        )
        return Reply(request, self.tokenizer, [] if settings.ignore_eos else self._manifest.get("stop_strings", []))

    def chat_reply(self, messages: Sequence["Message"], options: Mapping[str, Any]) -> Reply:
        return self.reply(self.template.encode(messages), options)

    def describe(self, draw: Draw) -> dict[str, Any]:
        top = [{"id": token, "logprob": logprob} for token, logprob in draw.top]
        return {"id": draw.token, "logprob": draw.logprob, "top_logprobs": top}

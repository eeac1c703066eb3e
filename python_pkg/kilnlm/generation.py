"""From a prompt and options to chunks of text, over any source of token ids."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from kilnlm.artifact import Manifest
from kilnlm.engine import Sampling
from kilnlm.errors import KilnError
from kilnlm.options import Settings, in_range, resolve_options
from kilnlm.text import StopStrings, TextStream
from kilnlm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kilnlm.template import ChatTemplate

TokenIds = Sequence[int] | NDArray[np.integer]


@dataclass(frozen=True)
class Chunk:
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None


class TokenSource(Protocol):
    def generate(self, prompt: Sequence[int], sampling: Sampling, max_tokens: int) -> Iterator[int]:
        """Yield exactly `max_tokens` ids."""


class Generator:
    def __init__(self, manifest: Manifest, tokenizer_json: str, chat_template: str | None, source: TokenSource) -> None:
        self._manifest = manifest
        self._context_length = manifest["context_length"]
        self._tokenizer = Tokenizer(tokenizer_json, manifest["stop_token_ids"], self._context_length)
        self._chat_template = chat_template
        self._source = source

    @cached_property
    def template(self) -> "ChatTemplate":
        if self._chat_template is None:
            raise KilnError("This model has no chat template, so it cannot chat. It can still continue a plain prompt.")
        from kilnlm.template import ChatTemplate  # Only chat pays for importing Jinja.

        return ChatTemplate(self._chat_template, self._manifest["special_tokens"], self._tokenizer)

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
        ids = self.check_ids(self._tokenizer.encode(text_or_ids) if isinstance(text_or_ids, str) else text_or_ids)
        if len(ids) == self._context_length:
            raise KilnError(f"The prompt fills the model's context of {len(ids)} tokens, leaving no room for a reply.")
        return ids

    def generate(self, text_or_ids: str | TokenIds, options: Mapping[str, Any]) -> Iterator[Chunk]:
        """Bad input fails here, not at the first chunk."""
        settings = resolve_options(options, self._manifest["sampling"])
        return self._chunks(self.encode_prompt(text_or_ids), settings)

    def _chunks(self, prompt: list[int], settings: Settings) -> Iterator[Chunk]:
        limit = min(settings.max_tokens, self._context_length - len(prompt))
        stop_ids = [] if settings.ignore_eos else self._manifest["stop_token_ids"]
        stream = TextStream(self._tokenizer)
        stops = StopStrings([] if settings.ignore_eos else self._manifest.get("stop_strings", []))
        for count, token_id in enumerate(self._source.generate(prompt, settings.sampling, limit), 1):
            ended = token_id in stop_ids
            text = "" if ended else stream.push(token_id)
            last = ended or count == limit
            text = stops.push(text + stream.finish() if last else text, last)
            if ended or stops.found:
                yield Chunk(text, [], "stop")
                return
            yield Chunk(text, [token_id], "length" if last else None)

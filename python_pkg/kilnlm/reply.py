"""Turns one request's draws into chunks of text and tool calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kilnlm.sampling import Draw, Request
from kilnlm.structured.calls import MARKERS, CallParser, ToolCall
from kilnlm.text import StopStrings, TextStream
from kilnlm.tokenizer import Tokenizer
from kilnlm.vocabulary import Logprobs, Vocabulary

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Chunk:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    # Each call comes whole, in one chunk: only its end shows that it is a call and not text.
    tool_calls: list[ToolCall] = field(default_factory=list)


def join_chunks(chunks: Iterable[Chunk]) -> Chunk:
    """The whole reply."""
    chunks = list(chunks)
    return Chunk(
        "".join(chunk.text for chunk in chunks),
        [token_id for chunk in chunks for token_id in chunk.token_ids],
        chunks[-1].finish_reason if chunks else None,
        [entry for chunk in chunks for entry in chunk.logprobs],
        [call for chunk in chunks for call in chunk.tool_calls],
    )


class Reply:
    """Push each of the request's draws, until a chunk has a `finish_reason`. That may be before the last draw."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        parser: CallParser | None,
        continues_text: bool,
        reseeded: Callable[[int], "Reply"],
    ) -> None:
        self.request = request
        self.reseeded = reseeded
        """Gives a fresh reply to the same prompt and options, with another seed."""
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._stream = TextStream(tokenizer, vocabulary.word if continues_text else ())
        self._stops = StopStrings(stops)
        self._parser = parser
        self._shows_markers = bool(parser or request.constraint)
        self._left = request.max_tokens

    def push(self, draw: Draw) -> Chunk:
        self._left -= 1
        ended = draw.token in self.request.stop_ids
        last = ended or not self._left
        text = "" if ended else self._decode(draw.token)
        text = self._stops.push(text + self._stream.finish() if last else text, last)
        stopped = ended or self._stops.found
        reason: FinishReason | None = "stop" if stopped else "length" if last else None
        calls: list[ToolCall] = []
        if self._parser:
            text, calls = self._parser.push(text, reason is not None)
            if self._parser.done or (stopped and self._parser.count):
                reason = "tool_calls"
        kept = [] if stopped else [draw]
        logprobs = [self._vocabulary.describe(draw) for draw in kept if draw.logprob is not None]
        return Chunk(text, [draw.token for draw in kept], reason, logprobs, calls)

    def _decode(self, token_id: int) -> str:
        """Some models mark their calls with special tokens, which would otherwise leave no text."""
        if not self._shows_markers or self._tokenizer.name(token_id) not in MARKERS:
            return self._stream.push(token_id)
        text, self._stream = self._stream.finish(), TextStream(self._tokenizer, self._vocabulary.word)
        return text + self._tokenizer.name(token_id)

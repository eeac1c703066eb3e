"""Streams a reply to stdout, and times it."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kilnlm.cli.terminal import show

if TYPE_CHECKING:
    from kilnlm.model import Chunk


class Reply:
    """Made just before the request. It keeps what arrived even if the stream is interrupted."""

    def __init__(self) -> None:
        self.text = ""
        self.tokens = 0
        self.finish_reason: str | None = None
        self._start = self._first = self._last = time.perf_counter()

    def stream(self, chunks: Iterable["Chunk"]) -> None:
        for chunk in chunks:
            if chunk.token_ids:
                self._last = time.perf_counter()
                if not self.tokens:
                    self._first = self._last
            self.tokens += len(chunk.token_ids)
            self.text += chunk.text
            self.finish_reason = chunk.finish_reason
            show(chunk.text, end="")
        show("")

    def filled_context(self, max_tokens: int | None) -> bool:
        return self.finish_reason == "length" and self.tokens != max_tokens

    def timings(self) -> str:
        parts = [f"{self.tokens} token{'' if self.tokens == 1 else 's'}"]
        if self.tokens:
            parts.append(f"time to first token {1000 * (self._first - self._start):.0f} ms")
        if self._last > self._first:
            gap = (self._last - self._first) / (self.tokens - 1)
            parts += [f"time between tokens {1000 * gap:.1f} ms", f"{1 / gap:.1f} tokens/s"]
        return ", ".join(parts)

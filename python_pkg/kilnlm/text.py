"""Turns a stream of token ids into pieces of text that join to the decoding of all the ids at once."""

from collections.abc import Sequence

from kilnlm.tokenizer import Tokenizer

# A character is at most four bytes, so it reaches back at most four tokens.
_CONTEXT_TOKENS = 4
_REPLACEMENT = "\ufffd"


class TextStream:
    """Decodes each token behind the few before it, so that the cost of a token does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []
        self._pending: list[int] = []

    def push(self, token_id: int) -> str:
        """The text that this token settles, which may be none."""
        if not self._tokenizer.has_text(token_id):
            return ""
        self._pending.append(token_id)
        # One bad byte turns a whole run of fallback bytes into U+FFFD, so a run is settled only by its end.
        if self._tokenizer.is_fallback_byte(token_id):
            return ""
        # A last U+FFFD may be a character whose other bytes are still to come.
        text = self._unsent().removesuffix(_REPLACEMENT)
        self._context = (self._context + self._pending)[-_CONTEXT_TOKENS:]
        self._pending = []
        return text

    def finish(self) -> str:
        """The text that was held back. Call it once, after the last token."""
        return self._unsent()

    def _unsent(self) -> str:
        sent = self._tokenizer.decode(self._context).removesuffix(_REPLACEMENT)
        return self._tokenizer.decode(self._context + self._pending)[len(sent) :]


class StopStrings:
    """Lets text through up to the first stop string, and holds back an ending that may grow into one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, piece: str, last: bool) -> str:
        text = self._held + piece
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.found = bool(starts)
        if not self.found and not last:
            starts = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)]
        end = min(starts, default=len(text))
        self._held = text[end:]
        return text[:end]

"""Turns a stream of token ids into pieces of text that join to the decoding of all the ids at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kilnlm.tokenizer import Tokenizer

# A character is at most four bytes, so it reaches back at most four tokens.
_CONTEXT_TOKENS = 4
_REPLACEMENT = "\ufffd"


class TextStream:
    """Decodes each token behind the few before it, so that the cost of a token does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = list(after)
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
    """Lets text through up to the stop string that ends first, and holds back an ending that may grow into one.

    It is Aho and Corasick's automaton, so a character costs the same however many and long the strings are.
    A state is the longest ending of the text that starts some stop string.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._held = ""
        self._state = self._root = _State(0)
        for stop in stops:
            state = self._root
            for character in stop:
                state = state.next.setdefault(character, _State(state.length + 1))
            state.stop_length = len(stop)
        queue = [self._root]
        for state in queue:
            for character, longer in state.next.items():
                longer.shorter = self._step(state.shorter, character)
                longer.stop_length = longer.stop_length or longer.shorter.stop_length
                queue.append(longer)

    def push(self, piece: str, last: bool) -> str:
        if not self._root.next:
            return piece
        text = self._held + piece
        for end, character in enumerate(piece, len(self._held) + 1):
            self._state = self._step(self._state, character)
            if self._state.stop_length:
                self.found = True
                return text[: end - self._state.stop_length]
        end = len(text) - (0 if last else self._state.length)
        self._held = text[end:]
        return text[:end]

    def _step(self, state: "_State | None", character: str) -> "_State":
        while state and character not in state.next:
            state = state.shorter
        return state.next[character] if state else self._root


@dataclass(slots=True)
class _State:
    length: int
    next: dict[str, "_State"] = field(default_factory=dict)
    shorter: "_State | None" = None
    stop_length: int = 0

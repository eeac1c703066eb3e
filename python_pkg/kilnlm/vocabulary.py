"""The exact bytes of each token, which need not be whole characters."""

from functools import cached_property
from typing import TypedDict

from kilnlm.sampling import Draw
from kilnlm.tokenizer import Tokenizer

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_UNPRINTABLE)}
# OpenAI's stand-in for minus infinity, which JSON lacks.
_LEAST_LOGPROB = -9999.0


class Candidate(TypedDict):
    id: int
    token: str
    bytes: list[int]
    logprob: float


class Logprobs(Candidate):
    top_logprobs: list[Candidate]


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def bytes_of(self, token_id: int) -> bytes:
        """What the token adds to a text: nothing, if it is special."""
        name = self._tokenizer.name(token_id)
        if not self._tokenizer.has_text(token_id):
            return b""
        if self._byte_level:
            return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else name.encode()
        if self._tokenizer.is_fallback_byte(token_id):
            return bytes.fromhex(name[3:5])
        return name.replace("▁", " ").encode()

    def describe(self, draw: Draw) -> Logprobs:
        """OpenAI's log-probabilities of a token and its rivals, each with its id too."""
        assert draw.logprob is not None
        return {**self._candidate(draw.token, draw.logprob), "top_logprobs": [self._candidate(*at) for at in draw.top]}

    @cached_property
    def word(self) -> list[int]:
        """Some ordinary text, behind which a token keeps the space that it would lose at the start of a text."""
        return self._tokenizer.encode("a")[-1:]

    def _candidate(self, token_id: int, logprob: float) -> Candidate:
        data = self.bytes_of(token_id)
        token = data.decode(errors="replace") or self._tokenizer.name(token_id)
        return {"id": token_id, "token": token, "bytes": list(data), "logprob": max(logprob, _LEAST_LOGPROB)}

    @cached_property
    def _byte_level(self) -> bool:
        return any("Ġ" in self._tokenizer.name(token_id) for token_id in self._tokenizer.encode("a a"))

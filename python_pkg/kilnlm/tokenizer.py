"""Text to token ids and back."""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import hexdigits

import tokenizers

from kilnlm.errors import ContextLengthError, KilnError

# Far more than real text has, so that a text over the limit can be refused without the time to encode it.
_MAX_CHARACTERS_PER_TOKEN = 32
# Text this short is quick to encode, and earns an error that counts its tokens.
_SHORT_TEXT = 1 << 15


class Tokenizer:
    def __init__(self, source: str | bytes, stop_token_ids: Sequence[int], context_length: int) -> None:
        """`source` is the content of a `tokenizer.json`."""
        try:
            self.library = tokenizers.Tokenizer.from_buffer(source.encode() if isinstance(source, str) else source)
        except Exception as error:  # The library raises nothing narrower.
            raise KilnError(f"The model's tokenizer is damaged: {error}") from error
        self.max_characters = max(_SHORT_TEXT, _MAX_CHARACTERS_PER_TOKEN * context_length)
        self._context_length = context_length
        added = self.library.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self._byte_ids = {self.library.token_to_id(f"<0x{high}{low}>") for high in hexdigits for low in hexdigits}
        self.controls: set[str] = {
            token.content for token_id, token in added.items() if token.special or token_id in stop_token_ids
        }
        # What the tokenizer puts in front of a text: its BOS, or nothing.
        bare = self.library.encode("a", add_special_tokens=False).ids
        self.bos = list(takewhile(lambda token_id: token_id not in bare, self.library.encode("a").ids))

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with one BOS if the model uses one. Control tokens in the text count as tokens."""
        self.check(text)
        return self.with_bos(encode_text(self.library, text))

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.library.decode(ids)
        return text

    def has_text(self, token_id: int) -> bool:
        """False for a special token, and for the spare ids with which models pad their vocabulary."""
        return token_id not in self._special_ids and self.name(token_id) != ""

    def special_ids(self, names: Sequence[str]) -> list[int]:
        """The special tokens among these. They give no text, so they can stop a reply only by their ids."""
        return [self.added_ids[name] for name in names if self.added_ids.get(name) in self._special_ids]

    def is_fallback_byte(self, token_id: int) -> bool:
        return token_id in self._byte_ids

    def name(self, token_id: int) -> str:
        """As the vocabulary spells it. Empty for a spare id."""
        return self.library.id_to_token(token_id) or ""

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if not ids or ids[: len(self.bos)] == self.bos else self.bos + ids

    def check(self, text: str) -> None:
        self.check_length(len(text))
        if re.search("[\ud800-\udfff]", text):
            raise KilnError("The prompt is not valid Unicode: it holds a lone surrogate.")

    def check_length(self, characters: int) -> None:
        if characters > self.max_characters:
            context = self._context_length
            raise ContextLengthError(f"The prompt is far longer than the model's context of {context} tokens.")


def encode_text(library: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this lets other threads run meanwhile, and works out no offsets.
    ids: list[int] = library.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids

"""Text to token ids and back, with control over which text may become a control token."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import tokenizers

from kilnlm.errors import KilnError

# Far more than real text has, so that a text over the limit can be refused without the time to encode it.
_MAX_CHARACTERS_PER_TOKEN = 32
# Text this short is quick to encode, and earns an error that counts its tokens.
_SHORT_TEXT = 1 << 15
# Random, so that no message holds it, and all digits, so that a template's filters leave it as it is.
_TAG = str(int.from_bytes(os.urandom(16)))
_ESCAPED = re.compile(rf"{_TAG}:(\d+);")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    def __init__(self, tokenizer_json: str, stop_token_ids: Sequence[int], context_length: int) -> None:
        try:
            self._library = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # The library raises nothing narrower.
            raise KilnError(f"The model's tokenizer is damaged: {error}") from error
        self._json = tokenizer_json
        self._context_length = context_length
        added = self._library.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self._controls: dict[str, int] = {
            token.content: token_id for token_id, token in added.items() if token.special or token_id in stop_token_ids
        }
        # What the tokenizer puts in front of a text: its BOS, or nothing.
        bare = _ids(self._library, "a")
        self._bos = list(takewhile(lambda token_id: token_id not in bare, self._library.encode("a").ids))

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, with one BOS if the model uses one. Control tokens in the text count as tokens."""
        self._check(text)
        return self._with_bos(_ids(self._library, text))

    def escape(self, text: str) -> str:
        """Swap the control tokens in a text for placeholders, which `encode_escaped` reads as plain characters."""
        return self._control_pattern.sub(lambda match: f"{_TAG}:{self._controls[match[0]]};", text)

    def encode_escaped(self, text: str) -> list[int]:
        """As `encode`, except that only the control tokens spelled out in the text count as tokens."""
        self._check(text)
        if _TAG not in text and not self._normalizing_adds_controls(text):
            return self._with_bos(_ids(self._library, text))
        aliased = self._control_pattern.sub(lambda match: _TAG + match[0], text)
        unescaped = _ESCAPED.sub(lambda match: self._name(int(match[1])), aliased)
        ids = _ids(self._aliased, unescaped)
        unknown = getattr(self._library.model, "unk_token", None)
        for name in map(self._aliased.id_to_token, ids):
            if name in self._controls and name != unknown:
                raise KilnError(f"A message holds {name}, which this tokenizer can read only as a control token.")
        # The library numbers added tokens afresh, so the two tokenizers agree only on their names.
        original = {
            token_id: self._added_ids[token.content.removeprefix(_TAG)]
            for token_id, token in self._aliased.get_added_tokens_decoder().items()
        }
        return self._with_bos([original.get(token_id, token_id) for token_id in ids])

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._library.decode(ids)
        return text

    def has_text(self, token_id: int) -> bool:
        """False for a special token, and for the spare ids with which models pad their vocabulary."""
        return token_id not in self._special_ids and self._name(token_id) != ""

    def is_fallback_byte(self, token_id: int) -> bool:
        return _BYTE_TOKEN.fullmatch(self._name(token_id)) is not None

    def _name(self, token_id: int) -> str:
        return self._library.id_to_token(token_id) or ""

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _aliased(self) -> tokenizers.Tokenizer:
        """The same tokenizer with its control tokens renamed, so that their usual names are ordinary text.

        Encoding the pieces between control tokens apart would not do: the spaces that a piece gains or loses
        depend on its neighbours.
        """
        description = json.loads(self._json)
        for token in description["added_tokens"]:
            if token["content"] in self._controls:
                token.update(content=_TAG + token["content"], normalized=False)
        return tokenizers.Tokenizer.from_str(json.dumps(description))

    def _normalizing_adds_controls(self, text: str) -> bool:
        """Whether a look-alike, such as a name in full-width letters, would turn into a control token."""
        normalizer, find = self._library.normalizer, self._control_pattern.findall
        return normalizer is not None and find(normalizer.normalize_str(text)) != find(text)

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if not ids or ids[: len(self._bos)] == self._bos else self._bos + ids

    def _check(self, text: str) -> None:
        if len(text) > max(_SHORT_TEXT, _MAX_CHARACTERS_PER_TOKEN * self._context_length):
            raise KilnError(f"The prompt is far longer than the model's context of {self._context_length} tokens.")
        if re.search("[\ud800-\udfff]", text):
            raise KilnError("The prompt is not valid Unicode: it holds a lone surrogate.")


def _ids(library: tokenizers.Tokenizer, text: str) -> list[int]:
    ids: list[int] = library.encode(text, add_special_tokens=False).ids
    return ids

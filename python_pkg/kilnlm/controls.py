"""Keeps track of who wrote each control token of a prompt.

A mark goes in front of each one in the template, and passes through rendering with it. Only names with that mark become
tokens, so it does not matter how a template cuts or joins the text of messages.
"""

import os
import re
from collections.abc import Iterable
from functools import cached_property

import tokenizers

from kilnlm.errors import KilnError
from kilnlm.tokenizer import Tokenizer, encode_text

# Random, so that no message holds it, and all digits, so that a template's filters leave it as it is.
_TAG = str(int.from_bytes(os.urandom(16)))
_TOKEN, _TEXT = _TAG + "1", _TAG + "0"
_MARKS = re.compile(_TAG + "[01]")
# Some tokenizers do not mark these as special, even where they open a turn.
_BARRED = re.compile(r"<[|\uff5c].+>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Controls:
    def __init__(self, tokenizer: Tokenizer, templates: str) -> None:
        self._tokenizer = tokenizer
        controls = tokenizer.controls.union(filter(_BARRED.fullmatch, tokenizer.added_ids))
        # Tokens such as `<think>` are not special, because the model writes them, but they steer it all the same.
        plain = tokenizer.added_ids.keys() - controls
        self._tags = {name for name in plain if _BRACKETED.fullmatch(name) and name in templates}
        self._names = self._tags | controls
        self._pattern = re.compile(_any_of(self._names))

    def trust(self, text: str) -> str:
        """Mark every control token that has no mark yet as a token."""
        return self._pattern.sub(lambda found: found[0] if _is_marked(found) else _TOKEN + found[0], text)

    def escape(self, text: str, from_model: bool = False) -> str:
        """Mark every control token as text, except for the tags in what the model wrote."""
        tags = self._tags if from_model else ()
        return self._pattern.sub(lambda found: (_TOKEN if found[0] in tags else _TEXT) + found[0], text)

    def unmarked(self, text: str) -> list[str]:
        """The control tokens that were put together from pieces."""
        return [found[0] for found in self._pattern.finditer(text) if not _is_marked(found)]

    def pieces(self, text: str) -> list[str]:
        """Whole control tokens, and single characters between them."""
        return re.findall(f"(?s){self._pattern.pattern}|.", text)

    def encode(self, marked: str) -> list[int]:
        """The ids of a rendered prompt, with one BOS if the model uses one."""
        tokenizer = self._tokenizer
        if tokenizer.bos:
            bos = _TOKEN + tokenizer.name(tokenizer.bos[0])
            marked = re.sub(rf"^(\s*{re.escape(bos)})+", lambda _: bos, marked)
        text = remove_marks(marked)
        tokenizer.check(text)
        if self.trust(text) == marked and self._normalizing_keeps_controls(marked):
            return tokenizer.with_bos(encode_text(tokenizer.library, text))
        # A template that changes a name leaves its mark behind.
        aliases = re.sub(f"{_TEXT}|{_TOKEN}(?!{self._pattern.pattern})", "", marked)
        ids = encode_text(self._aliased, aliases)
        unknown = getattr(tokenizer.library.model, "unk_token", None)
        for name in map(self._aliased.id_to_token, ids):
            if name in tokenizer.controls and name != unknown:
                raise KilnError(f"A message holds {name}, which this tokenizer can read only as a control token.")
        return tokenizer.with_bos([self._original_ids.get(token_id, token_id) for token_id in ids])

    @cached_property
    def _aliased(self) -> tokenizers.Tokenizer:
        """The same tokenizer with the mark as a part of each name, so that the bare names are ordinary text.

        Encoding the pieces between control tokens apart would not do: the spaces that a piece gains or loses
        depend on its neighbours.
        """
        original = self._tokenizer.library
        aliased = tokenizers.Tokenizer(original.model)
        aliased.normalizer, aliased.pre_tokenizer = original.normalizer, original.pre_tokenizer
        aliased.add_tokens([self._alias(token) for _, token in sorted(original.get_added_tokens_decoder().items())])
        return aliased

    def _alias(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if token.content not in self._names:
            return token
        flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "special")}
        return tokenizers.AddedToken(_TOKEN + token.content, normalized=False, **flags)

    @cached_property
    def _original_ids(self) -> dict[int, int]:
        """The library numbers added tokens afresh, so the two tokenizers agree only on their names."""
        added = self._aliased.get_added_tokens_decoder().items()
        return {token_id: self._tokenizer.added_ids[remove_marks(token.content)] for token_id, token in added}

    def _normalizing_keeps_controls(self, marked: str) -> bool:
        """False if a look-alike, such as a name in full-width letters, would turn into a control token."""
        normalizer, find = self._tokenizer.library.normalizer, self._pattern.findall
        normalized = normalizer.normalize_str(marked) if normalizer else marked
        return find(normalized) == find(marked) and not self.unmarked(normalized)


def remove_marks(text: str) -> str:
    return _MARKS.sub("", text)


def _is_marked(found: re.Match[str]) -> bool:
    return found.string.endswith((_TOKEN, _TEXT), 0, found.start())


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"

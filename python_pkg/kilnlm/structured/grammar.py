"""Holds a reply to its shape, through llguidance."""

import json
import re
from collections.abc import Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from kilnlm.errors import KilnError
from kilnlm.structured.calls import MARKERS, CallFormat
from kilnlm.structured.schema import MAX_PARTS, Schema, refuse
from kilnlm.structured.shape import Shape
from kilnlm.tokenizer import Tokenizer
from kilnlm.vocabulary import Vocabulary

# Where whitespace is free, small models write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Each optional property takes four items of a row.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=5 * MAX_PARTS, verbose_errors=False)


class Grammars:
    """A model's vocabulary as llguidance wants it, which takes up to a second to build."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, size: int, stop_ids: Sequence[int]) -> None:
        if not stop_ids:
            raise KilnError("This model has no stop token, so it cannot end a reply that is held to a schema.")
        source = _TokenSource(tokenizer, vocabulary, size, stop_ids)
        self._library = llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=list(stop_ids))
        self._words = (size + 31) // 32
        # SentencePiece starts a reply with a space, which decoding drops.
        self._space = '" "?' if tokenizer.decode(source(b" a")) == "a" else ""

    def constraint(self, shape: Shape, form: CallFormat) -> "Grammar":
        matcher = self._matcher(_lark(shape, form, self._space))
        if matcher.is_error():
            schemas = {f"The schema of the tool '{name}'": schema for name, schema in shape.arguments.items()}
            for where, schema in (schemas | {"The schema of response_format": shape.answer or {}}).items():
                if (alone := self._matcher(f"start: {_json(schema)}")).is_error():
                    refuse(where, _reason(alone))
            refuse("This set of schemas", _reason(matcher))
        return Grammar(matcher, self._words)

    def _matcher(self, lark: str) -> llguidance.LLMatcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        return llguidance.LLMatcher(self._library, grammar, log_level=0, limits=_LIMITS)


class Grammar:
    """One reply's `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher, words: int) -> None:
        self._matcher = matcher
        self._words = words

    def mask(self) -> NDArray[np.int32]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words)
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            refuse("The schema", _reason(self._matcher))


class _TokenSource:
    """What `llguidance.TokenizerWrapper` reads. Markers count as text here, as they do for the reader of calls."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, size: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stop_ids[0]
        self.tokens = [
            name.encode() if (name := tokenizer.name(token_id)) in MARKERS else vocabulary.bytes_of(token_id)
            for token_id in range(size)
        ]
        self.special_token_ids = list(stop_ids)
        for token_id in stop_ids:
            self.tokens[token_id] = b"<stop>"
        self._single = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens of some text that the grammar forces, in the middle of a reply."""
        # What a tokenizer puts in front of a text goes in front of the NUL.
        ids = self._tokenizer.library.encode("\0" + data.decode(), add_special_tokens=False).ids
        start, length = len(ids), 0
        while start and length < len(data):
            start -= 1
            length += len(self.tokens[ids[start]])
        if b"".join(self.tokens[token_id] for token_id in ids[start:]) == data:
            return ids[start:]
        return [self._single[byte] for byte in data if byte in self._single]


def _lark(shape: Shape, form: CallFormat, space: str) -> str:
    rules = {"answer": f"{space} {_json(shape.answer)}"} if shape.answer is not None and not shape.must_call else {}
    if shape.arguments:
        for index, (name, schema) in enumerate(shape.arguments.items()):
            rules[f"call_{index}"] = _text(f'"{name}", "{form.key}": ') + f" {_json(schema)}"
        calls = " | ".join(f"call_{index}" for index in range(len(shape.arguments)))
        rules["call"] = _text('{"name": ') + f' ({calls}) "}}"'
        more = "" if shape.single_call or form.bare else f"({_text(form.between)} call)*"
        rules["calls"] = f"{_text(form.lead)} call {more} {_text(form.close)}"
    marker = _text(form.marker)
    if not shape.may_be_prose:
        marked = f"{space} {marker}{'?' * form.bare} calls" if shape.arguments else ""
        rules["start"] = " | ".join(filter(None, [marked, "answer" * ("answer" in rules)]))
    elif form.bare:
        rules["PROSE"] = r"/([^ \t\r\n{<]|<[^|])(?s:.*)/"
        rules["start"] = rf"/[ \t\r\n]{{1,2}}/? (PROSE? | {marker}? calls)"
    else:
        rules |= {"PROSE": "/(?s:.*)/", "opening[lazy]": f"PROSE {marker}", "start": "PROSE | opening calls"}
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def _text(text: str) -> str:
    return json.dumps(text) if text else ""


def _reason(matcher: llguidance.LLMatcher) -> str:
    """llguidance's message, without the grammar that it quotes."""
    message = re.split(r"\n +\d+ \| |\n<non-verbose", matcher.get_error())[0]
    if "coerce_one_of" in message:
        return "'oneOf' has schemas that may overlap; use 'anyOf'"
    message = re.sub(r"(?s)regex parse error:.*\nerror:", "'pattern' is not supported:", message)
    return " ".join(message.rpartition("failed to compile JSON schema: ")[2].split())[:300].rstrip(".")

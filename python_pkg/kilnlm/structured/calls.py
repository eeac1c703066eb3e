"""The ways in which models write tool calls, and a reader that picks the calls out of streamed text."""

import json
import os
import string
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypedDict


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `marker lead CALL between CALL ... close`, where a CALL is a JSON object."""

    marker: str
    lead: str
    between: str
    close: str
    key: str = "arguments"
    # A bare call is the whole reply, needs no marker, and is the only one.
    bare: bool = False


HERMES = CallFormat("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = CallFormat("<|python_tag|>", "", "", "", "parameters", bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", "[", ", ", "]")
MISTRAL_SPACED = CallFormat("[TOOL_CALLS]", " [", ", ", "]")
_END_MARKER = "</tool_call>"
MARKERS = {HERMES.marker, LLAMA.marker, MISTRAL.marker, _END_MARKER}

_SPACE = " \t\r\n"
_OUTSIDE_STRINGS = _SPACE + '{}[]:,"0123456789+-.Eaeflnrstu'


class Function(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    index: int
    id: str
    type: Literal["function"]
    function: Function


class CallParser:
    """Holds back what may be a call. If it is not a whole call of a known tool, all of it goes out as text."""

    def __init__(self, form: CallFormat, names: Collection[str], single: bool) -> None:
        self.count = 0
        self._form = form
        self._names = names
        self._single = single
        self._state: Literal["start", "text", "lead", "body", "tail"] = "start"
        self._held: list[str] = []
        self._partial_marker = ""
        self._in_list = False
        self._scanner = _ObjectScanner()
        self._text: list[str] = []
        self._calls: list[ToolCall] = []

    @property
    def done(self) -> bool:
        return self._single and self.count > 0

    def push(self, piece: str, last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the calls that this piece settles."""
        self._text, self._calls = [], []
        self._read(piece)
        if last or self.done:
            self._release()
            self._text.append(self._partial_marker)
        return "".join(self._text), self._calls

    def _read(self, piece: str) -> None:
        for character in piece:
            if self._state == "body":
                self._read_body(character)
            elif not self._read_marker(character):
                self._read_other(character)

    def _read_marker(self, character: str) -> bool:
        closed = self._state == "lead" or (self._state == "text" and self._form.bare) or self.done
        marker = _END_MARKER if self._state == "tail" else "" if closed else self._form.marker
        seen, self._partial_marker = self._partial_marker + character, ""
        if seen == marker:
            if self._state != "tail":
                self._held.append(marker)
                self._state, self._in_list = "lead", False
        elif marker.startswith(seen):
            self._partial_marker = seen
        elif seen == character:
            return False
        elif self._state == "text":
            self._text.append(seen[0])
            self._read(seen[1:])
        else:
            self._release()
            self._read(seen)
        return True

    def _read_other(self, character: str) -> None:
        state = self._state
        if state == "text":
            self._text.append(character)
        elif state == "tail" and (character in _SPACE or (self._in_list and character == "]")):
            self._in_list &= character != "]"
        elif state == "tail" and self._in_list and character == "," and not self.done:
            self._held.append(character)
            self._state = "lead"
        elif character in _SPACE or (state == "lead" and not self._in_list and character == "["):
            self._held.append(character)
            self._in_list |= character == "["
        elif character == "{" and (state == "lead" or (state == "start" and self._form.bare)):
            self._state, self._scanner = "body", _ObjectScanner()
            self._read_body(character)
        else:
            self._release()
            self._read(character)

    def _read_body(self, character: str) -> None:
        if not self._scanner.take(character):
            self._release()
            self._read(character)
            return
        self._held.append(character)
        if self._scanner.depth:
            return
        function = self._function()
        if function is None:
            self._release()
            return
        # Mistral's templates take no other kind of id.
        letters = string.ascii_letters + string.digits
        call_id = "".join(letters[byte % len(letters)] for byte in os.urandom(9))
        self._calls.append({"index": self.count, "id": call_id, "type": "function", "function": function})
        self.count += 1
        self._state, self._held = "tail", []

    def _function(self) -> Function | None:
        source = "".join(self._held[-self._scanner.length :])
        try:
            call = json.loads(source)
        except (ValueError, RecursionError):
            return None
        name, inner = call.get("name"), self._scanner.inner
        given = [key for key in call if key not in ("name", "id", "type")]
        if not isinstance(name, str) or name not in self._names:
            return None
        if not given and not inner:
            return {"name": name, "arguments": "{}"}
        if given not in (["arguments"], ["parameters"]) or not isinstance(call[given[0]], dict) or len(inner) != 2:
            return None
        # As the model wrote them: parsing would round their numbers.
        return {"name": name, "arguments": source[inner[0] : inner[1] + 1]}

    def _release(self) -> None:
        self._text += self._held
        self._state, self._held = "text", []


class _ObjectScanner:
    """Finds where a JSON object ends, and where the objects and arrays directly inside it start and end."""

    def __init__(self) -> None:
        self.length = self.depth = 0
        self.inner: list[int] = []
        self._in_string = self._escaped = False

    def take(self, character: str) -> bool:
        """False at a character that JSON cannot have there, so that an unclosed object does not swallow the rest."""
        if self._in_string:
            if character < " ":
                return False
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character not in _OUTSIDE_STRINGS:
            return False
        else:
            self._in_string = character == '"'
            before = self.depth
            self.depth += (character in "{[") - (character in "}]")
            if before + self.depth == 3:
                self.inner.append(self.length)
        self.length += 1
        return True

"""Turns chat messages into a prompt through the model's own Jinja template."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from kilnlm import probes
from kilnlm.controls import Controls, remove_marks
from kilnlm.dialect import compile_template
from kilnlm.errors import ContextLengthError, KilnError
from kilnlm.messages import MAX_MESSAGES, Message, check_messages, join_system, map_strings
from kilnlm.tokenizer import Tokenizer, encode_text

__all__ = ["ChatTemplate", "Message", "Templates", "check_messages"]

Templates = str | Mapping[str, str]
"""One template, or several by name."""
Tools = Sequence[Mapping[str, Any]] | None
Variables = Mapping[str, Any] | None

# About what a template adds to each message.
_FRAME_TOKENS = 4


class ChatTemplate:
    def __init__(self, templates: Templates, special_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._sources = sources = {"default": templates} if isinstance(templates, str) else templates
        self._special_tokens = special_tokens
        self._tokenizer = tokenizer
        usual = sources.get("default", "") + sources.get("tool_use", "")
        self._controls = controls = Controls(tokenizer, usual)
        self._compiled = cache(lambda name: compile_template(sources[name], special_tokens, controls.trust))
        self._keeps_system = cache(self._probe_system)
        # Of the conversation that was last fitted, so that a turn encodes only what is new and what it keeps.
        self._sizes: dict[str, int] = {}
        self.family = probes.family_of(usual)

    @property
    def takes_system(self) -> bool:
        return self._keeps_system(False, False)

    @cached_property
    def takes_tools(self) -> bool:
        return probes.shows(self._run, probes.sample(["user"]), {"tools": probes.tools(probes.WORD)})

    def render(self, messages: Sequence[Message], tools: Tools = None, variables: Variables = None) -> str:
        """The prompt as text, up to where the assistant's reply starts."""
        return remove_marks(self._marked(check_messages(messages), tools, variables))

    def encode(self, messages: Sequence[Message], tools: Tools = None, variables: Variables = None) -> list[int]:
        """The prompt's token ids. Nothing in the arguments becomes a control token."""
        checked = check_messages(messages)
        ids = self._ids(checked, tools, variables)
        if (tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in checked)) and not self.takes_tools:
            raise KilnError("The chat template has no place for tools, their calls or their results.")
        return ids

    def prefix(self, role: str, after: str | None = None) -> str:
        """What the template writes before a message's content. `after` is the role before it, if there is one."""
        return self._seam(probes.lead(after, role))[1]

    def suffix(self, role: str, after: str | None = None) -> str:
        return self._seam([*probes.lead(after, role), "assistant" if role in ("user", "tool") else "user"])[0]

    def fit(
        self, messages: Sequence[Message], room: int, tools: Tools = None, variables: Variables = None
    ) -> list[Message]:
        """The system messages and the latest turns whose prompt has at most `room` tokens. The last turn always stays.

        A turn starts at a user's message, so a call goes with its results. Cuts lie about half the room apart, counted
        from the start, so that a growing conversation keeps its cut, and its cached prefix, for many turns.
        """
        checked = check_messages(messages, math.inf)
        if not isinstance(room, int | float) or not room > 0:
            raise KilnError("room must be a number of tokens above 0.")
        system = [turn["role"] == "system" for turn in checked]

        def kept(start: int, source: Sequence[Message]) -> list[Message]:
            return [turn for index, turn in enumerate(source) if index >= start or system[index]]

        def fits(turns: list[Message]) -> bool:
            with suppress(ContextLengthError):
                return len(turns) <= MAX_MESSAGES and len(self._ids(turns, tools, variables)) <= room
            return False

        cuts, start, total = self._cuts(checked, room, tools)
        if total <= room and fits(checked):
            return list(messages)
        while cuts and fits(kept(cuts[-1], checked)):
            start = cuts.pop()
        return kept(start, messages)

    def _cuts(self, turns: list[Message], room: float, tools: Tools) -> tuple[list[int], int, int]:
        """Where a conversation may start, where its last turn does, and about how many tokens it has."""
        known, sizes = self._sizes, dict[str, int]()

        def size(content: str, data: Tools) -> int:
            text = content + (json.dumps(data, ensure_ascii=False, separators=(",", ":")) if data else "")
            sizes[text] = known.get(text) or self._size(text)
            return sizes[text]

        fixed = size(turns[0]["content"] if turns[0]["role"] == "system" else "", map_strings(tools, str, "tools"))
        cuts, last, total, at_cut = [0], 0, fixed, fixed
        for index, turn in enumerate(turns):
            if turn["role"] == "user":
                last = index
                if total - at_cut > (room - fixed) / 2:
                    cuts.append(index)
                    at_cut = total
            total += 0 if turn["role"] == "system" else size(turn["content"], turn.get("tool_calls"))
        self._sizes = sizes
        return cuts, last, total

    def _size(self, text: str) -> int:
        """About how many tokens a message takes."""
        self._tokenizer.check(text := text[: self._tokenizer.max_characters])
        return len(encode_text(self._tokenizer.library, text)) + _FRAME_TOKENS

    def _ids(self, messages: list[Message], tools: Tools, variables: Variables) -> list[int]:
        return self._controls.encode(self._marked(messages, tools, variables))

    def _marked(self, messages: list[Message], tools: Tools, variables: Variables) -> str:
        controls, size = self._controls, 0

        def escape(text: str, from_model: bool = False) -> str:
            nonlocal size
            self._tokenizer.check_length(size := size + len(text))
            return controls.escape(text, from_model)

        given = self._variables(tools, variables, escape)
        messages = self._place_system([_escape_message(turn, escape) for turn in messages], bool(tools))
        text = self._run(messages, given)
        if assembled := controls.unmarked(text):
            # They are the template's own, such as `"<|" + role + "|>"`, if it also makes them with no text to go on.
            switches = {name: value for name, value in given.items() if not value or isinstance(value, int | float)}
            shapes = list(map(probes.outline, messages))
            own = controls.unmarked(self._run(shapes, switches | {"tools": probes.tools() if tools else None}))
            if own and own != assembled:
                raise KilnError("The chat template would make a control token out of text in these messages.")
            return controls.trust(text) if own else text
        return text

    def _variables(self, tools: Tools, variables: Variables, escape: Callable[[str], str]) -> dict[str, Any]:
        if not isinstance(tools, list | tuple | None) or not all(isinstance(tool, Mapping) for tool in tools or ()):
            raise KilnError("tools must be a list of objects.")
        if not isinstance(variables, Mapping | None):
            raise KilnError("chat_template_kwargs must be an object.")
        for name in variables or ():
            if name in ("messages", "tools", *self._special_tokens):
                raise KilnError(f"chat_template_kwargs cannot set {name}.")
        given: dict[str, Any] = map_strings(variables or {}, escape, "chat_template_kwargs")
        return given | {"tools": map_strings(tools or None, escape, "tools")}

    def _place_system(self, messages: list[Message], with_tools: bool) -> list[Message]:
        roles = [turn["role"] for turn in messages]
        if "system" in roles and not self._keeps_system(with_tools, False):
            return join_system(messages, 0)
        if "system" in roles[1:] and not self._keeps_system(with_tools, True):
            return join_system(messages, int(roles[0] == "system"))
        return messages

    def _probe_system(self, with_tools: bool, later: bool) -> bool:
        messages = probes.sample(["user", "assistant"] * later + ["system", "user"])
        return probes.shows(self._run, messages, {"tools": probes.tools() if with_tools else None})

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables["tools"] and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise KilnError(f"The model has no default chat template. Choose from {', '.join(sorted(self._sources))}.")
        try:
            return self._compiled(name)(messages, variables)
        except KilnError as error:
            raise KilnError(remove_marks(str(error))) from error

    def _seam(self, roles: list[str]) -> tuple[str, str]:
        def render(messages: list[Message]) -> str:
            return self.render(messages, None, {"add_generation_prompt": False})

        return probes.seam(render, self._controls.pieces, roles)


def _escape_message(message: Message, escape: Callable[..., str]) -> Message:
    spoken = ("content", "reasoning_content") if message["role"] == "assistant" else ()
    return {
        # The arguments of calls have had their depth checked, and lie three levels down.
        key: escape(value, True) if key in spoken else map_strings(value, escape, "messages", -3)
        for key, value in message.items()
    }

"""Tells a model of its tools and of earlier calls: through its own template if that can, and else as plain text."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kilnlm.errors import KilnError
from kilnlm.messages import Message
from kilnlm.structured.calls import HERMES, LLAMA, MISTRAL, MISTRAL_SPACED, CallFormat

if TYPE_CHECKING:
    from kilnlm.template import ChatTemplate

Tools = list[dict[str, Any]]

_INSTRUCTIONS = """You can call these functions:
{}

To call one, reply with its name and arguments in this form:
<tool_call>
{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}
</tool_call>"""
# Without this, SmolLM2 repeats the result or the call.
_AFTER_RESULTS = "Use this result to answer my question in your own words."
_PROBE_TOOLS = [{"type": "function", "function": {"name": "f", "description": "TOOL_PROBE"}}]
_PROBE: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "tool_calls": [{"id": "000000000", "function": {"name": "f", "arguments": {}}}]},
    {"role": "tool", "tool_call_id": "000000000", "content": "RESULT_PROBE"},
]


def native_format(template: "ChatTemplate", tools: Tools) -> CallFormat | None:
    """How the template writes a call, if in a known way, and if it can list these tools: Hermes's fails on a null."""
    try:
        text = template.render(_PROBE, tools and complete_tools(_PROBE_TOOLS) + tools)
    except KilnError:
        return None
    if "RESULT_PROBE" not in text or (tools and "TOOL_PROBE" not in text):
        return None
    for form in (HERMES, MISTRAL, MISTRAL_SPACED, LLAMA):
        if ("" if form.bare else form.marker + form.lead) + f'{{"name": "f", "{form.key}": {{}}' in text:
            return form
    return None


def complete_tools(tools: Tools) -> Tools:
    """Hermes's template fails on a tool that leaves out what OpenAI lets it."""
    completed = []
    for tool in tools:
        function = {name: value for name, value in tool["function"].items() if name != "strict"}
        function.setdefault("description", "")
        function["parameters"] = dict(function.get("parameters", {"type": "object"}))
        function["parameters"].setdefault("properties", {})
        completed.append({**tool, "function": function})
    return completed


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits. Others get a number, the same on every turn."""
    numbers: dict[str, str] = {}

    def short(call_id: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", call_id)
        return call_id if fits else numbers.setdefault(call_id, f"call{len(numbers):05}")

    def shorten(message: Message) -> Message:
        if "tool_calls" in message:
            return {
                **message,
                "tool_calls": [{**call, "id": short(call.get("id", ""))} for call in message["tool_calls"]],
            }
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))} if _is_result(message) else message

    return list(map(shorten, messages))


def as_plain_text(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The conversation in the roles that every template has, with calls as Hermes writes them."""
    turns: list[tuple[str, list[str]]] = []
    for index, message in enumerate(messages):
        parts = [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", []):
            parts.append(HERMES.marker + HERMES.lead + _json(call["function"]) + HERMES.close)
        if _is_result(message):
            parts = [f"Function result: {message['content']}"]
            if index + 1 == len(messages) or messages[index + 1]["role"] == "assistant":
                parts.append(_AFTER_RESULTS)
        role = "user" if _is_result(message) else message["role"]
        # Some templates insist that the user and the assistant take turns.
        if role == "user" and index and _is_result(messages[index - 1]):
            turns[-1][1].extend(parts)
        else:
            turns.append((role, parts))
    if tools:
        system = turns.pop(0)[1] if turns[0][0] == "system" else []
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        turns.insert(0, ("system", [*system, "\n" * bool(system) + _INSTRUCTIONS.format(listed)]))
    return [{"role": role, "content": "\n".join(parts)} for role, parts in turns]


def has_calls(messages: Sequence[Message]) -> bool:
    return any(_is_result(message) or "tool_calls" in message for message in messages)


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

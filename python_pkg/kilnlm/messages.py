"""Checks OpenAI's messages, and puts them in the form that chat templates are written for."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kilnlm.errors import KilnError

Message = Mapping[str, Any]

# Templates build control tokens out of the role, and drop or mislabel roles that they do not know.
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 4096
MAX_DEPTH = 64
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
# OpenAI's clients add these to a reply, which programs then send back whole.
_ECHOED_FIELDS = ("annotations", "parsed")


def check_messages(messages: object, most: float = MAX_MESSAGES) -> list[Message]:
    """Each content becomes a string, each call's arguments an object, and the developer's role the system's."""
    if not isinstance(messages, list | tuple) or not messages:
        raise KilnError("messages must be a list of at least one message.")
    if len(messages) > most:
        raise KilnError(f"There are {len(messages)} messages, and the limit is {most}.")
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def map_strings(value: object, change: Callable[[str], str], where: str, depth: int = 0) -> Any:
    """A copy of a JSON value with each string and key changed. Nothing but JSON gets through to a template."""
    if depth > MAX_DEPTH:
        raise KilnError(f"{where} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [map_strings(item, change, where, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {change(key): map_strings(item, change, where, depth + 1) for key, item in value.items()}
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise KilnError(f"{where} must hold only JSON values.")


def join_system(messages: Sequence[Message], start: int) -> list[Message]:
    """Each system message from `start` on joins the next user turn, or else the end of the conversation."""
    joined, waiting = list(messages[:start]), []
    for message in messages[start:]:
        if message["role"] == "system":
            waiting += [message["content"]] if message["content"] else []
        elif message["role"] == "user":
            joined.append({**message, "content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            joined.append(message)
    if waiting or not joined:
        last = [joined.pop()["content"]] if joined and joined[-1]["role"] == "user" else []
        joined.append({"role": "user", "content": "\n\n".join(last + waiting)})
    return joined


def _check_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise KilnError(f"{where} must have a role, one of {', '.join(ROLES)}.")
    role, content = message["role"], message.get("content")
    text = "" if content is None and role == "assistant" else _text(content, where)
    checked: dict[str, Any] = {"role": "system" if role == "developer" else role, "content": text}
    for key, value in message.items():
        if value is None or key in ("role", "content", *_ECHOED_FIELDS):
            continue
        if key in _TEXT_FIELDS and isinstance(value, str):
            checked[key] = value
        elif key == "tool_calls" and role == "assistant" and isinstance(value, list | tuple):
            # Templates take the key itself to mean that there is a call.
            if value:
                checked[key] = [_check_call(call, f"{where}.{key}[{index}]") for index, call in enumerate(value)]
        else:
            raise KilnError(f"{where} has '{key}', which is unknown for its role or of the wrong type.")
    return checked


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "".join(part["text"] for part in content)
    raise KilnError(f"{where} must have a string or a list of text parts as its content.")


def _check_call(call: Any, where: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise KilnError(f"{where} must have a function with a name.")
    if not isinstance(call_id := call.get("id"), str | None):
        raise KilnError(f"{where}.id must be a string.")
    arguments = function.get("arguments")
    try:
        if isinstance(arguments, str | None):
            arguments = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise KilnError(f"{where} must have a JSON object as its arguments.")
    called = {"name": function["name"], "arguments": map_strings(arguments, str, where)}
    return ({} if call_id is None else {"id": call_id}) | {"type": "function", "function": called}

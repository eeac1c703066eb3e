"""Checks `response_format` and the options for tools, and says what a reply may be."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kilnlm.errors import KilnError
from kilnlm.structured.schema import Schema, enforceable
from kilnlm.structured.values import plain_copy

OPTIONS = ("response_format", "tools", "tool_choice", "parallel_tool_calls")
MAX_TOOLS = 128

_ANY_OBJECT: Schema = {"type": "object"}


@dataclass(frozen=True)
class Shape:
    # What the prompt tells the model of.
    tools: list[dict[str, Any]]
    # The tools that may be called, each with the schema that its arguments are held to.
    arguments: dict[str, Schema]
    must_call: bool
    single_call: bool
    # What a reply that is not a call is held to.
    answer: Schema | None
    needs_grammar: bool

    @property
    def may_be_prose(self) -> bool:
        return not self.must_call and self.answer is None


def read_shape(options: Mapping[str, Any]) -> Shape:
    answer = _answer(options.get("response_format"))
    tools = _tools(options.get("tools"))
    choice, parallel = options.get("tool_choice"), options.get("parallel_tool_calls")
    _check_flag(parallel, "parallel_tool_calls")
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    named = choice not in (None, "none", "auto", "required")
    if named:
        if not isinstance(choice, dict):
            raise KilnError("tool_choice must be none, auto, required or an object that names a function.")
        name = _function_of(choice, "tool_choice", ["name"])["name"]
        if name not in functions:
            raise KilnError(f"tool_choice names '{name}', which is not among the tools.")
        functions = {name: functions[name]}
    elif choice == "required" and not tools:
        raise KilnError("tool_choice is required, but there are no tools.")
    elif choice == "none":
        tools, functions = [], {}
    must_call = named or choice == "required"
    held = {name: _arguments(function) for name, function in functions.items() if must_call or function.get("strict")}
    arguments = dict.fromkeys(functions, _ANY_OBJECT) | held
    return Shape(tools, arguments, must_call, named or parallel is False, answer, bool(held) or answer is not None)


def _answer(form: Any) -> Schema | None:
    if form is None:
        return None
    kind = form.get("type") if isinstance(form, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise KilnError("response_format must be an object whose type is text, json_object or json_schema.")
    _fields(form, "response_format", ["type", "json_schema"] if kind == "json_schema" else ["type"])
    if kind != "json_schema":
        return _ANY_OBJECT if kind == "json_object" else None
    where = "response_format.json_schema"
    schema = _fields(form.get("json_schema"), where, ["name", "description", "schema", "strict"]).get("schema")
    if not isinstance(schema, dict):
        raise KilnError(f"{where}.schema must be an object.")
    return enforceable(schema, "The schema of response_format")


def _tools(tools: Any) -> list[dict[str, Any]]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise KilnError(f"tools must be a list of at most {MAX_TOOLS} tools.")
    checked: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        function = _function_of(plain_copy(tool, where), where, ["name", "description", "parameters", "strict"])
        _check_flag(function.get("strict"), f"{where}.function.strict")
        if not isinstance(function.get("description", ""), str):
            raise KilnError(f"{where}.function.description must be a string.")
        parameters = function.get("parameters", {})
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise KilnError(f"{where}.function.parameters must be the schema of an object.")
        if function["name"] in checked:
            raise KilnError(f"Two tools are named '{function['name']}'.")
        checked[function["name"]] = {"type": "function", "function": function}
    return list(checked.values())


def _arguments(function: dict[str, Any]) -> Schema:
    parameters = _ANY_OBJECT | function.get("parameters", {"properties": {}})
    if parameters.get("properties") == {} and not parameters.get("required"):
        parameters.setdefault("additionalProperties", False)
    return enforceable(parameters, f"The schema of the tool '{function['name']}'")


def _function_of(value: Any, where: str, allowed: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict) or value.get("type") != "function":
        raise KilnError(f"{where} must be an object whose type is function.")
    function = _fields(_fields(value, where, ["type", "function"]).get("function"), f"{where}.function", allowed)
    name = function.get("name")
    # Templates write the name into JSON as it is.
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII):
        raise KilnError(f"{where}.function.name must be 1 to 128 letters, digits, '_', '-' or '.'.")
    return function


def _fields(value: Any, where: str, allowed: Collection[str]) -> dict[str, Any]:
    """The members of an object that are not null."""
    if not isinstance(value, dict):
        raise KilnError(f"{where} must be an object.")
    given = {name: member for name, member in value.items() if member is not None}
    for name in given:
        if name not in allowed:
            raise KilnError(f"{where} has {reprlib.repr(name)}, but takes only {', '.join(allowed)}.")
    return given


def _check_flag(value: object, where: str) -> None:
    if not isinstance(value, bool | None):
        raise KilnError(f"{where} must be true or false.")

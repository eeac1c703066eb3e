"""Jinja as transformers sets it up, which model authors write for, with limits on what a template may use up."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kilnlm.errors import KilnError
from kilnlm.messages import Message

# A pass of a loop is one step.
MAX_STEPS = 2_000_000
CALL_STEPS = 10
MAX_SIZE = 1 << 26
_MAX_NUMBER_BITS = 1024
_steps = ContextVar("steps", default=0)


def compile_template(
    source: str, special_tokens: Mapping[str, str], mark: Callable[[str], str] = str
) -> Callable[..., str]:
    """A function of the messages and further variables. `mark` changes each text that is the template's own."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters |= {"tojson": _to_json, "_counted": _counted, "_bounded": _bounded}
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    tokens = {name: mark(token) for name, token in special_tokens.items()}
    try:
        template = environment.from_string(_instrument(environment.parse(source), mark), helpers | tokens)
    except (TemplateError, SyntaxError, RecursionError) as error:
        raise KilnError(f"The chat template is not valid: {error}") from error

    def render(messages: Sequence[Message], variables: Mapping[str, Any] = {}) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        _steps.set(0)
        pieces, size = [], 0
        try:
            for piece in template.generate({**usual, **variables, "messages": messages}):
                pieces.append(piece)
                _check_size(size := size + len(piece))
        except Exception as error:  # A template is a program, and can fail in any way that Python can.
            raise KilnError(f"The chat template refused these messages: {error}") from error
        return "".join(pieces)

    return render


def _instrument(tree: nodes.Template, mark: Callable[[str], str]) -> nodes.Template:
    for node in list(tree.find_all((nodes.TemplateData, nodes.Const, nodes.For, nodes.Assign))):
        if isinstance(node, nodes.TemplateData):
            node.data = mark(node.data)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = mark(node.value)
        elif isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Assign):
            node.node = nodes.Filter(node.node, "_bounded", [], [], None, None, lineno=node.lineno)
    return tree


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(CALL_STEPS)
        return _bounded(super().call(context, function, *map(_bounded, args), **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check_size(bits, _MAX_NUMBER_BITS)
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_size(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _counted(items: Iterable[object]) -> Iterable[object]:
    sized = items if isinstance(items, Sized) else list(items)
    _spend(len(sized))
    return sized


def _spend(steps: int) -> None:
    _steps.set(spent := _steps.get() + steps)
    if spent > MAX_STEPS:
        _refuse("it takes too many steps")


def _bounded(value: object) -> object:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(size: int, most: int = MAX_SIZE) -> None:
    if size > most:
        _refuse("it makes too large a value")


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)

"""Turns chat messages into a prompt through the model's own Jinja template."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kilnlm.errors import KilnError
from kilnlm.tokenizer import Tokenizer

Message = Mapping[str, str]

# Templates build control tokens out of the role, and drop or mislabel roles that they do not know.
ROLES = ("system", "user", "assistant")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._render = compile_template(source, special_tokens)
        self._tokenizer = tokenizer

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt as text, up to where the assistant's reply starts."""
        return self._render(_check_messages(messages))

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt's token ids. Text in a message never becomes a control token."""
        escaped = [{**turn, "content": self._tokenizer.escape(turn["content"])} for turn in _check_messages(messages)]
        return self._tokenizer.encode_escaped(self._render(escaped))


def compile_template(source: str, special_tokens: Mapping[str, str]) -> Callable[[Sequence[Message]], str]:
    # The dialect that transformers defines, which model authors write for.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    try:
        template = environment.from_string(source, helpers | dict(special_tokens))
    except TemplateError as error:
        raise KilnError(f"The model's chat template is not valid: {error}") from error

    def render(messages: Sequence[Message]) -> str:
        try:
            return template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # A template is a program, and can fail in any way that Python can.
            raise KilnError(f"The chat template refused these messages: {error}") from error

    return render


def _check_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise KilnError("messages must be a list of at least one message.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise KilnError(f"messages[{index}] must have a role, one of {', '.join(ROLES)}.")
        if not isinstance(message.get("content"), str):
            raise KilnError(f"messages[{index}] must have a string as its content.")
        for key, value in message.items():
            if key not in ("role", "content") and value is not None:
                raise KilnError(f"messages[{index}] has '{key}', but a message takes only role and content.")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)

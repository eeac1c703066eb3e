"""`kilnlm chat`: a conversation in the terminal."""

import argparse
import math
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from kilnlm.cli import arguments as shared
from kilnlm.cli.prompt import add_prompt_arguments, list_tokens
from kilnlm.cli.reply import Reply
from kilnlm.cli.terminal import note, show
from kilnlm.errors import KilnError

if TYPE_CHECKING:
    from kilnlm.messages import Message

RESET, EXIT = "/reset", "/exit"
# Old turns go before they leave a reply less than this much of the context.
REPLY_SHARE = 1 / 4


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("chat", help="hold a conversation")
    shared.add_model_arguments(parser)
    shared.add_system_argument(parser)
    add_prompt_arguments(parser)
    shared.add_generation_arguments(parser)
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.options import resolve_options

    options = shared.generation_options(arguments)
    messages: list[Message] = [*shared.opening_messages(arguments)]
    variables = arguments.chat_template_kwargs
    with closing(shared.load_model(arguments)) as model:
        manifest = model.artifact.manifest
        resolve_options(options, manifest["sampling"], manifest["spec"]["vocab_size"])
        if variables:
            options["chat_template_kwargs"] = variables
        template = model.template
        context = model.context_length
        room = context - min(arguments.max_tokens or context, math.ceil(context * REPLY_SHARE))
        note(f"Running on {model.device.name} ({model.device.description}).")
        note(f"Ctrl-C stops a reply, {RESET} starts a new conversation, and {EXIT} or Ctrl-D leaves.")
        while (line := _next_line()) != EXIT:
            if line == RESET:
                messages = [*shared.opening_messages(arguments)]
                continue
            try:
                asked = template.fit([*messages, {"role": "user", "content": line}], room, None, variables)
                if arguments.verbose_prompt:
                    list_tokens(model, template.encode(asked, None, variables))
                stream = model.chat(asked, **options)
            except KilnError as error:
                note(str(error))
                continue
            if dropped := len(messages) + 1 - len(asked):
                note(f"Dropped the {dropped} oldest messages, to fit the context of {context} tokens.")
            reply = Reply()
            try:
                with closing(stream):
                    reply.stream(stream)
            except KeyboardInterrupt:
                show("")
            messages = [*asked, {"role": "assistant", "content": reply.text}]
            if reply.filled_context(arguments.max_tokens):
                note(f"The reply was cut short: the context of {context} tokens is full.")


def _next_line() -> str:
    interactive = sys.stdin.isatty()
    if interactive:
        # Importing it gives `input` line editing and history. Windows has those without it.
        with suppress(ImportError):
            import readline  # noqa: F401
    try:
        while not (line := input("> " if interactive else "").strip()):
            pass
    except EOFError:
        return EXIT
    return line

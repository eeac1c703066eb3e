"""`kilnlm chat`: a conversation in the terminal."""

import argparse
import sys
from contextlib import closing, suppress

from kilnlm.cli import arguments as shared
from kilnlm.cli.reply import Reply
from kilnlm.cli.terminal import note, show
from kilnlm.errors import KilnError

RESET, EXIT = "/reset", "/exit"


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("chat", help="hold a conversation")
    shared.add_model_arguments(parser)
    shared.add_system_argument(parser)
    shared.add_generation_arguments(parser)
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.options import resolve_options

    options = shared.generation_options(arguments)
    messages = shared.opening_messages(arguments)
    with closing(shared.load_model(arguments)) as model:
        resolve_options(options, model.artifact.manifest["sampling"])
        template = model.template
        full = f"The context of {model.context_length} tokens is full. {RESET} starts a new conversation."
        note(f"Running on {model.device.name} ({model.device.description}).")
        note(f"Ctrl-C stops a reply, {RESET} starts a new conversation, and {EXIT} or Ctrl-D leaves.")
        while (line := _next_line()) != EXIT:
            if line == RESET:
                messages = shared.opening_messages(arguments)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = template.encode(asked)
            except KilnError as error:
                note(str(error))
                continue
            if len(prompt) >= model.context_length:
                note(f"That message does not fit. {full}")
                continue
            reply = Reply()
            try:
                reply.stream(model.generate(prompt, **options))
            except KeyboardInterrupt:
                show("")
            messages = [*asked, {"role": "assistant", "content": reply.text}]
            if reply.filled_context(arguments.max_tokens):
                note(full)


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

"""`kilnlm run`: answers one prompt."""

import argparse
from contextlib import closing

from kilnlm.cli import arguments as shared
from kilnlm.cli.reply import Reply
from kilnlm.cli.terminal import note


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("run", help="answer one prompt")
    shared.add_model_arguments(parser)
    parser.add_argument("-p", "--prompt", metavar="TEXT", required=True, help="the user's message")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    shared.add_system_argument(framing)
    shared.add_generation_arguments(parser)
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    options = shared.generation_options(arguments)
    messages = [*shared.opening_messages(arguments), {"role": "user", "content": arguments.prompt}]
    with closing(shared.load_model(arguments)) as model:
        reply = Reply()
        reply.stream(model.generate(arguments.prompt, **options) if arguments.raw else model.chat(messages, **options))
        if reply.filled_context(arguments.max_tokens):
            note(f"The reply was cut short: the context of {model.context_length} tokens is full.")
        note(f"{model.device.name} ({model.device.description}): {reply.timings()}")

"""`kilnlm run`: answers one prompt."""

import argparse
from contextlib import closing

from kilnlm.cli import arguments as shared
from kilnlm.cli.prompt import add_prompt_arguments, list_tokens
from kilnlm.cli.reply import Reply
from kilnlm.cli.terminal import note
from kilnlm.errors import KilnError


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("run", help="answer one prompt")
    shared.add_model_arguments(parser)
    parser.add_argument("-p", "--prompt", metavar="TEXT", required=True, help="the user's message")
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    shared.add_system_argument(framing)
    add_prompt_arguments(parser)
    shared.add_generation_arguments(parser)
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    options = shared.generation_options(arguments)
    messages = [*shared.opening_messages(arguments), {"role": "user", "content": arguments.prompt}]
    prompt, raw, variables = arguments.prompt, arguments.raw, arguments.chat_template_kwargs
    if raw and (variables is not None or arguments.chat_template is not None):
        raise KilnError("--raw uses no chat template, so --chat-template and --chat-template-kwargs do not go with it.")
    if variables:
        options["chat_template_kwargs"] = variables
    with closing(shared.load_model(arguments)) as model:
        if arguments.verbose_prompt:
            ids = model.tokenizer.encode(prompt) if raw else model.template.encode(messages, None, variables)
            list_tokens(model, ids)
        reply = Reply()
        reply.stream(model.generate(prompt, **options) if raw else model.chat(messages, **options))
        if reply.filled_context(arguments.max_tokens):
            note(f"The reply was cut short: the context of {model.context_length} tokens is full.")
        note(f"{model.device.name} ({model.device.description}): {reply.timings()}")

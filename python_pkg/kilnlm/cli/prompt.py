"""What `run` and `chat` let the user say about the prompt, and see of it."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kilnlm.cli.terminal import note

if TYPE_CHECKING:
    from kilnlm.model import Model


def add_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose-prompt", action="store_true", help="list the prompt's tokens on stderr")
    parser.add_argument(
        "--chat-template-kwargs",
        metavar="JSON",
        type=json_object,
        help='variables for the chat template, such as {"enable_thinking": false}',
    )


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def list_tokens(model: "Model", ids: Sequence[int]) -> None:
    note(f"The prompt has {len(ids)} token{'' if len(ids) == 1 else 's'}:")
    note("\n".join(f"{token_id:>8} {model.tokenizer.name(token_id)!r}" for token_id in ids))

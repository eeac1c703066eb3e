"""Arguments that several commands share."""

import argparse
from typing import TYPE_CHECKING, Any, TypeAlias

from kilnlm.cli.compiler import artifact_for

if TYPE_CHECKING:
    from kilnlm.model import Model

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

GENERATION_OPTIONS = {
    "max_tokens": (int, "the longest reply (default: until the model stops or the context is full)"),
    "temperature": (float, "0 always takes the likeliest token (default: the model's)"),
    "top_k": (int, "draw from this many of the likeliest tokens; 0 for all (default: the model's)"),
    "top_p": (float, "draw from the likeliest tokens that add up to this probability (default: the model's)"),
    "seed": (int, "makes the draws repeatable (default: random)"),
}


def comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an artifact, or a hub id or checkpoint folder to compile into the cache"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, vulkan, metal or webgpu (default: auto)")
    parser.add_argument("--threads", type=int, metavar="N", help="threads for the cpu device (default: all cores)")
    parser.add_argument("--portable", action="store_true", help="on a GPU, use the portable kernels and try no others")


def load_model(arguments: argparse.Namespace) -> "Model":
    from kilnlm import load

    folder = artifact_for(arguments.model, device=arguments.device)
    return load(folder, arguments.device, arguments.threads, arguments.portable)


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation")
    for name, (kind, description) in GENERATION_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=description)
    group.add_argument("--ignore-eos", action="store_true", help="carry on past the model's stop tokens")


def generation_options(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in (*GENERATION_OPTIONS, "ignore_eos")}
    return {name: value for name, value in values.items() if value is not None}


def add_system_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message to open the conversation")


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]

"""Arguments that several commands share."""

import argparse
from typing import TYPE_CHECKING, Any, TypeAlias

from kilnlm.cli.compiler import artifact_for

if TYPE_CHECKING:
    from pathlib import Path

    from kilnlm.model import Model

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

GENERATION_OPTIONS = {
    "max_tokens": (int, "the longest reply (default: until the model stops or the context is full)"),
    "seed": (int, "makes the draws repeatable (default: random)"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "draw from this many of the likeliest tokens; 0 for all"),
    "top_p": (float, "draw from the likeliest tokens that add up to this probability; 1 for all"),
    "min_p": (float, "drop tokens that are less likely than this share of the top one; 0 for none"),
    "typical_p": (float, "draw from the most typical tokens that add up to this probability; 1 for all"),
    "tfs_z": (float, "tail-free sampling; 1 is off"),
    "repetition_penalty": (float, "shrink the logits of tokens in the prompt or the reply by this factor; 1 is off"),
    "frequency_penalty": (float, "take this off a token's logit for each time that it is in the reply"),
    "presence_penalty": (float, "take this off the logit of each token that is in the reply"),
    "repeat_last_n": (int, "the penalties see this many of the latest tokens (default: -1, all)"),
    "mirostat": (int, "1 or 2 steers the text's surprise with that version of mirostat"),
    "mirostat_tau": (float, "the surprise that mirostat aims at, in bits (default: 5)"),
    "mirostat_eta": (float, "how quickly mirostat adjusts (default: 0.1)"),
}


def comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def bias_pair(text: str) -> tuple[int, float]:
    try:
        token, bias = text.split("=")
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a token id and a number, as in 15043=-100, not {text!r}") from None


def add_model_arguments(parser: argparse.ArgumentParser, *, chats: bool = True, generates: bool = True) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an artifact, or a hub id or checkpoint folder to compile into the cache"
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, vulkan, metal or webgpu (default: auto)")
    parser.add_argument("--kv-cache", metavar="FORMAT", help="f16 or q8, to compile a checkpoint with (default: f16)")
    parser.add_argument("--threads", type=int, metavar="N", help="threads for the cpu device (default: all cores)")
    parser.add_argument("--portable", action="store_true", help="on a GPU, use the portable kernels and try no others")
    parser.set_defaults(chat_template=None, speculate=None, draft=None)
    if chats:
        parser.add_argument(
            "--chat-template",
            metavar="NAME|FILE",
            help="a name such as chatml, or a Jinja file (default: the model's own)",
        )
    if generates:
        parser.add_argument(
            "--speculate",
            action=argparse.BooleanOptionalAction,
            help="guess ahead from the text so far (default: on for the cpu)",
        )
        parser.add_argument(
            "--draft", metavar="MODEL", help="a smaller model with the same tokens, to guess ahead with"
        )


def model_folder(arguments: argparse.Namespace) -> "Path":
    return artifact_for(arguments.model, device=arguments.device, kv_cache=arguments.kv_cache)


def load_model(arguments: argparse.Namespace, cache_mb: float | None = None) -> "Model":
    from kilnlm import load

    return load(
        model_folder(arguments),
        arguments.device,
        arguments.threads,
        arguments.portable,
        cache_mb,
        chat_template=arguments.chat_template,
        speculate=arguments.speculate,
        draft=arguments.draft and artifact_for(arguments.draft, device=arguments.device),
    )


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation", "Sampling defaults to what the model suggests.")
    for name, (kind, description) in GENERATION_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=description)
    group.add_argument("--logit-bias", type=bias_pair, action="append", metavar="ID=X", help="add X to a token's logit")
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end the reply before this text; may be repeated"
    )
    group.add_argument("--ignore-eos", action="store_true", help="carry on past the model's stop tokens")


def generation_options(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in (*GENERATION_OPTIONS, "stop", "ignore_eos")}
    values["logit_bias"] = arguments.logit_bias and dict(arguments.logit_bias)
    return {name: value for name, value in values.items() if value is not None}


def add_system_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message to open the conversation")


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]

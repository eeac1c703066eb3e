"""`kilnlm compile`: a checkpoint in, an artifact out."""

import argparse
from pathlib import Path

from kilnlm.cli.arguments import Subparsers, comma_list
from kilnlm.cli.compiler import require_compiler
from kilnlm.cli.terminal import megabytes, note


def add_parser(subparsers: Subparsers) -> None:
    # An option that is not given is not passed on, so the defaults live in `compile_model` alone.
    parser = subparsers.add_parser(
        "compile", help="turn a checkpoint into an artifact", argument_default=argparse.SUPPRESS
    )
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub id, a checkpoint's folder or a GGUF file")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write")
    parser.add_argument(
        "--target", dest="targets", metavar="A,B", type=comma_list, help="where it will run (default: webgpu,wasm,cpu)"
    )
    parser.add_argument(
        "--quant", metavar="FORMAT", help="q3, q4, q8 or f16 (default: q4, or what a GGUF or MLC checkpoint is in)"
    )
    parser.add_argument("--kv-cache", metavar="FORMAT", help="f16, or q8 for about half the memory (default: f16)")
    parser.add_argument("--lora", metavar="ADAPTER", help="a PEFT LoRA adapter to merge: a hub id or a folder")
    parser.add_argument(
        "--chat-template", metavar="NAME|FILE", help="a name such as chatml, or a Jinja file (default: the model's own)"
    )
    parser.add_argument(
        "--context", metavar="N", type=int, help="the most tokens in a conversation (default: the model's, up to 4096)"
    )
    parser.add_argument(
        "--cpu-platform",
        dest="platforms",
        metavar="A,B",
        type=comma_list,
        help="linux, macos or windows with -x86_64 or -arm64, or all (default: this machine's)",
    )
    parser.add_argument(
        "--calibrate",
        action=argparse.BooleanOptionalAction,
        help="round the weights to suit a sample of text (default: for q3 and q4, up to 500 million parameters)",
    )
    parser.add_argument("--calibration-text", metavar="FILE", type=Path, help="use this text, not the model's own")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    require_compiler()
    from kilnlm_compile.pipeline import compile_model

    manifest = compile_model(**{name: value for name, value in vars(arguments).items() if name != "handler"}).manifest
    size = megabytes(sum(entry["bytes"] for entry in manifest["files"].values()))
    note(f"Wrote {arguments.output}: {size}, {manifest['quant']}, a context of {manifest['context_length']} tokens.")

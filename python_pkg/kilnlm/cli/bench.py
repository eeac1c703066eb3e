"""`kilnlm bench`: measures a model's speed: alone, beside a peer, or kernel by kernel."""

import argparse
import json
import shutil
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.cli import arguments as shared
from kilnlm.cli.compiler import artifact_for, require_compiler
from kilnlm.cli.terminal import show
from kilnlm.errors import KilnError

if TYPE_CHECKING:
    from kilnlm.artifact import Manifest
    from kilnlm.bench.kernels import Timing
    from kilnlm.bench.speed import Work

COUNTS = {
    "prompt_tokens": (512, 1, "tokens to prefill"),
    "tokens": (128, 1, "tokens to decode"),
    "depth": (0, 0, "tokens cached before decoding"),
    "sequences": (1, 1, "sequences to decode together"),
    "repeats": (5, 1, "rounds to take medians of"),
}


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("bench", help="measure prefill and decode speed")
    shared.add_model_arguments(parser, chats=False, generates=False)
    for name, (default, _, meaning) in COUNTS.items():
        parser.add_argument(_flag(name), type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    # Off by default: greedy text after random tokens repeats itself, which makes every guess right.
    parser.add_argument("--speculate", action="store_true", default=False, help="guess ahead from the text so far")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--profile", action="store_true", help="give the time and GB/s of each kernel")
    modes.add_argument("--gguf", type=Path, metavar="FILE", help="also time llama.cpp on this file, on the CPU")
    modes.add_argument("--dlight", action="store_true", help="time the WebGPU products beside TVM's stock schedules")
    parser.add_argument(
        "--llama-batched-bench", default="llama-batched-bench", metavar="PROGRAM", help="where llama.cpp's timer is"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.plan import MAX_OUTPUTS

    for name, (_, lowest, _) in COUNTS.items():
        if getattr(arguments, name) < lowest:
            raise KilnError(f"{_flag(name)} must be at least {lowest}.")
    if arguments.sequences > MAX_OUTPUTS:
        raise KilnError(f"--sequences must be at most {MAX_OUTPUTS}.")
    if arguments.speculate and (arguments.profile or arguments.dlight):
        raise KilnError("--speculate does not go with the timing of single kernels.")
    if arguments.gguf or arguments.dlight:
        flag, device = ("--gguf", "cpu") if arguments.gguf else ("--dlight", "webgpu")
        if arguments.device not in ("auto", device):
            raise KilnError(f"{flag} compares on the {device} device, not on {arguments.device}.")
        arguments.device = device
    if arguments.gguf and not shutil.which(program := arguments.llama_batched_bench):
        raise KilnError(f"There is no program {program}. Give its path with --llama-batched-bench.")
    report, lines = (_stock if arguments.dlight else _profile if arguments.profile else _speeds)(arguments)
    title = f"{report['model']}, {report['quant']}, on {report['device']} ({report['hardware']})"
    show(json.dumps(report, indent=2) if arguments.json else "\n".join([title, *lines]))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _heading(manifest: "Manifest", device: str, hardware: str) -> dict[str, Any]:
    return {"model": manifest["name"], "quant": manifest["quant"], "device": device, "hardware": hardware}


def _works(arguments: argparse.Namespace, manifest: "Manifest", tokens: int) -> list["Work"]:
    from kilnlm.bench.speed import Work

    works = [Work(arguments.prompt_tokens), Work(max(arguments.depth, 1), tokens, arguments.sequences)]
    needed, context = max(work.prompt_tokens + work.tokens + 1 for work in works), manifest["context_length"]
    if needed > context:
        raise KilnError(f"This benchmark needs a context of {needed}, and the model has {context}.")
    return works


def _cache_mb(arguments: argparse.Namespace) -> int:
    """Room for every sequence and two more pages of each, or some would wait or be prefilled again."""
    from kilnlm.artifact import Artifact

    spec = Artifact.open(arguments.model).manifest["spec"]
    tokens = arguments.sequences * (arguments.depth + arguments.tokens + 64)
    return int(4 * tokens * spec["layers"] * spec["kv_heads"] * spec["head_dim"] // 10**6 + 1)


def _speeds(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    from kilnlm.bench.llama_cpp import LlamaCpp
    from kilnlm.bench.speed import timer
    from kilnlm.bench.turns import describe, spread, take_turns
    from kilnlm.devices.cpu import default_threads

    arguments.model = str(shared.model_folder(arguments))
    speeds, leads, lines = {}, {}, list[str]()
    with shared.load_model(arguments, _cache_mb(arguments)) as model:
        threads, cache = arguments.threads or default_threads(), model.artifact.manifest["spec"].get("kv_cache", "f16")
        peer = LlamaCpp(arguments.llama_batched_bench, arguments.gguf, threads, cache)
        for work in _works(arguments, model.artifact.manifest, arguments.tokens):
            rivals = {"kilnlm": timer(model, work), **(peer.timers(work) if arguments.gguf else {})}
            found = speeds[str(work)] = {k: spread(v) for k, v in take_turns(rivals, arguments.repeats).items()}
            lines += str(work), *(f"  {name:32}{describe(each, 'tok/s')}" for name, each in found.items())
            ours, *theirs = (each["median"] for each in found.values())
            if theirs:
                leads[str(work)] = ours / max(theirs)
                lines.append(f"  {ours / max(theirs):.2f}x the best of llama.cpp")
    heading = _heading(model.artifact.manifest, model.device.name, model.device.description)
    return heading | {"tokens_per_second": speeds, "lead": leads}, lines


def _profile(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    from kilnlm.artifact import Artifact
    from kilnlm.bench.profile import profile, profile_lines
    from kilnlm.devices import open_device

    arguments.model = str(shared.model_folder(arguments))
    manifest = (artifact := Artifact.open(arguments.model)).manifest
    works, vocab_size = _works(arguments, manifest, 1), manifest["spec"]["vocab_size"]
    device, plan = open_device(artifact, arguments.device, arguments.threads, arguments.portable, _cache_mb(arguments))
    with closing(device):
        kernels = {str(work): profile(device, plan, vocab_size, work, arguments.repeats) for work in works}
    lines = [line for work, times in kernels.items() for line in profile_lines(work, times)]
    return _heading(manifest, device.name, device.description) | {"kernels": kernels}, lines


def _stock(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    require_compiler("The stock schedules are built on the spot. ")
    from kilnlm.artifact import Artifact
    from kilnlm.bench.kernels import time_suite
    from kilnlm_compile.formats import FORMATS
    from kilnlm_compile.spec import Spec
    from kilnlm_compile.suite import stock_comparison

    manifest = Artifact.open(artifact_for(arguments.model, kv_cache=arguments.kv_cache)).manifest
    suite = stock_comparison(Spec(**manifest["spec"]), FORMATS[manifest["quant"]], arguments.prompt_tokens)
    hardware, timings = time_suite(suite, arguments.repeats)
    return _heading(manifest, "webgpu", hardware) | {"kernels": timings}, list(kernel_lines(timings))


def kernel_lines(timings: list["Timing"]) -> Iterator[str]:
    for work, group in groupby(timings, lambda timing: timing["work"]):
        ranked = sorted(group, key=lambda timing: timing["microseconds"])
        stock = [each for each in ranked if each["variant"].startswith("dlight")]
        ours = [each for each in ranked if each not in stock]
        lead = f"{stock[0]['microseconds'] / ours[0]['microseconds']:6.2f}x" if stock else ""
        times = ", ".join(f"{each['variant']} {each['microseconds']:,.1f}" for each in (*ours, *stock))
        yield f"{work:42}{lead:9}{times} us"

"""`kilnlm bench`: measures a model's speed, alone or beside its peers."""

import argparse
import json
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.cli import arguments as shared
from kilnlm.cli.compiler import artifact_for, require_compiler
from kilnlm.cli.terminal import show
from kilnlm.errors import KilnError

if TYPE_CHECKING:
    from kilnlm.bench.kernels import Timing

WORKS = ("prefill", "decode")


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("bench", help="measure prefill and decode speed")
    shared.add_model_arguments(parser)
    parser.add_argument("--prompt-tokens", type=int, default=512, metavar="N", help="tokens to prefill (default: 512)")
    parser.add_argument("--tokens", type=int, default=128, metavar="N", help="tokens to decode (default: 128)")
    parser.add_argument("--depth", type=int, default=0, metavar="N", help="tokens cached before decoding (default: 0)")
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="rounds to take medians of (default: 5)")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--gguf", type=Path, metavar="FILE", help="also time llama.cpp on this file, on the CPU")
    peers.add_argument("--dlight", action="store_true", help="time the WebGPU products beside TVM's stock schedules")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PROGRAM", help="where llama.cpp's timer is")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    for name, lowest in {"prompt_tokens": 1, "tokens": 1, "depth": 0, "repeats": 1}.items():
        if getattr(arguments, name) < lowest:
            raise KilnError(f"--{name.replace('_', '-')} must be at least {lowest}.")
    if arguments.gguf or arguments.dlight:
        flag, device = ("--gguf", "cpu") if arguments.gguf else ("--dlight", "webgpu")
        if arguments.device not in ("auto", device):
            raise KilnError(f"{flag} compares on the {device} device, not on {arguments.device}.")
        arguments.device = device
    if arguments.gguf and not shutil.which(arguments.llama_bench):
        raise KilnError(f"There is no program {arguments.llama_bench}. Give llama-bench's path with --llama-bench.")
    report = _kernels(arguments) if arguments.dlight else _model(arguments)
    lines = kernel_lines(report["kernels"]) if arguments.dlight else _speed_lines(report)
    title = f"{report['model']}, {report['quant']}, on {arguments.device} ({report['hardware']})"
    show(json.dumps(report, indent=2) if arguments.json else "\n".join([title, *lines]))


def _model(arguments: argparse.Namespace) -> dict[str, Any]:
    from dataclasses import asdict

    from kilnlm.bench import speed
    from kilnlm.devices.cpu import default_threads

    workload = speed.Workload(arguments.prompt_tokens, arguments.tokens, arguments.depth)
    with shared.load_model(arguments) as model:
        manifest, arguments.device = model.artifact.manifest, model.device.name
        needed = max(workload.prompt_tokens + 1, workload.depth + workload.tokens + 2)
        if needed > model.context_length:
            raise KilnError(f"This benchmark needs a context of {needed}, and the model has {model.context_length}.")

        def generate(ids: list[int], count: int) -> Iterator[object]:
            model.reset()
            return model.generate(ids, max_tokens=count, temperature=0, ignore_eos=True)

        ours = partial(speed.time_round, generate, manifest["spec"]["vocab_size"])
        # The first steps page the weights in, and let a driver finish its compiling.
        ours(speed.Workload(workload.prompt_tokens, 1, 0))
        rounds = [partial(ours, workload)]
        if arguments.gguf:
            threads = arguments.threads or default_threads()
            rounds.append(partial(speed.llama_cpp_round, arguments.llama_bench, arguments.gguf, threads, workload))
        speeds = speed.compare(rounds, arguments.repeats)
    return {
        "model": manifest["name"],
        "quant": manifest["quant"],
        "device": model.device.name,
        "hardware": model.device.description,
        **asdict(workload),
        "tokens_per_second": speeds,
        "lead": {work: speed.lead(speeds, work) for work in WORKS if arguments.gguf},
    }


def _kernels(arguments: argparse.Namespace) -> dict[str, Any]:
    require_compiler("The stock schedules are built on the spot. ")
    from kilnlm.artifact import Artifact
    from kilnlm.bench.kernels import time_suite
    from kilnlm_compile.formats import FORMATS
    from kilnlm_compile.spec import Spec
    from kilnlm_compile.suite import stock_comparison

    manifest = Artifact.open(artifact_for(arguments.model)).manifest
    suite = stock_comparison(Spec(**manifest["spec"]), FORMATS[manifest["quant"]], arguments.prompt_tokens)
    hardware, timings = time_suite(suite, arguments.repeats)
    return {"model": manifest["name"], "quant": manifest["quant"], "hardware": hardware, "kernels": timings}


def _speed_lines(report: dict[str, Any]) -> Iterator[str]:
    sizes = {"prefill": f"{report['prompt_tokens']} tokens", "decode": f"{report['tokens']} at depth {report['depth']}"}
    for work in WORKS:
        yield f"{work}, {sizes[work]}"
        for row in (row for row in report["tokens_per_second"] if row["work"] == work):
            yield f"  {row['engine']:32}{row['median']:10.1f} tok/s  ({row['lowest']:.1f} to {row['highest']:.1f})"
        if report["lead"]:
            yield f"  {report['lead'][work]:.2f}x the best of llama.cpp"


def kernel_lines(timings: list["Timing"]) -> Iterator[str]:
    for work, group in groupby(timings, lambda timing: timing["work"]):
        ranked = sorted(group, key=lambda timing: timing["microseconds"])
        stock = [each for each in ranked if each["variant"].startswith("dlight")]
        ours = [each for each in ranked if each not in stock]
        lead = f"{stock[0]['microseconds'] / ours[0]['microseconds']:6.2f}x" if stock else ""
        times = ", ".join(f"{each['variant']} {each['microseconds']:,.1f}" for each in (*ours, *stock))
        yield f"{work:42}{lead:9}{times} us"

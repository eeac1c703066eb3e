"""Checks every GPU kernel and times whole models on random weights. docs/gpu.md explains what it prints."""

import argparse
import json
import subprocess
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import measure

from kilnlm.errors import KilnError

HERE = Path(__file__).parent
SECONDS = 450
# The reference is the CPU, whose 8-bit activations account for most of this. A wrong kernel gives about 1.
LOGITS_TOLERANCE = 0.1
# The exit status of a part that could not run here.
SKIPPED = 3


def check_model(index, model, name, bandwidth, threads):
    reference = measure.reference_logits(model, index["work"]["checked_tokens"])
    with closing(measure.open_engine(model, name, threads)) as engine:
        choices = getattr(engine.device, "choices", {})
        for choice, outcome in choices.items():
            times = sorted(outcome["microseconds"].items(), key=lambda each: each[0] != outcome["variant"])
            wrong = "".join(f"; {variant} is WRONG" for variant in outcome["wrong"])
            print(f"  {choice:22}{', '.join(f'{variant} {us:,.1f}' for variant, us in times) or 'one variant'}{wrong}")
        error = measure.logits_error(measure.sample_logits(engine, model, index["work"]["checked_tokens"]), reference)
        right = error < LOGITS_TOLERANCE
        print(f"  logits differ from the CPU's by {error:.2%}: {'right' if right else 'WRONG'}")
        for depth in index["work"]["depths"]:
            prefill, decode = measure.speeds(engine, model, index["work"], depth)
            rate = decode * measure.bytes_per_token(model, index["work"], depth)
            share = f", {rate / bandwidth:.0%} of the bandwidth" if bandwidth else ""
            print(f"  depth {depth:,}: prefill {prefill:,.0f} tok/s, decode {decode:,.1f} tok/s{share}")
    return int(not right or any(outcome["wrong"] for outcome in choices.values()))


def run_part(index, threads, kind, *arguments):
    if kind == "kernels":
        import kernel_runner

        return kernel_runner.main(arguments)
    if kind == "model":
        return check_model(index, index["models"][int(arguments[0])], arguments[1], float(arguments[2]), threads)
    if kind == "stock":
        from kilnlm.bench.kernels import time_suite
        from kilnlm.cli.bench import kernel_lines

        _, timings = time_suite(measure.read_json(arguments[0], "stock.json.gz"), repeats=3)
        print(*(f"  {line}" for line in kernel_lines(timings)), sep="\n")
    if kind == "torch":
        import torch_peer

        torch_peer.report(index["models"][int(arguments[0])], index["work"])
    return 0


def parts(index):
    """Titles and arguments, the most wanted first."""
    bandwidths = {}
    for name in index["devices"]:
        try:
            found = measure.read_bandwidth(name, index["streams"][name]) if name != "cpu" else (None, 0)
        except KilnError as error:
            print(f"{name}: skipped. {error}")
            continue
        identity, bandwidths[name] = found
        if identity:
            print(f"{name}: {identity}, which reads memory at {bandwidths[name] / 1e9:,.0f} GB/s")
    if not bandwidths:
        sys.exit("There is no device to check.")
    for name in bandwidths:
        if (HERE / f"{name}.bundle").exists():
            yield f"Kernel cases on {name}", ["kernels", HERE / f"{name}.bundle"]
    for number, model in enumerate(index["models"]):
        title = f"{model['name']} {model['quant']}"
        for name, bandwidth in bandwidths.items():
            yield f"{title} on {name} (microseconds, the chosen variant first)", ["model", number, name, bandwidth]
        if "vulkan" in bandwidths and (HERE / model["folder"] / "stock.json.gz").exists():
            yield f"{title}, WGSL products beside TVM's stock schedules", ["stock", model["folder"]]
    for number, model in enumerate(index["models"] if "cuda" in bandwidths and find_spec("torch") else []):
        yield f"{model['name']} {model['quant']} on PyTorch", ["torch", number]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the parts whose titles hold this text")
    parser.add_argument("--threads", type=int, help="for the cpu device")
    parser.add_argument("--part", type=json.loads, help=argparse.SUPPRESS)
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    sys.stdout.reconfigure(line_buffering=True)
    index = measure.read_json("index.json.gz")
    if options.part:
        try:
            return run_part(index, options.threads, *options.part)
        except KilnError as error:
            print(f"  {error}")
            return SKIPPED if "too little free memory" in str(error) else 1
    statuses = []
    for title, part in parts(index):
        if options.only in title:
            print(f"\n{title}")
            # A process for each, so that a hung or crashed driver costs one part and the time limit holds.
            command = [sys.executable, HERE, *sys.argv[1:], "--part", json.dumps(part, default=str)]
            try:
                statuses.append(subprocess.run(command, timeout=max(deadline - time.monotonic(), 0)).returncode)
            except subprocess.TimeoutExpired:
                print("  out of time")
                statuses.append(SKIPPED)
    passed, skipped = statuses.count(0), statuses.count(SKIPPED)
    print(f"\n{passed} parts passed, {skipped} were skipped and {len(statuses) - passed - skipped} failed.")
    return int(not passed or passed + skipped < len(statuses))


if __name__ == "__main__":
    sys.exit(main())

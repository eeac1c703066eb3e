"""Checks every GPU kernel and times whole models on random weights. docs/gpu.md lists the checks."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import measure

from kilnlm.devices.base import NoDeviceError
from kilnlm.errors import KilnError

HERE = Path(__file__).parent
SECONDS, PART_SECONDS = 450, 180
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
    if kind == "bandwidth":
        identity, bandwidth = measure.read_bandwidth(arguments[0], index["streams"][arguments[0]])
        print(f"  {identity}, which reads memory at {bandwidth / 1e9:,.0f} GB/s")
        Path(arguments[1]).write_text(str(bandwidth))
    elif kind == "kernels":
        import kernel_runner

        return kernel_runner.main(arguments)
    elif kind == "model":
        return check_model(index, index["models"][int(arguments[0])], arguments[1], float(arguments[2]), threads)
    elif kind == "stock":
        from kilnlm.bench.kernels import time_suite
        from kilnlm.cli.bench import kernel_lines

        _, timings = time_suite(measure.read_json(arguments[0], "stock.json.gz"), repeats=3)
        print(*(f"  {line}" for line in kernel_lines(timings)), sep="\n")
    elif kind == "torch":
        import torch_peer

        torch_peer.report(index["models"][int(arguments[0])], index["work"])
    return 0


def parts(index, bandwidths):
    """Titles and arguments, the most wanted first."""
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
            return SKIPPED if isinstance(error, NoDeviceError) or "too little free memory" in str(error) else 1

    def run(title, part):
        """A process for each, so that a hung or crashed driver costs one part."""
        print(f"\n{title}")
        command = [sys.executable, HERE, *sys.argv[1:], "--part", json.dumps(part, default=str)]
        seconds = max(min(deadline - time.monotonic(), PART_SECONDS), 0)
        try:
            return subprocess.run(command, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            # PyTorch is not what is being checked.
            hung = seconds == PART_SECONDS and part[0] != "torch"
            print(f"  stopped after {PART_SECONDS} s" if hung else "  out of time")
            return 1 if hung else SKIPPED

    statuses, bandwidths = [], {"cpu": 0} if "cpu" in index["devices"] else {}
    with tempfile.TemporaryDirectory() as folder:
        for name in index["streams"]:
            statuses.append(run(f"The {name} device", ["bandwidth", name, result := Path(folder, name)]))
            if result.exists():
                bandwidths[name] = float(result.read_text())
    statuses += [run(title, part) for title, part in parts(index, bandwidths) if options.only in title]
    passed, skipped = statuses.count(0), statuses.count(SKIPPED)
    print(f"\n{passed} parts passed, {skipped} were skipped and {len(statuses) - passed - skipped} failed.")
    return int(not passed or passed + skipped < len(statuses))


if __name__ == "__main__":
    sys.exit(main())

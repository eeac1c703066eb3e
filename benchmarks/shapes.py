"""Times whole models of well-known shapes on random weights, and their products beside the stock schedules.

`shapes.py build FOLDER` needs TVM. `shapes.py run FOLDER webgpu|cpu [THREADS]` needs only the base install, and the
folder is small enough to carry to another machine.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from kilnlm.bench import speed
from kilnlm.bench.kernels import noise, time_suite
from kilnlm.cli.bench import kernel_lines
from kilnlm.devices.cpu import CpuDevice, choose_library
from kilnlm.devices.webgpu import WebGpuDevice
from kilnlm.engine import Engine, Sampling

# Vocabulary, hidden size, feed-forward size, layers, heads, KV heads, head size, and whether embeddings are tied.
SHAPES = {
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, 64, True),
    "Llama-3.2-1B": (128256, 2048, 8192, 16, 32, 8, 64, True),
    "Mistral-7B": (32000, 4096, 14336, 32, 32, 8, 128, False),
}
CONTEXT = 4352


def build(root):
    from kilnlm_compile.formats import Q4
    from kilnlm_compile.spec import Spec
    from kilnlm_compile.suite import stock_comparison
    from kilnlm_compile.targets import TARGETS, build_target
    from kilnlm_compile.weights import describe_weights

    for name, (*sizes, tied) in SHAPES.items():
        spec = Spec("llama", *sizes, 1e-5, 1e5, CONTEXT, tied)
        files = {"stock.json": json.dumps(stock_comparison(spec, Q4, 512)).encode()}
        for target in TARGETS:
            files |= build_target(target, spec, describe_weights(spec, Q4), CONTEXT, None)
        for path, content in files.items():
            (root / name / path).parent.mkdir(parents=True, exist_ok=True)
            (root / name / path).write_bytes(content)


def random_tensor(plan, name):
    size = plan["buffers"][name]["bytes"]
    return np.full(size // 4, 0.1, np.float32).view(np.uint8) if name.endswith("gain") else noise(size)


def time_model(folder, target, threads):
    plan = json.loads((folder / target / "plan.json").read_bytes())
    for name, buffer in plan["buffers"].items():
        buffer["tensors"] = [name] if buffer["tensors"] else []
    tensors, vocab_size = partial(random_tensor, plan), SHAPES[folder.name][0]
    if target == "cpu":
        device = CpuDevice(plan, tensors, folder / choose_library(plan)["file"], threads)
    else:
        device = WebGpuDevice(plan, tensors)
    engine = Engine(plan, device, vocab_size)

    def generate(ids, count):
        engine.reset()
        return engine.generate(ids, Sampling(), count)

    print(f"{folder.name} on {device.description}")
    speed.time_round(generate, vocab_size, speed.Workload(512, 2, 0))
    for workload in speed.Workload(512, 64, 0), speed.Workload(4096, 64, 4096):
        prefill, decode = speed.compare([partial(speed.time_round, generate, vocab_size, workload)], 3)
        print(f"  prefill {workload.prompt_tokens}: {prefill['median']:.0f} tok/s", end="; ")
        print(f"decode at depth {workload.depth}: {decode['median']:.1f} tok/s")
    engine.close()


def run(root, target, threads=None):
    # The larger shapes would take a processor many minutes.
    for name in SHAPES if target == "webgpu" else ["SmolLM2-135M"]:
        time_model(root / name, target, threads and int(threads))
        if target == "webgpu":
            _, timings = time_suite(json.loads((root / name / "stock.json").read_bytes()), repeats=5)
            print(*kernel_lines(timings), sep="\n")


if __name__ == "__main__":
    {"build": build, "run": run}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])

"""Builds the folder that `make gpu-check` runs. It holds plans and kernels but no weights, and runs without TVM."""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from kilnlm import plan
from kilnlm_compile.formats import F16, GROUP, Q4
from kilnlm_compile.graph import Kernel
from kilnlm_compile.kernels.state import state_layout
from kilnlm_compile.spec import Spec
from kilnlm_compile.suite import stock_comparison
from kilnlm_compile.targets import build_target, cuda, wgsl
from kilnlm_compile.weights import describe_weights

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Vocabulary, hidden size, feed-forward size, layers, heads, KV heads, head size, and whether embeddings are tied.
SHAPES = {
    "Mistral-7B": (32000, 4096, 14336, 32, 32, 8, 128, False),
    "Phi-3-mini": (32064, 3072, 8192, 32, 32, 32, 96, False),
    "Llama-3.2-1B": (128256, 2048, 8192, 16, 32, 8, 64, True),
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, 64, True),
}
FULL = {
    "models": [
        (name, shape, format)
        for name, shape in SHAPES.items()
        for format in ((Q4, F16) if name == "Mistral-7B" else (Q4,))
    ],
    "work": {"prompt_tokens": 2048, "tokens": 128, "depths": [0, 4096], "checked_tokens": [130, 33, 5]},
    "stream_bytes": (8, 2**27),
}
SMALL = {
    "models": [("Tiny", (96, 64, 64, 1, 2, 1, 32, True), Q4)],
    "work": {"prompt_tokens": 4, "tokens": 2, "depths": [0, 3], "checked_tokens": [3]},
    "stream_bytes": (2, 2**18),
}
# What the runtime imports beyond NumPy and the cuda extra, which are too large to carry.
CARRIED_PACKAGES = "wgpu", "cffi", "pycparser", "rendercanvas", "platformdirs"


@dataclass(frozen=True)
class Stream:
    """Only reads, to measure what the memory can deliver."""

    size: int
    name = "stream"
    threads = 256
    LOADS = 8

    @property
    def grid(self):
        return self.size // (16 * self.threads * self.LOADS), 1

    def emit(self, k):
        data, first = k.buffer("data", "float32x4"), k.let(k.group * (self.threads * self.LOADS) + k.thread)
        values = [k.let(data[first + index * self.threads]) for index in range(self.LOADS)]
        total = k.across_lanes(lambda a, b: a + b, sum(values[1:], values[0]))
        # Never true, which the compiler cannot know.
        with k.when(total == 12345.0):
            k.buffer("out", "float32")[0] = total


def stream_plan(target, count, size):
    template, bindings, layout = Stream(size), ("data", "out", plan.STATE), state_layout(1, 1)
    if target == "cuda":
        kernel = cuda.build_kernel("stream", Kernel(cuda.Launched(template, None), bindings))
    else:
        kernel = wgsl.build_kernel("stream", Kernel(template, bindings))
    names = [f"data.{index}" for index in range(count)]
    buffers = {name: {"bytes": size, "tensors": [name]} for name in names}
    buffers |= {name: {"bytes": 16 * layout["words"], "tensors": []} for name in bindings[1:]}
    grid = {"groups": template.grid[0], "rows_per_group": 1}
    launches = [{"kernel": "stream", "buffers": [name, *bindings[1:]], **grid} for name in names]
    stages = {"layers": [{"launches": launches}]}
    return {"buffers": buffers, "kernels": {"stream": kernel}, "stages": stages, "state": layout}


def describe_tensors(weights):
    """What `random_weights.py` needs to make each tensor, and the bytes that decoding a token reads."""
    tensors = {weights.rope.name: {"kind": "rope", "bytes": 4 * weights.rope.length}}
    for matrix in weights.matrices:
        format = matrix.format
        for vector in filter(None, (matrix.gain, matrix.row_gain)):
            tensors[vector.name] = {
                "kind": "gain",
                "bytes": 4 * vector.length,
                "size": GROUP**-0.5 if matrix.rotated else 1,
            }
        for piece in matrix.pieces:
            block = {"bits": format.bits, "block_words": format.block_words, "scales_at": format.scales_at}
            size = format.size(len(piece.rows), matrix.columns)
            tensors[piece.name] = {"kind": "matrix", "bytes": size, "columns": matrix.columns, **block}
    return tensors, weights.head.size + sum(matrix.size for layer in weights.layers for matrix in layer)


def write_json(path, content):
    path.write_bytes(gzip.compress(json.dumps(content).encode(), 3))


def build_models(folder, suite, devices):
    work, listed = suite["work"], []
    context = max(work["depths"]) + work["prompt_tokens"] + work["tokens"]
    for name, (*sizes, tied), format in suite["models"]:
        print(f"Building {name} {format.name}", flush=True)
        spec = Spec("llama", *sizes, 1e-5, 1e5, context, tied)
        weights, home = describe_weights(spec, format), folder / f"{name}-{format.name}"
        home.mkdir()
        for target in dict.fromkeys((*devices, "cpu")):
            for path, content in build_target(target, spec, weights, context, None).items():
                if path.endswith(".json"):
                    write_json(home / f"{target}.json.gz", json.loads(content))
                else:
                    (home / Path(path).name).write_bytes(content)
        if format.scaled and "vulkan" in devices:
            write_json(home / "stock.json.gz", stock_comparison(spec, format, work["prompt_tokens"]))
        tensors, size = describe_tensors(weights)
        write_json(home / "tensors.json.gz", tensors)
        listed.append(
            {"name": name, "quant": format.name, "folder": home.name, "spec": spec.record(), "weight_bytes": size}
        )
    streams = {target: stream_plan(target, *suite["stream_bytes"]) for target in devices if target != "cpu"}
    write_json(folder / "index.json.gz", {"devices": devices, "work": work, "models": listed, "streams": streams})


def carry_tests_and_packages(folder, devices, python_version):
    sys.path += [str(ROOT / "tests" / name) for name in ("kernels", "cuda")]
    import cuda_cases
    import kernel_cases

    for target in devices:
        if target != "cpu":
            cases = cuda_cases.bundle() if target == "cuda" else kernel_cases.bundle("webgpu") | {"target": target}
            kernel_cases.write_bundle(target, folder, cases)
    shutil.copy(ROOT / "tests" / "kernels" / "kernel_runner.py", folder)
    shutil.copytree(ROOT / "python_pkg" / "kilnlm", folder / "kilnlm", ignore=shutil.ignore_patterns("web", "*.pyc"))
    wanted = [f"{name}=={version(name)}" for name in CARRIED_PACKAGES]
    options = ["--python-version", python_version] if python_version else []
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*pip, "--target", folder, *options, *wanted], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", default="cuda,vulkan", help="any of cuda, vulkan, metal and cpu")
    parser.add_argument("--python-version", help="that of the machine with the GPU, if it differs from this one's")
    parser.add_argument("--small", action="store_true", help="one tiny model, to run here on a software adapter")
    options = parser.parse_args()
    folder, devices = options.folder, options.devices.split(",")
    if (folder / "__main__.py").exists() and (folder / "random_weights.py").exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    for name in ("__main__.py", "random_weights.py", "measure.py", "torch_peer.py"):
        shutil.copy(HERE / name, folder)
    build_models(folder, SMALL if options.small else FULL, devices)
    if not options.small:
        carry_tests_and_packages(folder, devices, options.python_version)
    print(f"{folder}: {sum(path.stat().st_size for path in folder.rglob('*')) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()

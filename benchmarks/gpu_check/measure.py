"""Checks and times one model on one device."""

import gzip
import io
import json
import math
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from random_weights import random_tensor

from kilnlm.bench.kernels import noise
from kilnlm.devices.cpu import CpuDevice, choose_library
from kilnlm.engine import Engine
from kilnlm.sampling import Request, Sampling
from kilnlm.state import step_state
from kilnlm.user_cache import keep

HERE = Path(__file__).parent
REPEATS = 3
# A measurement that has taken this long is not repeated.
ENOUGH_SECONDS = 4


def read_json(*path):
    return json.loads(gzip.decompress(HERE.joinpath(*path).read_bytes()))


def open_gpu(name, plan, tensors):
    """With no limit on the time for checking and timing its variants."""
    if name == "cuda":
        from kilnlm.devices.cuda import CudaDevice

        return CudaDevice(plan, tensors, budget=math.inf)
    from kilnlm.devices.webgpu import WebGpuDevice

    return WebGpuDevice(plan, tensors, name, budget=math.inf)


def open_engine(model, name, threads=None):
    plan = read_json(model["folder"], f"{name}.json.gz")
    tensors = partial(random_tensor, read_json(model["folder"], "tensors.json.gz"))
    if name == "cpu":
        device = CpuDevice(plan, tensors, HERE / model["folder"] / Path(choose_library(plan)["file"]).name, threads)
    else:
        device = open_gpu(name, plan, tensors)
    return Engine(plan, device, model["spec"]["vocab_size"])


def read_bandwidth(name, plan):
    """The device's identity, and the bytes a second that a kernel reads when it does nothing else."""
    launches, size = plan["stages"]["layers"][0]["launches"] * 8, plan["buffers"]["data.0"]["bytes"]
    data = noise(size)
    device = open_gpu(name, plan, lambda _: data)
    try:
        seconds = min(
            device.run(step_state(plan["state"], 1, 0), launches, 1) for _ in range(2 if device.software else 20)
        )
        return device.identity + " (software adapter)" * device.software, len(launches) * size / seconds
    finally:
        device.close()


def token_ids(model, count):
    return np.random.default_rng(0).integers(model["spec"]["vocab_size"], size=count).tolist()


def sample_logits(engine, model, steps):
    """The last logits after steps of each size, and after two single tokens."""
    ids, rows = token_ids(model, sum(steps) + 2), []
    engine.reset()
    for end in np.cumsum([*steps, 1, 1]):
        list(engine.generate(Request(ids[:end], Sampling(), 1)))
        rows.append(engine.last_logits())
    return np.array(rows)


def reference_logits(model, steps):
    """The CPU's, which are kept for the next device."""
    path = HERE / model["folder"] / "reference.npy"
    if path.exists():
        return np.load(path)
    with closing(open_engine(model, "cpu")) as engine:
        logits = sample_logits(engine, model, steps)
    np.save(content := io.BytesIO(), logits)
    keep(path, content.getvalue())
    return logits


def logits_error(logits, reference):
    """For the worst row, the size of the difference over the size of the reference."""
    return float(np.max(np.linalg.norm(logits - reference, axis=1) / np.linalg.norm(reference, axis=1)))


def speeds(engine, model, work, depth):
    """Median tokens a second of prefill and of greedy decoding, after `depth` tokens."""
    ids = token_ids(model, depth + work["prompt_tokens"])

    def decode():
        # This also leaves `depth` tokens in the cache, and no more that the prompt could reuse.
        request = Request([*ids[:depth], 0], Sampling(), work["tokens"] + 1)
        arrivals = [time.perf_counter() for _ in engine.generate(request)]
        return work["tokens"] / (arrivals[-1] - arrivals[0])

    def prefill():
        start = time.perf_counter()
        list(engine.generate(Request(ids, Sampling(), 1)))
        return work["prompt_tokens"] / (time.perf_counter() - start)

    engine.reset()
    rounds, start = [], time.perf_counter()
    while len(rounds) < REPEATS and (not rounds or time.perf_counter() - start < ENOUGH_SECONDS):
        rounds.append((decode(), prefill()))
    return statistics.median(each[1] for each in rounds), statistics.median(each[0] for each in rounds)


def bytes_per_token(model, work, depth):
    spec = model["spec"]
    return (
        model["weight_bytes"] + (depth + work["tokens"] / 2) * spec["layers"] * spec["kv_heads"] * spec["head_dim"] * 4
    )

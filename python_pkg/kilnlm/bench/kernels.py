"""Times single WGSL kernels on random data."""

import statistics
import time
from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan
from kilnlm.devices.base import Call
from kilnlm.devices.webgpu import WebGpuDevice, find_adapter
from kilnlm.state import HostState

F16_FEATURE = "shader-f16"
# A timed submit is long enough to hide the cost of submitting and waiting.
TARGET_SECONDS = 0.01
MAX_LAUNCHES = 1000
WARM_UP_SECONDS = 1


class Case(TypedDict):
    work: str
    variant: str
    launches: list[plan.Launch]
    """The same kernel over different copies of its weights."""
    rows: int
    depth: int
    bytes: int


class Suite(TypedDict):
    buffers: dict[str, plan.Buffer]
    kernels: dict[str, plan.Kernel]
    state: plan.StateLayout
    cases: list[Case]


class Timing(TypedDict):
    work: str
    variant: str
    microseconds: float
    gigabytes_per_second: float


def noise(size: int) -> NDArray[np.uint8]:
    """Bytes that are small, finite numbers whether they are read as f16 or as f32."""
    values = np.random.default_rng(0).uniform(-0.02, 0.02, 2**16).astype(np.float16)
    return np.resize(values, size // 2).view(np.uint8)


def time_suite(suite: Suite, repeats: int) -> tuple[str, list[Timing]]:
    """The adapter's description, and each case's median time. Cases that need f16 are left out where there is none."""
    adapter = find_adapter()
    features = [F16_FEATURE] if adapter and F16_FEATURE in adapter.features else []
    kernels = {name: k for name, k in suite["kernels"].items() if features or "enable f16" not in k["source"]}
    cases = [case for case in suite["cases"] if case["launches"][0]["kernel"] in kernels]
    launches = [launch for case in cases for launch in case["launches"]]
    programs: list[plan.Program] = [{"max_rows": 0, "max_context": 0, "launches": [launch]} for launch in launches]
    whole: plan.Plan = {
        "buffers": suite["buffers"],
        "kernels": kernels,
        "stages": {"layers": programs},
        "state": suite["state"],
        "logits_stride": 0,
    }
    device = WebGpuDevice(whole, lambda name: noise(suite["buffers"][name]["bytes"]), features)
    try:
        return device.description, list(_time_cases(device, suite, cases, repeats))
    finally:
        device.close()


def _time_cases(device: WebGpuDevice, suite: Suite, cases: list[Case], repeats: int) -> Iterator[Timing]:
    first = 0
    for case in cases:
        state, copies = _state(suite["state"], case), len(case["launches"])
        calls = [Call("layers", first + index % copies, case["rows"]) for index in range(MAX_LAUNCHES)]
        first += copies
        # The first launch may include the driver's compilation.
        rough = min(_seconds_each(device, state, calls[:1]) for _ in range(2))
        if rough < TARGET_SECONDS:
            rough = _seconds_each(device, state, calls[:20])
        calls = calls[: max(1, round(TARGET_SECONDS / rough))]
        if first == copies:
            # An idle GPU takes a moment to raise its clocks.
            deadline = time.perf_counter() + WARM_UP_SECONDS
            while time.perf_counter() < deadline:
                _seconds_each(device, state, calls)
        seconds = statistics.median(_seconds_each(device, state, calls) for _ in range(repeats))
        yield {
            "work": case["work"],
            "variant": case["variant"],
            "microseconds": seconds * 1e6,
            "gigabytes_per_second": case["bytes"] / seconds / 1e9,
        }


def _seconds_each(device: WebGpuDevice, state: NDArray[np.int32], calls: list[Call]) -> float:
    commands = list(device.encode(calls))
    start = time.perf_counter()
    device.execute(state, commands)
    device.read(plan.STATE, 4)()
    return (time.perf_counter() - start) / len(calls)


def _state(layout: plan.StateLayout, case: Case) -> NDArray[np.int32]:
    state = HostState(layout)
    state.words[[plan.TOKEN_COUNT, plan.OUTPUT_COUNT]] = case["rows"]
    state.tokens[:, plan.TOKEN_POSITION] = case["depth"] + np.arange(len(state.tokens))
    return state.words

"""Times single WGSL kernels on random data."""

import statistics
import time
from itertools import cycle, islice
from typing import TypedDict

import numpy as np

from kilnlm import plan
from kilnlm.devices.webgpu import WebGpuDevice
from kilnlm.errors import KilnError
from kilnlm.state import step_state
from kilnlm.tuning.variants import kernels_of

# A timed submit is long enough to hide the cost of submitting and waiting.
TARGET_SECONDS = 0.01
MAX_LAUNCHES = 1000
WARM_UP_SECONDS = 1


class Case(TypedDict):
    work: str
    variant: str
    needs: list[str]
    copies: list[list[plan.Launch]]
    """The same launches over different copies of their weights."""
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


def noise(size: int) -> memoryview:
    """Bytes that are small, finite numbers whether they are read as f16 or as f32."""
    values = np.random.default_rng(0).uniform(-0.02, 0.02, 2**16).astype(np.float16)
    return np.resize(values, size // 2).view(np.uint8).data


def time_suite(suite: Suite, repeats: int) -> tuple[str, list[Timing]]:
    """The adapter's description, and the median time of each case that it has the features for."""
    whole: plan.Plan = {
        "buffers": suite["buffers"],
        "kernels": suite["kernels"],
        "stages": {},
        "state": suite["state"],
        "logits_stride": 0,
    }
    device = WebGpuDevice(whole, lambda name: noise(suite["buffers"][name]["bytes"]))
    try:
        cases = [case for case in suite["cases"] if device.features.issuperset(case["needs"])]
        for name, reason in device.load(
            kernels_of(whole, (each for case in cases for each in case["copies"][0]))
        ).items():
            raise KilnError(f"{device.description} cannot compile the kernel {name}: {reason}")
        return device.description, [
            _time_case(device, suite["state"], case, repeats, case is cases[0]) for case in cases
        ]
    finally:
        device.close()


def _time_case(device: WebGpuDevice, layout: plan.StateLayout, case: Case, repeats: int, cold: bool) -> Timing:
    # A stock kernel reads no state, and its `rows` are only the height of its grid.
    state = step_state(layout, min(case["rows"], layout["max_tokens"]), case["depth"])

    def seconds_each(count: int) -> float:
        launches = [launch for copy in islice(cycle(case["copies"]), count) for launch in copy]
        return device.run(state, launches, case["rows"]) / count

    # The first launch may include the driver's compilation.
    rough = min(seconds_each(1) for _ in range(2))
    if rough < TARGET_SECONDS:
        rough = seconds_each(20)
    count = min(max(1, round(TARGET_SECONDS / rough)), MAX_LAUNCHES)
    # An idle GPU takes a moment to raise its clocks.
    deadline = time.perf_counter() + WARM_UP_SECONDS * (cold and not device.software)
    while time.perf_counter() < deadline:
        seconds_each(count)
    seconds = statistics.median(seconds_each(count) for _ in range(repeats))
    return {
        "work": case["work"],
        "variant": case["variant"],
        "microseconds": seconds * 1e6,
        "gigabytes_per_second": case["bytes"] / seconds / 1e9,
    }

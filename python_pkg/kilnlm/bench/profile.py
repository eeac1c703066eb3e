"""Times each kernel of a model's real steps, on any device.

A kernel's launches in all layers are timed in one call, less the time of a call with no launches. Kernels take turns
in the order of the program, so each finds valid inputs, and weights that the rest of the model has pushed out of cache.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict, cast

from kilnlm import plan as layout
from kilnlm.bench.speed import Work
from kilnlm.bench.traffic import bytes_read
from kilnlm.devices.base import Call, Device
from kilnlm.engine import Engine
from kilnlm.errors import KilnError
from kilnlm.jobs import Generation
from kilnlm.plan import Launch, Plan
from kilnlm.sampling import Request, Sampling
from kilnlm.tuning.variants import with_variants

WHOLE = "all, in order"
LAYER = re.compile(r"^(layers|cache)\.\d+\.?")


class KernelTime(TypedDict):
    kernel: str
    launches: int
    microseconds: float
    """Of all those launches together."""
    bytes: int


class _Step(NamedTuple):
    state: memoryview
    calls: Sequence[Call]


class _Recorder:
    """A device that keeps what it is asked to run."""

    def __init__(self, device: Device) -> None:
        self._device, self.steps = device, list[_Step]()

    def submit(self, state: memoryview, calls: Sequence[Call]) -> None:
        if calls[0].stage == "layers":
            self.steps.append(_Step(memoryview(state.tobytes()).cast("i"), calls))
        self._device.submit(state, calls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)


def profile(device: Device, plan: Plan, vocab_size: int, work: Work, rounds: int) -> list[KernelTime]:
    """A whole prefill, or one step of decoding after the prompts. The last entry is everything run as usual."""
    plan = with_variants(plan, {name: each["variant"] for name, each in getattr(device, "choices", {}).items()})
    steps = _record(device, plan, vocab_size, work)
    counts, sizes, batches = Counter[str](), Counter[str](), list[tuple[str, memoryview, list[Launch], int]]()
    for state, calls in steps:
        programs = [(plan["stages"][stage][index]["launches"], rows) for stage, index, rows, _ in calls]
        named = [(_label(plan, same[0]), same, rows) for launches, rows in programs for same in _by_role(launches)]
        for label, launches, rows in (*named, *((WHOLE, *program) for program in programs)):
            batches.append((label, state, launches, rows))
            counts[label] += len(launches)
            sizes[label] += bytes_read(plan, launches, _lengths(plan, state))
    samples = [Counter[str]() for _ in range(rounds)]
    for sample in samples:
        overhead = statistics.median(device.run(steps[-1].state, [], 1) for _ in range(5))
        for label, state, launches, rows in batches:
            sample[label] += round(1e9 * max(device.run(state, launches, rows) - overhead, 0))
    return [
        {
            "kernel": label,
            "launches": counts[label],
            "microseconds": statistics.median(sample[label] for sample in samples) / 1000,
            "bytes": sizes[label],
        }
        for label in sorted(counts, key=lambda label: label == WHOLE)
    ]


def profile_lines(title: str, times: Sequence[KernelTime]) -> Iterator[str]:
    total = sum(each["microseconds"] for each in times[:-1])
    yield f"{title:42}{'launches':>9}{'us each':>12}{'us in all':>12}{'share':>8}{'GB/s':>9}"
    for each in times:
        time, count = each["microseconds"], each["launches"]
        rate = f"{each['bytes'] / time / 1000:9,.1f}" if each["bytes"] and time else ""
        yield f"  {each['kernel']:40}{count:9,}{time / count:12,.1f}{time:12,.0f}{time / total:8.1%}{rate}"


def _record(device: Device, plan: Plan, vocab_size: int, work: Work) -> list[_Step]:
    recorder = _Recorder(device)
    engine = Engine(plan, cast(Device, recorder), vocab_size)
    # With the prompts in the cache, all sequences start to decode in the same step.
    for tokens in (1, 2) if work.tokens else (1,):
        recorder.steps.clear()
        jobs = [Generation(Request(ids, Sampling(), tokens), vocab_size) for ids in work.prompts(vocab_size)]
        for job in jobs:
            engine.start(job)
        for job in jobs:
            engine.work_until(lambda job=job: job.ended)  # type: ignore[misc]
            if job.error:
                raise job.error
    if work.tokens and recorder.steps[-1].calls[0].rows != work.sequences:
        raise KilnError(f"This model cannot {work} in one step.")
    return recorder.steps[-1:] if work.tokens else recorder.steps


def _by_role(launches: Iterable[Launch]) -> Iterable[list[Launch]]:
    """Those that differ only in their layer."""
    roles = defaultdict[tuple[str, ...], list[Launch]](list)
    for launch in launches:
        roles[launch["kernel"], *(LAYER.sub("", name) for name in launch["buffers"])].append(launch)
    return roles.values()


def _label(plan: Plan, launch: Launch) -> str:
    """The kernel, and the weights that it works on."""
    stored = [name for name in launch["buffers"] if plan["buffers"][name]["tensors"]]
    largest = max(stored, key=lambda name: plan["buffers"][name]["bytes"], default="")
    return f"{launch['kernel']} {LAYER.sub('', largest).split('.')[0]}".strip()


def _lengths(plan: Plan, state: memoryview) -> list[int]:
    records = state[plan["state"]["tokens_at"] :][: state[layout.TOKEN_COUNT] * layout.TOKEN_WORDS]
    tokens = [records[start:] for start in range(0, len(records), layout.TOKEN_WORDS)]
    return list({token[layout.TOKEN_PAGE_TABLE]: token[layout.TOKEN_POSITION] + 1 for token in tokens}.values())

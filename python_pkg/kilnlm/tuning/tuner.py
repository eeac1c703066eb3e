"""Checks and times a plan's variants in its own buffers, before they hold any weights."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle, islice
from time import perf_counter
from typing import TypedDict

from kilnlm.devices.base import Gpu
from kilnlm.errors import KilnError
from kilnlm.plan import Choice, Plan, Variant
from kilnlm.state import step_state
from kilnlm.tuning.check import Checker
from kilnlm.tuning.variants import Roles, kernels_of, launches_of, uses_of

ROUNDS = 3
# A launch that takes this long is timed once.
LONG_SECONDS = 0.03
MAX_REPEATS = 256
# Timing walks through this many layers, so that a large model's weights do not stay in the GPU's cache.
MAX_USES = 16
# A later variant wins only if its median time is under this share of the earlier one's best.
MARGIN, ONE_SAMPLE_MARGIN = 0.98, 0.85


class Outcome(TypedDict):
    variant: str
    wrong: list[str]
    """The variants that did not compile or failed the check."""
    microseconds: dict[str, float]
    """Empty if there was one variant, or no time."""


def usable(choice: Choice, gpu: Gpu) -> list[Variant]:
    return [variant for variant in choice["variants"] if gpu.features.issuperset(variant["needs"])]


class Tuner:
    """`budget` is the seconds for checking and timing. Past it, a choice takes its first variant that is right."""

    def __init__(self, gpu: Gpu, plan: Plan, budget: float) -> None:
        self._gpu, self._plan, self._budget = gpu, plan, budget
        self._deadline = 0.0
        self._touched = set[str]()
        self._refusals: dict[str, str] = {}
        self.hurried = set[str]()
        """The choices that the budget cut short, and that another load should make again."""

    def choose(self, settled: Collection[str] = ()) -> dict[str, Outcome]:
        choices = {name: choice for name, choice in self._plan["choices"].items() if name not in settled}
        # All at once, which lets them compile in parallel. The budget does not cover that.
        tried = slice(None if self._budget else 1)
        self._load([variant for choice in choices.values() for variant in usable(choice, self._gpu)[tried]])
        self._deadline = perf_counter() + self._budget
        outcomes: dict[str, Outcome] = {}
        # Decoding first, since it matters most and is quickest to time.
        for name in sorted(choices, key=lambda name: choices[name]["rows"]):
            outcomes[name] = self._settle(name)
            # The first had the whole budget, so it would do no better next time.
            if self._budget and self._late() and len(outcomes) > 1:
                self.hurried.add(name)
        # A wrong variant may have left values that are not numbers. Weights are about to be overwritten anyway.
        for name in sorted(self._touched):
            if not self._plan["buffers"][name]["tensors"]:
                self._gpu.clear(name)
        return outcomes

    def _settle(self, name: str) -> Outcome:
        choice, uses = self._plan["choices"][name], list(islice(uses_of(self._plan, name), MAX_USES))
        self._touched.update(buffer for roles in uses for buffer in roles.values())
        checker = Checker(self._gpu, self._plan["state"], choice["check"], uses[0])
        right: list[Variant] = []
        wrong: list[str] = []
        for variant in usable(choice, self._gpu):
            if right and self._late():
                break
            if self._load([variant]) and checker.passes(launches_of(variant, uses[0])):
                right.append(variant)
            else:
                wrong.append(variant["name"])
        if not right:
            refusals = (self._refusals.get(each["kernel"]) for each in choice["variants"][0]["launches"])
            reason = next(filter(None, refusals), "its results are wrong")
            raise KilnError(f"{self._gpu.description} cannot run {name}: {reason}. Try another driver or device.")
        times = self._time(choice, right, uses) if len(right) > 1 else {}
        medians = {other: round(statistics.median(samples) * 1e6, 1) for other, samples in times.items()}
        return {"variant": _fastest(right[0]["name"], times), "wrong": wrong, "microseconds": medians}

    def _time(self, choice: Choice, variants: Sequence[Variant], uses: Sequence[Roles]) -> dict[str, list[float]]:
        """Seconds for each use. Variants take turns, so that a change in the GPU's clock reaches them all."""
        state, walk = step_state(self._plan["state"], choice["rows"], choice["depth"]), cycle(range(len(uses)))
        bound = {variant["name"]: [launches_of(variant, roles) for roles in uses] for variant in variants}

        def sample(name: str, repeats: int) -> float:
            launches = [launch for use in islice(walk, repeats) for launch in bound[name][use]]
            return self._gpu.run(state, launches, choice["rows"]) / repeats

        repeats, seconds = 1, 0.0
        # Twice, because one short launch's time is mostly the wait for it.
        for _ in range(2):
            if seconds < LONG_SECONDS and not self._late():
                seconds = max(sample(variants[0]["name"], repeats), self._gpu.sample_seconds / MAX_REPEATS)
                repeats = max(round(self._gpu.sample_seconds / seconds), 1)
        times: dict[str, list[float]] = {}
        for name in list(bound) * (ROUNDS if seconds < LONG_SECONDS else 1):
            if not self._late():
                times.setdefault(name, []).append(sample(name, repeats))
        return times

    def _load(self, variants: Sequence[Variant]) -> bool:
        kernels = kernels_of(self._plan, (launch for variant in variants for launch in variant["launches"]))
        self._refusals |= self._gpu.load({name: each for name, each in kernels.items() if name not in self._refusals})
        return self._refusals.keys().isdisjoint(kernels)

    def _late(self) -> bool:
        return perf_counter() >= self._deadline


def _fastest(first: str, times: Mapping[str, list[float]]) -> str:
    best = first
    for other, samples in times.items():
        if statistics.median(samples) < (MARGIN if len(samples) > 1 else ONE_SAMPLE_MARGIN) * min(times[best]):
            best = other
    return best

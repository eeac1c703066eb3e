"""Runs rivals in turns, so that a noisy minute falls on all of them."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict, TypeVar

Result = TypeVar("Result")

# Until the last rival's workers have stopped spinning.
REST_SECONDS = 0.05


class Spread(TypedDict):
    median: float
    lowest: float
    highest: float
    rounds: int


def take_turns(
    rivals: Mapping[str, Callable[[], Result]], rounds: int, seconds: float = math.inf
) -> dict[str, list[Result]]:
    """After the first, no round starts that would end later than `seconds`. Every other one runs backwards."""
    results, start = {name: list[Result]() for name in rivals}, time.perf_counter()
    for done in range(1, rounds + 1):
        for name in rivals if done % 2 else reversed(list(rivals)):
            time.sleep(REST_SECONDS)
            results[name].append(rivals[name]())
        if (time.perf_counter() - start) / done * (done + 1) > seconds:
            break
    return results


def spread(values: Iterable[float]) -> Spread:
    ranked = sorted(values)
    return {"median": statistics.median(ranked), "lowest": ranked[0], "highest": ranked[-1], "rounds": len(ranked)}


def figure(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def describe(each: Spread, unit: str) -> str:
    extent = f" ({figure(each['lowest'])} to {figure(each['highest'])})" * (each["rounds"] > 1)
    return f"{figure(each['median'])} {unit}{extent}"

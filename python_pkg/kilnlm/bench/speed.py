"""Times prefill and decode, for a loaded model and for llama.cpp, in alternating rounds."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from kilnlm.errors import KilnError


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    tokens: int
    depth: int
    """Tokens already in the cache when decoding starts."""


Round = dict[tuple[str, str], float]
"""Tokens a second, by engine and by `prefill` or `decode`."""


class Speed(TypedDict):
    engine: str
    work: str
    median: float
    lowest: float
    highest: float


def time_round(generate: Callable[[list[int], int], Iterator[object]], vocab_size: int, workload: Workload) -> Round:
    """`generate(ids, count)` must start from an empty cache. Sampling and whatever it does with tokens are counted."""
    ids = np.random.default_rng(0).integers(vocab_size, size=max(workload.prompt_tokens, workload.depth + 1)).tolist()
    start = time.perf_counter()
    list(generate(ids[: workload.prompt_tokens], 1))
    prefill = time.perf_counter() - start
    arrivals = [time.perf_counter() for _ in generate(ids[: workload.depth + 1], workload.tokens + 1)]
    return {
        ("kilnlm", "prefill"): workload.prompt_tokens / prefill,
        ("kilnlm", "decode"): workload.tokens / (arrivals[-1] - arrivals[0]),
    }


def llama_cpp_round(program: str, gguf: Path, threads: int, workload: Workload) -> Round:
    """Through `llama-bench`, with flash attention off and on. It neither samples nor makes text."""
    common = [program, "-m", str(gguf), "-t", str(threads), "-ngl", "0", "-fa", "0,1", "-r", "1", "-o", "json"]
    tests = {
        "prefill": ["-p", str(workload.prompt_tokens), "-n", "0"],
        "decode": ["-p", "0", "-n", str(workload.tokens), "-d", str(workload.depth)],
    }
    result: Round = {}
    for work, options in tests.items():
        done = subprocess.run([*common, *options], capture_output=True, text=True, errors="replace", check=False)
        try:
            for test in json.loads(done.stdout):
                result[f"llama.cpp, flash attention {'on' if test['flash_attn'] else 'off'}", work] = test["avg_ts"]
        except (ValueError, KeyError, TypeError) as error:
            raise KilnError(f"{program} gave no results for {gguf}: {done.stderr.strip()[-500:]}") from error
    return result


def compare(rounds: Sequence[Callable[[], Round]], repeats: int) -> list[Speed]:
    """Engines take turns, so that a noisy minute falls on all of them."""
    samples: dict[tuple[str, str], list[float]] = {}
    for _ in range(repeats):
        for run in rounds:
            for key, speed in run().items():
                samples.setdefault(key, []).append(speed)
    return [
        {"engine": engine, "work": work, "median": statistics.median(s), "lowest": min(s), "highest": max(s)}
        for (engine, work), s in samples.items()
    ]


def lead(speeds: Sequence[Speed], work: str) -> float:
    """Our median over the best of the others'."""
    medians = {speed["engine"]: speed["median"] for speed in speeds if speed["work"] == work}
    return medians.pop("kilnlm") / max(medians.values())

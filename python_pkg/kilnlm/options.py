"""Checks a request's options and fills in their defaults."""

import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from kilnlm.errors import KilnError
from kilnlm.sampling import Sampling

# JavaScript's limit, so that a request means the same in both runtimes.
MAX_INTEGER = 2**53 - 1
MAX_FLOAT32 = 3.4028234663852886e38


class GenerateOptions(TypedDict, total=False):
    """An option that is absent or None takes its default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    ignore_eos: bool | None


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_tokens: int
    ignore_eos: bool


def in_range(kind: type[Any], low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_tokens": ("an integer from 1 to 2^53 - 1", in_range(Integral, 1, MAX_INTEGER)),
    "temperature": ("a number from 0 to 3.4e38", in_range(Real, 0, MAX_FLOAT32)),
    "top_k": ("an integer from 0 (off) to 2^53 - 1", in_range(Integral, 0, MAX_INTEGER)),
    "top_p": ("a number from 0 to 1", in_range(Real, 0, 1)),
    "seed": ("an integer within 2^53 - 1 of zero", in_range(Integral, -MAX_INTEGER, MAX_INTEGER)),
    "ignore_eos": ("true or false", lambda value: isinstance(value, bool)),
}


def resolve_options(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    for name in options:
        if name not in _RULES:
            raise KilnError(f"Unknown option '{name}'. The options are {', '.join(_RULES)}.")
    chosen = {"max_tokens": MAX_INTEGER, "seed": int.from_bytes(os.urandom(4)), "ignore_eos": False, **defaults}
    chosen |= {name: value for name, value in options.items() if value is not None}
    # A NumPy number would round the limits to its own precision when compared.
    chosen |= {name: value.item() for name, value in chosen.items() if isinstance(value, np.generic)}
    for name, (expected, accepts) in _RULES.items():
        if not accepts(chosen[name]):
            raise KilnError(f"{name} must be {expected}, not {reprlib.repr(chosen[name])}.")
    sampling = Sampling(float(chosen["temperature"]), int(chosen["top_k"]), float(chosen["top_p"]), int(chosen["seed"]))
    return Settings(sampling, int(chosen["max_tokens"]), chosen["ignore_eos"])

"""Checks a request's options and fills in their defaults. docs/sampling.md describes each."""

import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from kilnlm.errors import KilnError
from kilnlm.plan import MAX_BIASES, MAX_TOP_LOGPROBS
from kilnlm.sampling import Sampling

# JavaScript's limit, so that a request means the same in both runtimes.
MAX_INTEGER = 2**53 - 1
MAX_FLOAT32 = 3.4028234663852886e38
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
FILTERS = ("top_k", "tfs_z", "typical_p", "top_p", "min_p")


class GenerateOptions(TypedDict, total=False):
    """An option that is absent or None takes its default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    tfs_z: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    repeat_last_n: int | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    logprobs: bool | None
    top_logprobs: int | None


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_tokens: int
    ignore_eos: bool
    stop: tuple[str, ...]


Rule = tuple[str, Callable[[Any], bool]]


def in_range(kind: type[Any], low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high


def _number(low: float, high: float) -> Rule:
    return f"a number from {low} to {high}", in_range(Real, low, high)


def _are_stops(value: Any) -> bool:
    stops = [value] if isinstance(value, str) else value
    return isinstance(stops, list | tuple) and len(stops) <= MAX_STOPS and all(map(_is_stop, stops))


def _is_stop(text: Any) -> bool:
    return isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH and not re.search("[\ud800-\udfff]", text)


_FLAG: Rule = "true or false", lambda value: isinstance(value, bool)
_BIAS = _number(-100, 100)
RULES: dict[str, Rule] = {
    "max_tokens": ("an integer from 1 to 2^53 - 1", in_range(Integral, 1, MAX_INTEGER)),
    "stop": (f"a string or a list of up to {MAX_STOPS}, each of 1 to {MAX_STOP_LENGTH} whole characters", _are_stops),
    "ignore_eos": _FLAG,
    "seed": ("an integer within 2^53 - 1 of zero", in_range(Integral, -MAX_INTEGER, MAX_INTEGER)),
    "temperature": ("a number from 0 to 3.4e38", in_range(Real, 0, MAX_FLOAT32)),
    "top_k": ("an integer from 0 (off) to 2^53 - 1", in_range(Integral, 0, MAX_INTEGER)),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "typical_p": _number(0, 1),
    "tfs_z": _number(0, 1),
    "logit_bias": (
        f"a map from up to {MAX_BIASES} token ids to numbers",
        lambda value: isinstance(value, Mapping) and len(value) <= MAX_BIASES,
    ),
    "frequency_penalty": _number(-2, 2),
    "presence_penalty": _number(-2, 2),
    "repetition_penalty": _number(0.01, 100),
    "repeat_last_n": ("an integer from -1 (all) to 2^53 - 1", in_range(Integral, -1, MAX_INTEGER)),
    "mirostat": ("0 (off), 1 or 2", in_range(Integral, 0, 2)),
    "mirostat_tau": _number(0, 100),
    "mirostat_eta": _number(0, 1),
    "logprobs": _FLAG,
    "top_logprobs": (f"an integer from 0 to {MAX_TOP_LOGPROBS}", in_range(Integral, 0, MAX_TOP_LOGPROBS)),
}


def resolve_options(options: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Settings:
    for name in (*options, *defaults):
        if name not in RULES:
            raise KilnError(f"Unknown option '{name}'. The options are {', '.join(RULES)}.")
    given = {name: _checked(name, value, RULES[name]) for name, value in options.items() if value is not None}
    # Mirostat does the filters' job, so it runs after only those that the request itself asks for.
    dropped = FILTERS if given.get("mirostat") else ()
    chosen = {name: _checked(name, value, RULES[name]) for name, value in defaults.items() if name not in dropped}
    chosen = {"seed": int.from_bytes(os.urandom(4))} | chosen | given
    if chosen.get("top_logprobs") and not chosen.get("logprobs"):
        raise KilnError("top_logprobs needs logprobs to be true.")
    chosen["logit_bias"] = _biases(chosen.get("logit_bias", {}), vocab_size)
    max_tokens, ignore_eos = chosen.pop("max_tokens", MAX_INTEGER), chosen.pop("ignore_eos", False)
    stop = chosen.pop("stop", ())
    return Settings(Sampling(**chosen), max_tokens, ignore_eos, (stop,) if isinstance(stop, str) else tuple(stop))


def _biases(given: Mapping[Any, Any], vocab_size: int) -> dict[int, float]:
    token_id: Rule = f"a token id from 0 to {vocab_size - 1}", in_range(Integral, 0, vocab_size - 1)
    biases = {}
    for key, bias in given.items():
        # The keys of a JSON object are strings.
        spelled = isinstance(key, str) and re.fullmatch("0|[1-9][0-9]{0,14}", key)
        token = _checked("A key of logit_bias", int(key) if spelled else key, token_id)
        biases[token] = _checked(f"logit_bias[{token}]", bias, _BIAS)
    return biases


def _checked(name: str, value: Any, rule: Rule) -> Any:
    # A NumPy number would round the limits to its own precision when compared.
    value, (expected, accepts) = value.item() if getattr(value, "shape", None) == () else value, rule
    if not accepts(value):
        raise KilnError(f"{name} must be {expected}, not {reprlib.repr(value)}.")
    return value

"""Reads a config's rotary embedding. Every kind of scaling comes down to a factor for each frequency, and a gain."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile.config import Config
from kilnlm_compile.spec import Spec

MAX_THETA = 1e12


def rope_section(config: Config) -> Config:
    """transformers 4 writes `rope_scaling`, and keeps the theta outside it. 5 puts both in `rope_parameters`."""
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


def rope_type_key(rope: Config) -> str:
    return "rope_type" if "rope_type" in rope.values else "type"


def read_theta(config: Config, rope: Config, key: str, default: float) -> float:
    return rope.number("rope_theta", config.number(key, default, low=1.001, high=MAX_THETA), low=1.001, high=MAX_THETA)


def with_rope(spec: Spec, config: Config, rope: Config, kind: str | None = None) -> Spec:
    """The spec's own theta is the default. `kind` overrides the type that `rope` names."""
    spec = replace(spec, rope_theta=read_theta(config, rope, "rope_theta", spec.rope_theta))
    if kind is None:
        rope.only(rope_type_key(rope), *SCALINGS)
    kind = kind or rope.get(rope_type_key(rope), str, "default")
    key = "original_max_position_embeddings"
    return SCALINGS[kind](spec, rope, config.count(key, rope.count(key, spec.max_positions)))


def _default(spec: Spec, rope: Config, original: int) -> Spec:
    rope.only("factor", 1)
    return spec


def _linear(spec: Spec, rope: Config, original: int) -> Spec:
    factor = rope.number("factor", low=1)
    return _stretched(replace(spec, rope_factors=(factor,) * (spec.rotated_dims // 2)), original * factor)


def _llama3(spec: Spec, rope: Config, original: int) -> Spec:
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor", low=math.nextafter(low, math.inf))
    turns = original * spec.rope_frequencies() / math.tau
    return replace(spec, rope_factors=_blend((turns - low) / (high - low), rope.number("factor", low=1)))


def _yarn(spec: Spec, rope: Config, original: int) -> Spec:
    factor = rope.number("factor", spec.max_positions / original, low=1)

    def pair_that_turns(times: float) -> float:
        return spec.rotated_dims * math.log(original / (times * math.tau)) / (2 * math.log(spec.rope_theta))

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1

    first, last = pair_that_turns(rope.number("beta_fast", 0) or 32), pair_that_turns(rope.number("beta_slow", 0) or 1)
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.rotated_dims - 1)
    kept = 1 - (np.arange(spec.rotated_dims // 2) - first) / (last - first or 0.001)
    weights = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return replace(
        _stretched(spec, original * factor),
        rope_factors=_blend(kept, factor),
        rope_gain=rope.number("attention_factor", gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)),
    )


def _longrope(spec: Spec, rope: Config, original: int) -> Spec:
    for key in "short_mscale", "long_mscale":
        rope.only(key)
    factor = max(rope.number("factor", spec.max_positions / original), 1)
    return replace(
        spec,
        rope_factors=_listed(spec, rope, "short_factor"),
        long_rope_factors=_listed(spec, rope, "long_factor"),
        rope_switch=original,
        rope_gain=rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))),
    )


def _factors(spec: Spec, rope: Config, original: int) -> Spec:
    """GGUF files hold the factors themselves."""
    return replace(spec, rope_factors=_listed(spec, rope, "factors"))


SCALINGS: dict[str, Callable[[Spec, Config, int], Spec]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "factors": _factors,
}
"""Each also gets the context that the model was first trained on."""


def _stretched(spec: Spec, positions: float) -> Spec:
    """A config that opts in to scaling often keeps its old limit."""
    return replace(spec, max_positions=max(spec.max_positions, int(positions)))


def _blend(kept: NDArray[np.float64], factor: float) -> tuple[float, ...]:
    """The factors of frequencies that are this share unscaled."""
    kept = kept.clip(0, 1)
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())


def _listed(spec: Spec, rope: Config, key: str) -> tuple[float, ...]:
    values = rope.get(key, list[float])
    if len(values) != spec.rotated_dims // 2 or not all(0 < value < math.inf for value in values):
        raise rope.error(key, f"should be {spec.rotated_dims // 2} positive numbers, one for each rotary pair")
    return tuple(values)

"""Turns GGUF metadata back into the config that llama.cpp's converter started from."""

from collections.abc import Callable, Container
from typing import Any

from kilnlm_compile.config import Config
from kilnlm_compile.families import FULL, MAX_LAYERS, SLIDING
from kilnlm_compile.rope import MAX_THETA

# Each architecture's `model_type`. Mistral and Aquila are stored as `llama`.
MODEL_TYPES = {name: name for name in ("llama", "phi3", "qwen2", "qwen3", "gemma2")} | {"gemma3": "gemma3_text"}
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
SOFTCAPS = ("attn_logit_softcapping", "final_logit_softcapping")
YARN_SETTINGS = {
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Any other key of the architecture is refused, unless it is zero.
KNOWN_KEYS = {
    *SIZES,
    *SOFTCAPS,
    *YARN_SETTINGS,
    *(f"attention.{key}" for key in ("head_count_kv", "key_length", "value_length", "layer_norm_rms_epsilon")),
    *(f"attention.{key}" for key in ("causal", "sliding_window", "sliding_window_pattern")),
    *(f"rope.{key}" for key in ("dimension_count", "freq_base", "freq_base_swa", "scale_linear")),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "original_context_length", "finetuned")),
    "vocab_size",
}
FREQUENCY_FACTORS, SHORT_FACTORS, LONG_FACTORS = ROPE_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
# The files do not record how Gemma scales its scores. Like llama.cpp, this knows the 27B models by their depth.
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
GEMMA_GLOBAL_EVERY = {"gemma2": 2, "gemma3": 6}


def transformers_config(
    metadata: Config, vocab_size: int, tensors: Container[str], vector: Callable[[str], list[float]]
) -> Config:
    """`vector` reads one of the `tensors`."""
    metadata.only("general.type", "model")
    architecture = metadata.get("general.architecture", str)
    metadata.only("general.architecture", *MODEL_TYPES)
    own = section(metadata, architecture)
    for key in own.values.keys() - KNOWN_KEYS:
        own.only(key, 0)
    own.only("attention.causal", True)

    values: dict[str, Any] = {name: own.count(key) for key, name in SIZES.items()}
    heads = values["num_attention_heads"]
    head_dim = own.count("attention.key_length", values["hidden_size"] // heads)
    own.only("attention.value_length", head_dim)
    values |= {
        "model_type": MODEL_TYPES[architecture],
        "_name_or_path": metadata.get("general.name", str, ""),
        "vocab_size": vocab_size,
        "num_key_value_heads": own.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": own.get("attention.sliding_window", int, 0) or None,
        "rope_parameters": _rope(own, head_dim, {name: vector(name) for name in ROPE_TENSORS if name in tensors}),
    }
    if architecture in GEMMA_GLOBAL_EVERY:
        values |= _gemma(own, architecture, values)
        return Config(metadata.path, values)
    for key in *SOFTCAPS, "attention.sliding_window_pattern", "rope.freq_base_swa":
        own.only(key)
    if architecture == "llama" and values["sliding_window"]:
        values["model_type"] = "mistral"
    elif architecture != "phi3":
        own.only("attention.sliding_window", 0)
    return Config(metadata.path, values)


def section(metadata: Config, name: str) -> Config:
    """GGUF's keys are flat, with dots in them."""
    prefix = f"{name}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Config(metadata.path, values, prefix)


def _plain_rope(own: Config, theta: str) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": own.number(theta, 10_000, high=MAX_THETA)}


def _rope(own: Config, head_dim: int, factors: dict[str, list[float]]) -> dict[str, Any]:
    rope = _plain_rope(own, "rope.freq_base")
    if (rotated := own.count("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    own.only("rope.scaling.type", "none", "linear", "yarn", "longrope")
    # As in llama.cpp, a factor with no type is linear, and one of zero is none.
    kind = own.get("rope.scaling.type", str, "linear")
    factor = own.number("rope.scaling.factor", own.number("rope.scale_linear", 1)) or 1
    if factors and kind in ("linear", "yarn") and factor != 1:
        raise own.error("rope.scaling.factor", f"is {factor} beside {', '.join(factors)}, and kilnlm supports only one")
    if kind == "longrope" or factors.keys() - {FREQUENCY_FACTORS}:
        if factors.keys() != {SHORT_FACTORS, LONG_FACTORS}:
            raise own.error("rope.scaling.type", f"is longrope, which needs just {SHORT_FACTORS} and {LONG_FACTORS}")
        return rope | {
            "rope_type": "longrope",
            "short_factor": factors[SHORT_FACTORS],
            "long_factor": factors[LONG_FACTORS],
            "original_max_position_embeddings": own.count("rope.scaling.original_context_length"),
            "attention_factor": own.number("rope.scaling.attn_factor", 1),
        }
    own.only("rope.scaling.attn_factor", 1)
    if factors:
        return rope | {"rope_type": "factors", "factors": factors[FREQUENCY_FACTORS]}
    if kind == "none" or factor == 1:
        return rope
    if kind == "yarn":
        original = own.count("rope.scaling.original_context_length", own.count("context_length"))
        rope["original_max_position_embeddings"] = original
        rope |= {name: own.values[key] for key, name in YARN_SETTINGS.items() if key in own.values}
    return rope | {"rope_type": kind, "factor": factor}


def _gemma(own: Config, architecture: str, values: dict[str, Any]) -> dict[str, Any]:
    """The defaults are llama.cpp's."""
    layers, rope = own.count("block_count", high=MAX_LAYERS), values["rope_parameters"]
    if architecture == "gemma2":
        own.only("rope.freq_base_swa", rope["rope_theta"])
        window, caps = values["sliding_window"] or 4096, (50, 30)
    else:
        rope = {FULL: rope, SLIDING: _plain_rope(own, "rope.freq_base_swa")}
        window, caps = values["sliding_window"], (0, 0)
    slides = own.values.get("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = own.count("attention.sliding_window_pattern", GEMMA_GLOBAL_EVERY[architecture])
        slides = [(index + 1) % period for index in range(layers)]
    width = values["hidden_size"] // values["num_attention_heads"]
    return {key: own.number(key, cap) or None for key, cap in zip(SOFTCAPS, caps, strict=True)} | {
        "sliding_window": window,
        "layer_types": [SLIDING if window and slide else FULL for slide in slides],
        "rope_parameters": rope,
        "query_pre_attn_scalar": width if layers == GEMMA_27B_LAYERS[architecture] else values["head_dim"],
    }

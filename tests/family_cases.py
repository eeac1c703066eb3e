"""A tiny config for each family, with every one of its features on, and the config that turns each feature off."""

from typing import NamedTuple

WINDOW, SWITCH, POSITIONS = 40, 70, 640
NO_SCALING = {"rope_scaling": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "su", "short_factor": [1 + n / 8 for n in range(12)], "long_factor": [2.0 + n for n in range(12)]}
GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 49, "tie_word_embeddings": True}


class Family(NamedTuple):
    config: dict
    without: tuple[dict, ...] = ()
    neutral: dict = {}  # noqa: RUF012
    """The value that stops each of these tensors from having an effect."""


FAMILIES = {
    "llama": Family({"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}, (NO_SCALING,)),
    "mistral": Family({"sliding_window": WINDOW}, ({"sliding_window": None}, {"sliding_window": WINDOW + 1})),
    "phi3": Family(
        {
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "pad_token_id": None,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": SWITCH,
            "rope_scaling": LONGROPE,
        },
        (
            {"rope_scaling": LONGROPE | {"attention_factor": 1.0}},
            {"rope_scaling": LONGROPE | {"long_factor": LONGROPE["short_factor"]}},
        ),
    ),
    "qwen2": Family(
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": POSITIONS // 4}},
        (NO_SCALING,),
        {"q_proj.bias": 0, "k_proj.bias": 0, "v_proj.bias": 0},
    ),
    "qwen3": Family(
        {"head_dim": 32, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
        ({"use_sliding_window": False}, {"max_window_layers": 0}),
        {"q_norm.weight": 1, "k_norm.weight": 1},
    ),
    "gemma2": Family(
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
        ({"attn_logit_softcapping": None}, {"final_logit_softcapping": None}, {"query_pre_attn_scalar": 16}),
        {"post_attention_layernorm.weight": 1, "post_feedforward_layernorm.weight": 1},
    ),
    "gemma3_text": Family(
        GEMMA
        | {"sliding_window_pattern": 2, "rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        (NO_SCALING, {"rope_local_base_freq": 500}, {"sliding_window_pattern": 3}, {"hidden_activation": "silu"}),
        {"q_norm.weight": 1, "k_norm.weight": 1},
    ),
}

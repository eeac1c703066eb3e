"""Configs become the specs that transformers reads from them, or are refused by name."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from checkpoints import REAL_CONFIGS, TINY_CONFIG
from kilnlm import KilnError
from kilnlm_compile.config import Config
from kilnlm_compile.families import read_spec

SPARSE = {"vocab_size": 500, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 7}
SPARSE |= {"num_attention_heads": 8}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FACTORS = {"short_factor": [1 + n / 50 for n in range(16)], "long_factor": [1.0 + n for n in range(16)]}


def spec_of(values):
    return read_spec(Config(Path("config.json"), {"model_type": "llama"} | values))


def check_against_transformers(values):
    values = {"model_type": "llama"} | values
    # transformers has no class for Aquila, whose mathematics is Llama's.
    whole = AutoConfig.for_model(
        **copy.deepcopy(values) | {"model_type": values["model_type"].replace("aquila", "llama")}
    )
    spec, reference = spec_of(values), whole.get_text_config()
    dim = getattr(reference, "head_dim", None) or reference.hidden_size // reference.num_attention_heads
    window = getattr(reference, "sliding_window", None)
    types = getattr(reference, "layer_types", None) or ["sliding_attention"] * reference.num_hidden_layers
    expected = {
        "vocab_size": reference.vocab_size,
        "hidden_size": reference.hidden_size,
        "intermediate_size": reference.intermediate_size,
        "layers": reference.num_hidden_layers,
        "heads": reference.num_attention_heads,
        "kv_heads": reference.num_key_value_heads,
        "head_dim": dim,
        "norm_eps": reference.rms_norm_eps,
        "tied_embeddings": whole.tie_word_embeddings,
        "window": window,
        "sliding_layers": tuple(layer for layer, kind in enumerate(types) if window and kind == "sliding_attention"),
        "score_cap": getattr(reference, "attn_logit_softcapping", None),
        "logit_cap": getattr(reference, "final_logit_softcapping", None),
    }
    assert {name: getattr(spec, name) for name in expected} == expected
    assert spec.max_positions >= reference.max_position_embeddings

    for kind in ("full_attention", "sliding_attention") if spec.family == "gemma3" else (None,):
        rope, slides = reference.rope_parameters.get(kind, reference.rope_parameters), kind == "sliding_attention"
        rotated = int(dim * rope.get("partial_rotary_factor", 1))
        for length in 1, 10**7:
            frequencies, gain = rope["rope_theta"] ** -(np.arange(0, rotated, 2) / rotated), 1
            if rope["rope_type"] != "default":
                frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](reference, seq_len=length, layer_type=kind)
            ours = spec.rope_frequencies(sliding=slides, long=length > (spec.rope_switch or length))
            np.testing.assert_allclose(ours, frequencies, rtol=2e-6)
            assert slides or spec.rope_gain == pytest.approx(gain)
    # The same model, as transformers 5 writes it.
    assert spec_of(json.loads(whole.to_json_string()) | {"model_type": values["model_type"]}) == spec


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"head_dim": None, "num_key_value_heads": None, "rope_scaling": None, "pretraining_tp": 2},
        {"rope_theta": 100000, "tie_word_embeddings": True, "head_dim": 80},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "default"}},
        {"rope_theta": 2e4, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": YARN | {"beta_fast": 16, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": {"rope_type": "longrope", "original_max_position_embeddings": 64, **FACTORS}},
        {"model_type": "mistral"},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "phi3", "max_position_embeddings": 9000, "rope_scaling": {"type": "yarn", **FACTORS}},
        {"model_type": "qwen2", "num_key_value_heads": 2, "rope_scaling": YARN},
        {"model_type": "qwen3", "num_key_value_heads": 2, "use_sliding_window": True, "max_window_layers": 3},
        {"model_type": "gemma2"},
        {"model_type": "gemma2", "attn_logit_softcapping": None, "layer_types": ["full_attention"] * 7},
        {"model_type": "gemma3_text", "sliding_window_pattern": 3, "rope_local_base_freq": 500},
    ],
)
def test_a_sparse_config_reads_as_in_transformers(values):
    check_against_transformers(SPARSE | values)


@pytest.mark.parametrize("path", REAL_CONFIGS, ids=lambda path: path.parent.name)
def test_a_real_config_reads_as_in_transformers(path):
    values = json.loads(path.read_text())
    if "model_type" in values:
        check_against_transformers(values)
    else:
        with pytest.raises(KilnError, match="model_type is missing"):
            read_spec(Config.read(path))


@pytest.mark.parametrize(("model_type", "longest"), [("llama", 2048), ("gemma3_text", 512)])
def test_linear_scaling_stretches_a_limit_that_does_not_count_it(model_type, longest):
    scaling = {"model_type": model_type, "rope_scaling": {"type": "linear", "factor": 4.0}}
    assert spec_of(TINY_CONFIG | scaling).max_positions == longest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2".*Supported: llama'),
        ({"model_type": None}, "model_type is missing. Supported: llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is .*SequenceClassification"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rope_scaling.low_freq_factor is missing"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_scaling.type is "dynamic"'),
        ({"rope_scaling": {"type": "longrope", **FACTORS}}, "short_factor should be 8 positive numbers"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "partial_rotary_factor is 0.2"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias is true"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types should be"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, 'hidden_activation is "gelu"'),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor is 2.0"),
        ({"rope_parameters": {"rope_type": "mrope", "rope_theta": 1e4}}, 'rope_parameters.rope_type is "mrope"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"is_causal": False}, "is_causal is false"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config is"),
        ({"rope_interleaved": True}, "rope_interleaved is true"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"mlp_bias": True}, "mlp_bias is true"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"sliding_window": 64}, "sliding_window is 64"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config .* already quantized"),
        ({"hidden_size": 80}, "hidden_size is 80.* multiple of 32"),
        ({"intermediate_size": 100}, "intermediate_size is 100.* multiple of 32"),
        ({"head_dim": 24}, "head_dim is 24.* multiple of 16"),
        ({"head_dim": 272}, "head_dim is 272.* at most 256"),
        ({"num_attention_heads": 3, "num_key_value_heads": 1}, "x head_dim is 48.* multiple of 32"),
        ({"num_key_value_heads": 4}, "num_attention_heads is 6.* multiple of 4"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ({"num_hidden_layers": None}, "num_hidden_layers is missing"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"vocab_size": "301"}, "vocab_size should be int, not str"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings should be bool"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"rope_theta": 0}, "rope_theta is 0"),
    ],
)
def test_unsupported_setting_is_refused_by_name(change, message):
    with pytest.raises(KilnError, match=f"^config.json: .*{message}"):
        spec_of(TINY_CONFIG | change)

"""Configs become the specs that transformers reads from them, or are refused by name."""

from pathlib import Path

import pytest
from transformers import LlamaConfig

from checkpoints import TINY_CONFIG
from kilnlm import KilnError
from kilnlm_compile.config import Config
from kilnlm_compile.families import read_spec
from kilnlm_compile.spec import Spec

SPARSE = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 3}
SPARSE |= {"num_attention_heads": 4}


def spec_of(values):
    return read_spec(Config(Path("config.json"), {"model_type": "llama"} | values))


@pytest.mark.parametrize(
    "values",
    [
        SPARSE,
        SPARSE | {"head_dim": None, "num_key_value_heads": None, "rope_scaling": None, "pretraining_tp": 2},
        SPARSE | {"rope_theta": 100000, "tie_word_embeddings": True, "head_dim": 80},
        SPARSE | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "default"}},
        SPARSE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        SPARSE | {"rope_theta": 2e4, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        TINY_CONFIG,
    ],
)
def test_spec_agrees_with_transformers(values):
    spec = spec_of(values)
    reference = LlamaConfig(**values)
    assert spec == Spec(
        family="llama",
        vocab_size=reference.vocab_size,
        hidden_size=reference.hidden_size,
        intermediate_size=reference.intermediate_size,
        layers=reference.num_hidden_layers,
        heads=reference.num_attention_heads,
        kv_heads=reference.num_key_value_heads,
        head_dim=reference.head_dim,
        norm_eps=reference.rms_norm_eps,
        rope_theta=reference.rope_parameters["rope_theta"],
        max_positions=reference.max_position_embeddings,
        tied_embeddings=reference.tie_word_embeddings,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2".*Supported: llama'),
        ({"model_type": None}, "model_type is missing. Supported: llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is .*SequenceClassification"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 'rope_scaling.rope_type is "llama3"'),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 'rope_scaling.type is "linear"'),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor is 2.0"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, 'rope_parameters.rope_type is "yarn"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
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

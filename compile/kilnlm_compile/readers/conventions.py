"""Undoes what llama.cpp and MLC LLM both do to transformers' tensors."""

from collections.abc import Iterable

import numpy as np

from kilnlm_compile.checkpoint import StoredTensor
from kilnlm_compile.config import Config
from kilnlm_compile.readers.stored import distinct

QKV, GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"


def restore(named: Iterable[tuple[str, StoredTensor]], config: Config) -> dict[str, StoredTensor]:
    """Splits the matrices that only Phi-3 keeps fused, and takes the added one off Gemma's norms."""
    family = config.get("model_type", str)

    def parts(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
        fused = next((module for module in (QKV, GATE_UP) if f".{module}." in name), None)
        if family.startswith("gemma") and name.endswith("norm.weight"):
            return {name: tensor.plus(lambda start, stop: np.array(-1, np.float32))}
        if fused and family != "phi3":
            return {name.replace(fused, module): part for module, part in _split(tensor, fused, config).items()}
        return {name: tensor}

    return distinct(part for name, tensor in named for part in parts(name, tensor).items())


def head_size(config: Config) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def _split(tensor: StoredTensor, fused: str, config: Config) -> dict[str, StoredTensor]:
    if fused == GATE_UP:
        sizes = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), config.count("intermediate_size"))
    else:
        heads = config.count("num_attention_heads")
        counts = heads, *[config.count("num_key_value_heads", heads)] * 2
        sizes = {f"self_attn.{part}_proj": count * head_size(config) for part, count in zip("qkv", counts, strict=True)}
    tensor.expect((sum(sizes.values()), *tensor.shape[1:]), config.path.name)
    return dict(zip(sizes, tensor.split(sizes.values()), strict=True))

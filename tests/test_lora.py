"""A merged adapter gives the logits that PEFT gives with the adapter beside the model."""

import re
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints import edit_json, make_checkpoint
from exports import compiled, tensors_of, write_gguf
from kilnlm import KilnError
from kilnlm_compile.source import locate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")
TIED = {"tie_word_embeddings": True}
TOKENS = torch.arange(3, 23)[None]
UP = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


def train(checkpoint, folder, *, safe=True, **settings):
    """Saves an adapter whose weights are random, and returns its logits."""
    torch.manual_seed(0)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint), config).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += torch.randn_like(weight) / 20
        model.save_pretrained(folder, safe_serialization=safe)
        return model(TOKENS).logits


@pytest.fixture(scope="module")
def saved_adapter(tiny_checkpoint, tmp_path_factory):
    train(tiny_checkpoint, folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("base_config", "settings"),
    [
        ({}, {"safe": False}),
        ({}, {"target_modules": "all-linear", "use_rslora": True}),
        ({}, {"target_modules": ["k_proj", "down_proj"], "use_dora": True, "layers_to_transform": [1]}),
        ({}, {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "alpha_pattern": {"v_.*": 3, "proj": 99}}),
        ({}, {"modules_to_save": ["input_layernorm", "embed_tokens"]}),
        ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
        (TIED, {"target_modules": ["embed_tokens"]}),
        (TIED, {"target_modules": ["lm_head"]}),
        (TIED, {"modules_to_save": ["lm_head"]}),
        ({"model_type": "qwen2"}, {"bias": "all"}),
    ],
    ids=str,
)
def test_logits_are_those_of_peft(tiny_checkpoint, tmp_path, base_config, settings):
    base = make_checkpoint(tmp_path / "base", **base_config) if base_config else tiny_checkpoint
    expected = train(base, tmp_path / "adapter", **settings)
    merged = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**locate(str(base), str(tmp_path / "adapter")).config.values)
    )
    merged.load_state_dict({name: torch.tensor(v) for name, v in tensors_of(base, tmp_path / "adapter").items()})
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-3, rtol=0)


def test_a_text_model_beside_a_vision_model(tiny_checkpoint, checkpoint_copy, adapter):
    """transformers saves its weights under one layout of names, and PEFT the adapter under another."""
    expected = tensors_of(tiny_checkpoint, adapter)
    for path, old, new, vision in [
        (checkpoint_copy / "model.safetensors", "^", "language_model.", "vision_tower.weight"),
        (adapter / "adapter_model.safetensors", "layers", "language_model.layers", "model.vision_tower.lora_A.weight"),
    ]:
        tensors = {re.sub(old, new, name): values for name, values in load_file(path).items()}
        save_file(tensors | {vision: torch.ones(2, 2)}, path)
    np.testing.assert_equal(tensors_of(checkpoint_copy, adapter), expected)


def test_on_a_quantized_base_only_the_changed_matrices_are_rounded_again(tiny_checkpoint, adapter, tmp_path):
    base = write_gguf(tiny_checkpoint, tmp_path / "tiny.gguf", {"": "Q8_0"})
    plain, merged = compiled(base, tmp_path / "a", quant=None), compiled(base, tmp_path / "b", quant=None, lora=adapter)
    assert (merged.manifest["name"], merged.manifest["quant"]) == ("tiny+adapter", "q8")
    changed = {name for name in plain.manifest["tensors"] if plain.tensor(name) != merged.tensor(name)}
    assert changed == {f"layers.{layer}.qkv.{part}" for layer in "01" for part in ("0", "gain")}


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_the_adapters_own_template_wins(tiny_checkpoint, adapter, tmp_path, with_tokenizer):
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    if with_tokenizer:
        shutil.copy(tiny_checkpoint / "tokenizer.json", adapter)
    artifact = compiled(tiny_checkpoint, tmp_path / "out", lora=adapter)
    assert (artifact.folder / "chat_template.jinja").read_text() == "{{ messages[0].content }}!"


def test_an_adapters_tokenizer_with_no_template_keeps_the_bases(tiny_checkpoint, adapter, tmp_path):
    shutil.copy(tiny_checkpoint / "tokenizer.json", adapter)
    folders = compiled(tiny_checkpoint, tmp_path / "out", lora=adapter).folder, tiny_checkpoint
    assert len({(folder / "chat_template.jinja").read_text() for folder in folders}) == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"task_type": "SEQ_CLS"}, 'task_type is "SEQ_CLS"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({"lora_bias": True}, "lora_bias is true"),
        ({"layer_replication": [[0, 2]]}, "layer_replication is"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is"),
        ({"a_later_feature": 1}, "a_later_feature is 1"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"r": 8}, r"lora_A.weight has shape \[4, 96\], but adapter_config.json.* implies \[8, 96\]"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
    ],
    ids=str,
)
def test_setting_that_is_refused(tiny_checkpoint, adapter, tmp_path, setting, message):
    edit_json(adapter / "adapter_config.json", **setting)
    with pytest.raises(KilnError, match=message):
        compiled(tiny_checkpoint, tmp_path / "out", lora=adapter)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (UP, torch.nan, "holds NaN"),
        (UP.replace("layers.0", "layers.2"), 0.0, "has no place in tiny"),
        (UP.removeprefix("base_model.model."), 0.0, f"is also in adapter_model.safetensors, as {UP}"),
    ],
)
def test_bad_tensor(tiny_checkpoint, adapter, tmp_path, name, value, message):
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {name: torch.full((96, 4), value)}, path)
    with pytest.raises(KilnError, match=f"adapter_model.safetensors: tensor {name} {message}"):
        compiled(tiny_checkpoint, tmp_path / "out", lora=adapter)


def test_model_and_adapter_the_wrong_way_round(tiny_checkpoint, adapter):
    with pytest.raises(KilnError, match=r"is an adapter.*--lora"):
        locate(str(adapter))
    with pytest.raises(KilnError, match="is not a PEFT adapter"):
        locate(str(tiny_checkpoint), str(tiny_checkpoint))

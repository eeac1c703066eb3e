"""An MLC LLM folder gives the model that it was converted from, with the weights that MLC would use."""

import json

import ml_dtypes
import numpy as np
import pytest

from checkpoints import CHATML, edit_json, make_checkpoint
from exports import MLC_CHATML, assert_holds_exactly, assert_same_model, compiled, edited_copy, mlc_groups, write_mlc
from family_cases import GEMMA
from kilnlm import KilnError
from kilnlm.dialect import compile_template
from kilnlm_compile.source import locate
from text_cases import chat

CONFIG = "mlc-chat-config.json"
UP = "model.layers.1.mlp.gate_up_proj"
CONFIGS = {
    "llama": {"tie_word_embeddings": True, "rope_theta": 500},
    "mistral": {"sliding_window": 40},
    "phi3": {"pad_token_id": None},
    "qwen2": {"rope_theta": 500},
    "qwen3": {"head_dim": 32},
    "gemma2": GEMMA | {"final_logit_softcapping": 9.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
}


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return write_mlc(tiny_checkpoint, tmp_path / "mlc", "q4f16_1")


@pytest.mark.parametrize("family", CONFIGS)
def test_same_artifact_as_from_safetensors(tmp_path, family):
    checkpoint = make_checkpoint(tmp_path / family, model_type=family, **CONFIGS[family])
    artifact = compiled(write_mlc(checkpoint, tmp_path / "mlc", "q0f16"), tmp_path / "a", quant=None)
    assert_same_model(artifact, compiled(checkpoint, tmp_path / "b"))
    assert artifact.manifest["sampling"] == {"temperature": 0.5, "top_k": 0, "top_p": 0.9}


@pytest.mark.parametrize(
    ("quantization", "computed", "stored"),
    [("q4f16_1", np.float16, np.float16), ("q4f32_1", np.float32, ml_dtypes.bfloat16)],
)
def test_codes_are_kept(tiny_checkpoint, tmp_path, quantization, computed, stored):
    def rounded(_, values):
        codes, scales = mlc_groups(values, computed)
        return (codes.astype(np.float32) - 7) * scales.astype(stored).astype(np.float32).repeat(32, 1)

    folder = write_mlc(tiny_checkpoint, tmp_path / "mlc", quantization)
    (folder / "tensor-cache.json").rename(folder / "ndarray-cache.json")
    expected = edited_copy(tiny_checkpoint, tmp_path / "rounded", rounded)
    assert_holds_exactly(compiled(folder, tmp_path / "a", quant=None, calibrate=None), expected, lambda _: 4)
    assert_same_model(compiled(folder, tmp_path / "a", quant="q8"), compiled(expected, tmp_path / "b", quant="q8"))


def test_attention_sinks_limit_the_context_to_the_window(folder):
    model = json.loads((folder / CONFIG).read_text())["model_config"]
    model |= {"sliding_window_size": 64, "attention_sink_size": 4, "context_window_size": -1}
    edit_json(folder / CONFIG, model_type="mistral", model_config=model)
    assert locate(str(folder)).config.values["max_position_embeddings"] == 64


LLAMA_2 = {
    "system_template": "[INST] <<SYS>>\n{system_message}\n<</SYS>>\n\n",
    "system_prefix_token_ids": [0],
    "add_role_after_system_message": False,
    "roles": {"user": "[INST]", "assistant": "[/INST]"},
    "role_templates": {"user": '"{user_message}"{function_string}'},
    "seps": [" ", "</s>"],
    "role_content_sep": " ",
    "role_empty_sep": " ",
}


@pytest.mark.parametrize(
    ("conversation", "messages", "expected"),
    [
        (MLC_CHATML, chat("A", "B", "C", system="S"), compile_template(CHATML, {})(chat("A", "B", "C", system="S"))),
        (MLC_CHATML, chat("A"), compile_template(CHATML, {})(chat("A", system="Be brief."))),
        (
            MLC_CHATML | {"strip_reasoning_in_history": True},
            chat("A", "<think>Hm</think>\n\nB", "C", "<think>So</think>D", system="S"),
            compile_template(CHATML, {})(chat("A", "B", "C", "<think>So</think>D", system="S")),
        ),
        (
            LLAMA_2,
            chat("A", "B", "C", system="S"),
            '<|endoftext|>[INST] <<SYS>>\nS\n<</SYS>>\n\n"A" [/INST] B</s>[INST] "C" [/INST] ',
        ),
    ],
)
def test_conversation_format_serves_as_the_template(folder, conversation, messages, expected):
    edit_json(folder / CONFIG, conv_template=conversation)
    template = locate(str(folder)).tokenizer().files["chat_template.jinja"].decode()
    assert compile_template(template, {})(messages) == expected


def test_the_models_own_template_wins_and_only_control_tokens_stop(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    edit_json(folder / CONFIG, conv_template=MLC_CHATML | {"stop_token_ids": [0, 50]})
    artifact = compiled(folder, tmp_path / "out")
    assert (artifact.folder / "chat_template.jinja").read_text() == CHATML
    assert artifact.manifest["stop_token_ids"] == [0, 2]


def replacing(old, new):
    return lambda data: data.replace(old.encode(), new.encode())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (CONFIG, replacing("q4f16_1", "q3f16_1"), 'quantization is "q3f16_1".*"q4f16_1"'),
        (CONFIG, replacing('"llama"', '"rwkv6"'), 'model_type is "rwkv6"'),
        (CONFIG, replacing(": 160", ": 128"), rf"{UP[:13]}.*has shape \[320, 96\], but {CONFIG} implies \[256, 96\]"),
        (CONFIG, lambda data: data[:-1], f"{CONFIG} is not valid JSON"),
        ("tensor-cache.json", None, "has no tensor-cache.json"),
        ("tensor-cache.json", replacing("byteOffset", "at"), "tensor-cache.json is damaged"),
        ("tensor-cache.json", replacing(f"{UP}.q_scale", "other"), f"lacks its {UP}.q_scale"),
        ("tensor-cache.json", replacing("uint32", "int8"), "is int8"),
        ("params_shard_0.bin", None, "has no params_shard_0.bin, which tensor-cache.json lists"),
        ("params_shard_0.bin", lambda data: data[:-1], "params_shard_0.bin is cut off"),
        ("params_shard_0.bin", lambda data: b"\xff" * len(data), "params_shard_0.bin: tensor .* holds NaN"),
        ("params_shard_0.bin", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_bad_folder(folder, tmp_path, file, change, message):
    if change:
        (folder / file).write_bytes(change((folder / file).read_bytes()))
    else:
        (folder / file).unlink()
    with pytest.raises(KilnError, match=message):
        compiled(folder, tmp_path / "out", quant=None)

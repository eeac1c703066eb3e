"""A checkpoint of transformers as llama.cpp and MLC LLM store it, written with their own containers and name tables."""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

from checkpoints import CHATML, SPECIAL_TOKENS, folder_contents
from kilnlm_compile.formats import F16, Format, Quantized
from kilnlm_compile.mapping import map_tensors
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.source import locate
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import describe_weights

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def stored_tensors(checkpoint, family):
    """Both projects add Gemma's one to its norms."""
    tensors = load_file(checkpoint / "model.safetensors")
    return {name: v + 1 if "gemma" in family and "norm" in name else v for name, v in tensors.items()}


def write_gguf(checkpoint, path, types=None, *, metadata=(), changes=(), **writer_options):
    """`types` gives a matrix's type by the first pattern that its name holds. The default is F32."""
    config = AutoConfig.from_pretrained(checkpoint)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if window := getattr(config, "sliding_window", None):
        writer.add_sliding_window(window)
    _add_tokenizer(writer, json.loads((checkpoint / "tokenizer.json").read_text())["model"])
    for key, value in dict(metadata).items():
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for name, values in stored_tensors(checkpoint, architecture).items():
        if architecture == "llama" and re.search(r"[qk]_proj", name):
            values = values.reshape(-1, 2, head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    for name, values in (tensors | dict(changes)).items():
        if values is not None:
            kind = next((kind for part, kind in (types or {}).items() if part in name and values.ndim == 2), "F32")
            kind = gguf.GGMLQuantizationType[kind]
            writer.add_tensor(name, values if values.dtype != np.float32 else gguf.quantize(values, kind), None, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, model):
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in SPECIAL_TOKENS else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHATML)


MLC_CHATML = {
    "system_template": "<|im_start|>system\n{system_message}<|im_end|>\n",
    "system_message": "Be brief.",
    "roles": {"user": "<|im_start|>user", "assistant": "<|im_start|>assistant"},
    "seps": ["<|im_end|>\n"],
    "role_content_sep": "\n",
    "role_empty_sep": "\n",
    "stop_str": ["<|im_end|>"],
    "stop_token_ids": [2],
}
MLC_PHI_NAMES = {
    "model.embed_tokens": "transformer.embd",
    "model.layers": "transformer.h",
    "model.norm": "transformer.norm",
    "input_layernorm": "ln",
    "self_attn.o_proj": "mixer.out_proj",
    "self_attn": "mixer",
}


def mlc_groups(values, dtype):
    """The codes and scales of `GroupQuantize`, for four bits."""
    groups = values.astype(dtype).reshape(len(values), -1, 32)
    scales = np.abs(groups).max(2) / dtype(7)
    return np.rint(groups / scales[..., None] + 7).clip(0, 14).astype(np.uint32).reshape(values.shape), scales


def write_mlc(checkpoint, folder, quantization):
    from tvm.contrib import tvmjs

    config = json.loads((checkpoint / "config.json").read_text())
    family, dtype = config["model_type"], np.float32 if "f32" in quantization else np.float16
    tensors, stored = stored_tensors(checkpoint, family), {}
    fusions = {"gate_up_proj": ["gate_proj", "up_proj"]}
    if family != "gemma3_text":
        fusions["c_attn" if "qwen" in family else "qkv_proj"] = ["q_proj", "k_proj", "v_proj"]
    for fused, parts in fusions.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            matrices = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(matrices)
    for name, values in tensors.items():
        for old, new in MLC_PHI_NAMES.items() if family == "phi3" else ():
            name = name.replace(old, new)
        name = f"language_model.{name}" if family == "gemma3_text" else name
        if values.ndim == 2 and quantization.startswith("q4"):
            codes, stored[name.replace(".weight", ".q_scale")] = mlc_groups(values, dtype)
            words = codes.reshape(len(codes), -1, 8) << np.arange(0, 32, 4, np.uint32)
            stored[name.replace(".weight", ".q_weight")] = words.sum(2, np.uint32)
        else:
            stored[name] = values.astype(dtype)
    tvmjs.dump_tensor_cache(stored, str(folder), encode_format="f32-to-bf16", show_progress=False)

    chat = {"model_type": family, "quantization": quantization, "model_config": _mlc_model_config(config)}
    chat |= {"conv_template": MLC_CHATML, "temperature": 0.5, "top_p": 0.9, "eos_token_id": 2}
    (folder / "mlc-chat-config.json").write_text(json.dumps(chat))
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(checkpoint / name, folder)
    return folder


def _mlc_model_config(config):
    """The fields of MLC's config classes."""
    family, rope = config["model_type"], config["rope_parameters"]
    rope = rope.get("full_attention", rope)
    keys = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers head_dim"
    keys += " rms_norm_eps vocab_size query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping"
    model = {key: config[key] for key in keys.split() if key in config}
    model |= {"context_window_size": config["max_position_embeddings"], "prefill_chunk_size": 128, "max_batch_size": 8}
    model["rope_theta" if "qwen" in family else "position_embedding_base"] = rope["rope_theta"]
    if "gemma" not in family:
        model["tie_word_embeddings"] = config["tie_word_embeddings"]
    if family in ("mistral", "gemma3_text"):
        model["sliding_window_size"] = config["sliding_window"] or -1
    if family == "gemma2":
        model["sliding_window"] = config["sliding_window"]
    if family == "gemma3_text":
        outer = {key: model.pop(key) for key in ("vocab_size", "max_batch_size")}
        return outer | {"text_config": model | {"rope_scaling": 0, "kwargs": {}}, "is_text_model": True}
    return model


def compiled(model, output, **options):
    """The artifact with no kernels, in f16 unless `quant` says otherwise."""
    return compile_model(model, output, **{"targets": (), "quant": "f16", "calibrate": False} | options)


def assert_same_model(actual, expected):
    for key in "spec", "quant", "stop_token_ids", "context_length", "tensors":
        assert actual.manifest[key] == expected.manifest[key], key
    assert folder_contents(actual.folder / "weights") == folder_contents(expected.folder / "weights")


def tensors_of(model, adapter=None):
    tensors = locate(str(model), adapter and str(adapter)).checkpoint().tensors
    return {name: tensor.whole() for name, tensor in tensors.items()}


def assert_holds_exactly(artifact, checkpoint, bits):
    """Each matrix of the artifact, whose width `bits` gives by its name, is the checkpoint's, with no rounding."""
    spec = Spec(**artifact.manifest["spec"])
    origins = map_tensors(locate(str(checkpoint)).checkpoint(), spec, describe_weights(spec, F16))
    for matrix, stack in origins.matrices.items():
        blocks = np.frombuffer(artifact.tensor(f"{matrix.name}.0"), np.uint32)
        format = Format("", bits(matrix.name))
        values = Quantized.unpack(format, blocks.reshape(-1, matrix.columns // 32, format.block_words)).values()
        np.testing.assert_array_equal(values[: matrix.rows], stack.read(range(matrix.rows)), matrix.name)


def edited_copy(checkpoint, folder, edit):
    """With `edit(name, values)` in place of each matrix."""
    path = shutil.copytree(checkpoint, folder) / "model.safetensors"
    save_file({name: edit(name, v) if v.ndim == 2 else v for name, v in load_file(path).items()}, path)
    return folder

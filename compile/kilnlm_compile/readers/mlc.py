"""Folders that MLC LLM's `convert_weight` and `gen_config` wrote, which is what WebLLM loads."""

import re
from functools import cached_property
from typing import Any

from kilnlm_compile.checkpoint import Checkpoint
from kilnlm_compile.config import Config
from kilnlm_compile.formats import F16, Q4, Format
from kilnlm_compile.readers.base import Source
from kilnlm_compile.readers.conventions import QKV, restore
from kilnlm_compile.readers.huggingface import fetch_tokenizer, read_config
from kilnlm_compile.readers.mlc_cache import read_cache
from kilnlm_compile.readers.mlc_template import jinja_template
from kilnlm_compile.readers.stored import text_model
from kilnlm_compile.rope import MAX_THETA
from kilnlm_compile.tokenizer import TokenizerExport, export_tokenizer

CONFIG_FILE = "mlc-chat-config.json"
QUANTIZATIONS = {"q4f16_1": Q4, "q4f32_1": Q4, "q4bf16_1": Q4, "q0f16": F16, "q0bf16": F16, "q0f32": F16}
MODEL_TYPES = ("llama", "mistral", "phi3", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text")
# Applied in order. Phi-3 has the `transformer` names, and Qwen `c_attn`.
RENAMES = {
    r"^transformer\.embd\.": "model.embed_tokens.",
    r"^transformer\.h\.": "model.layers.",
    r"^transformer\.": "model.",
    r"\.ln\.": ".input_layernorm.",
    r"\.mixer\.out_proj\.": ".self_attn.o_proj.",
    r"\.(mixer\.qkv_proj|self_attn\.c_attn)\.": f".{QKV}.",
}
# Settings of MLC's own engine, and those that are rewritten under transformers' names.
OWN_KEYS = {
    *("prefill_chunk_size", "max_batch_size", "tensor_parallel_shards", "pipeline_parallel_stages", "disaggregation"),
    *("dtype", "kwargs", "text_config", "is_text_model", "position_embedding_base", "context_window_size"),
    *("sliding_window_size", "attention_sink_size"),
}


class MlcSource(Source):
    @cached_property
    def config(self) -> Config:
        chat = self._chat
        self.stored_format()  # Refuses a quantization that kilnlm does not read.
        family = chat.get("model_type", str)
        chat.only("model_type", *MODEL_TYPES)
        outer = chat.section("model_config")
        # Gemma 3 nests its settings, and keeps those that MLC has no field for under `kwargs`.
        text = outer.section("text_config")
        model = Config(chat.path, text.section("kwargs").values | text.values | outer.values, outer.prefix)
        values: dict[str, Any] = {key: value for key, value in model.values.items() if key not in OWN_KEYS}
        values["model_type"] = "gemma3_text" if family == "gemma3" else family
        # MLC writes a zero for these where the model has none.
        for key in "rope_scaling", "original_max_position_embeddings":
            if not values.get(key):
                values.pop(key, None)
        if theta := model.number("position_embedding_base", 0, high=MAX_THETA):
            values["rope_theta"] = theta
        if (context := model.get("context_window_size", int, -1)) > 0:
            values.setdefault("max_position_embeddings", context)
        return Config(chat.path, values | _window(family, model, text), outer.prefix)

    def generation(self) -> Config:
        # A conversation format's ids suit the model that it was written for. To another they may be ordinary text.
        listed = self._conversation.get("stop_token_ids", list[int], [])
        controls = [token_id for token_id in listed if token_id in self._tokenizer.added_ids.values()]
        stops = self._chat.one_or_more("eos_token_id") + controls
        return Config(self._chat.path, self._chat.values | {"eos_token_id": stops})

    def tokenizer(self) -> TokenizerExport:
        """MLC does not copy `chat_template.jinja`, so its own record of the format may be all there is."""
        export = self._tokenizer
        if export.templates or not self._conversation.values:
            return export
        texts = {token_id: text for text, token_id in export.added_ids.items()}
        return export.with_templates({"default": jinja_template(self._conversation, texts)})

    def checkpoint(self) -> Checkpoint:
        named = ((_rename(name), tensor) for name, tensor in text_model(read_cache(self.files)).items())
        return Checkpoint(restore(named, self.config), self.files.folder, CONFIG_FILE)

    def weight_files(self) -> list[str]:
        return [name for name in self.files.sizes if name.endswith(".bin")]

    def stored_format(self) -> Format:
        name = self._chat.get("quantization", str)
        self._chat.only("quantization", *QUANTIZATIONS)
        return QUANTIZATIONS[name]

    @cached_property
    def _chat(self) -> Config:
        return read_config(self.files, CONFIG_FILE)

    @cached_property
    def _conversation(self) -> Config:
        """Empty where the file holds only a format's name."""
        named = isinstance(self._chat.values.get("conv_template"), str)
        return Config(self._chat.path, {}) if named else self._chat.section("conv_template")

    @cached_property
    def _tokenizer(self) -> TokenizerExport:
        return export_tokenizer(fetch_tokenizer(self.files), self.name, self.config)


def _window(family: str, model: Config, text: Config) -> dict[str, Any]:
    """The sliding window of the two families for which MLC gives it a name of its own."""
    if family.startswith("gemma3"):
        return {"sliding_window": model.values.get("sliding_window", text.values.get("sliding_window_size"))}
    if family != "mistral":
        return {}
    window = max(model.get("sliding_window_size", int, -1), 0) or None
    # Past its window MLC keeps the first few tokens in view too, so kilnlm agrees with it only that far.
    if window and model.get("attention_sink_size", int, 0) > 0:
        return {"sliding_window": window, "max_position_embeddings": window}
    return {"sliding_window": window}


def _rename(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name

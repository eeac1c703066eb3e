"""A checkpoint with a PEFT LoRA adapter merged into it, as each strip of rows is read."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.artifact import TOKENIZER_FILE
from kilnlm.errors import KilnError
from kilnlm_compile.chat_templates import saved_templates
from kilnlm_compile.checkpoint import Checkpoint, StoredTensor
from kilnlm_compile.config import Config
from kilnlm_compile.formats import Format
from kilnlm_compile.mapping import EMBEDDING, HEAD
from kilnlm_compile.readers.base import Source
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.huggingface import fetch_tokenizer, read_config, read_tensors
from kilnlm_compile.readers.stored import distinct, text_model
from kilnlm_compile.tokenizer import TokenizerExport, export_tokenizer
from kilnlm_compile.vocabulary import PIECES_FILE, VOCAB_FILE

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
PREFIX = "base_model.model."
HONOURED = {"peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"}
# These matter only in training, or decide which tensors the adapter holds. Any other setting has to be off.
HARMLESS = {
    *("task_type", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "init_lora_weights"),
}
# The other ways to start, such as PiSSA, also change the base weights, and the adapter does not hold that change.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class AdaptedSource(Source):
    def __init__(self, base: Source, adapter: str) -> None:
        super().__init__(base.files)
        self._base, self._adapter = base, Files.find(adapter)
        self.name = f"{base.name}+{self._adapter.name}"
        if CONFIG_FILE not in self._adapter:
            raise KilnError(f"{adapter} is not a PEFT adapter: it has no {CONFIG_FILE}.")
        settings = self._settings = read_config(self._adapter, CONFIG_FILE)
        settings.only("peft_type", "LORA")
        settings.only("task_type", "CAUSAL_LM")
        settings.only("init_lora_weights", *PLAIN_STARTS)
        for key in sorted(settings.values.keys() - HONOURED - HARMLESS):
            if settings.values[key]:
                settings.only(key)

    @cached_property
    def config(self) -> Config:
        config = self._base.config
        return replace(config, values=config.values | {"tie_word_embeddings": False}) if self._unties else config

    def generation(self) -> Config:
        return self._base.generation()

    def tokenizer(self) -> TokenizerExport:
        """Trainers save the tokenizer and chat template that they trained with beside the adapter."""
        if self._adapter.first(TOKENIZER_FILE, PIECES_FILE, VOCAB_FILE):
            export = export_tokenizer(fetch_tokenizer(self._adapter), self._base.name, self.config)
            return export if export.templates else export.with_templates(self._base.tokenizer().templates)
        export, templates = self._base.tokenizer(), saved_templates(fetch_tokenizer(self._adapter), {})
        return export.with_templates(templates) if templates else export

    def stored_format(self) -> Format | None:
        return self._base.stored_format()

    def weight_files(self) -> list[str]:
        return self._base.weight_files()

    def checkpoint(self) -> Checkpoint:
        base = self._base.checkpoint()
        tensors = dict(base.tensors)
        if self._unties and (tied := tensors.get(EMBEDDING) or tensors.get(HEAD)):
            tensors = {EMBEDDING: tied, HEAD: tied} | tensors
        changes = dict(self._changes)
        # Whole tensors replace the base's first, since a LoRA may apply on top of one.
        for name in changes.keys() & tensors.keys():
            tensors[name] = changes.pop(name).expect(tensors[name].shape, "the base model")
        for module in sorted({name.partition(".lora_")[0] for name in changes if ".lora_" in name}):
            if (name := f"{module}.weight") in tensors:
                tensors[name] = self._merged(tensors[name], module, changes)
        for tensor in changes.values():
            raise tensor.error(f"has no place in {self._base.name}")
        return Checkpoint(tensors, base.where, base.described_by)

    @cached_property
    def _changes(self) -> dict[str, StoredTensor]:
        """The adapter's tensors, with the base's names for their modules."""
        if not (found := self._adapter.first(*WEIGHT_FILES)):
            raise KilnError(f"{self._adapter} has no {' or '.join(WEIGHT_FILES)}.")
        (path,) = self._adapter.fetch(found)
        if not (tensors := read_tensors(path)):
            raise KilnError(f"{path} holds no tensors.")
        named = ((each.name.removeprefix(PREFIX).replace(".base_layer.", "."), each) for each in tensors)
        return text_model(distinct(named))

    @cached_property
    def _unties(self) -> bool:
        """In training, what an adapter does to the embedding does not reach a tied head, nor the other way round."""
        return any(name.startswith(("model.embed_tokens.", "lm_head.")) for name in self._changes)

    def _merged(self, base: StoredTensor, module: str, changes: dict[str, StoredTensor]) -> StoredTensor:
        """Takes what it uses out of `changes`."""
        settings, embeds = self._settings, f"{module}.weight" == EMBEDDING
        if len(base.shape) != 2:
            return base

        def take(name: str, *shape: int) -> StoredTensor:
            if f"{module}.{name}" not in changes:
                raise KilnError(f"{self._adapter}: tensor {module}.{name} is missing.")
            return changes.pop(f"{module}.{name}").expect(shape, f"{CONFIG_FILE}, with the base model,")

        trained = next(each.name for name, each in changes.items() if name.startswith(f"{module}.lora_"))
        trained = trained.removeprefix(PREFIX).partition(".lora_")[0]
        rank = max(int(self._setting("rank_pattern", trained, "r")), 1)
        alpha = self._setting("alpha_pattern", trained, "lora_alpha")
        scale = np.float32(alpha / (rank**0.5 if settings.get("use_rslora", bool, False) else rank))
        rows, columns = base.shape
        if embeds:
            settings.only("use_dora", False)
            first, second = take("lora_embedding_A", rank, rows), take("lora_embedding_B", columns, rank)
            left, right = first.whole().T, second.whole().T
            return base.plus(lambda start, stop: left[start:stop] @ right * scale)
        down, up = take("lora_A.weight", rank, columns), take("lora_B.weight", rows, rank)
        merged = base.plus(lambda start, stop: up.read(start, stop) @ down.whole() * scale)
        if not settings.get("use_dora", bool, False):
            return merged
        lengths = take("lora_magnitude_vector", rows)

        def rescaled(start: int, stop: int) -> NDArray[Any]:
            values = merged.read(start, stop)
            return np.asarray(values * (lengths.read(start, stop) / np.linalg.norm(values, axis=1))[:, None])

        return replace(merged, load=rescaled)

    def _setting(self, patterns: str, module: str, general: str) -> float:
        """The value of the first pattern that matches the end of the module's name, or else the general one."""
        settings = self._settings.section(patterns)
        for pattern in settings.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return settings.number(pattern)
            except re.error as error:
                raise settings.error(pattern, f"is not a regular expression: {error}") from error
        return self._settings.number(general, 8)

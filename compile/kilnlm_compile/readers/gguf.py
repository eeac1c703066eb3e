"""GGUF checkpoints, as llama.cpp's converter writes them."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np

from kilnlm.errors import KilnError
from kilnlm_compile.checkpoint import Checkpoint, StoredTensor
from kilnlm_compile.config import Config
from kilnlm_compile.formats import Format
from kilnlm_compile.readers.base import Source
from kilnlm_compile.readers.conventions import GATE_UP, QKV, head_size, restore
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.gguf_config import ROPE_TENSORS, transformers_config
from kilnlm_compile.readers.gguf_file import EXACT_FORMATS, Entry, Header, read_header, read_vector, stored_tensor
from kilnlm_compile.readers.gguf_tokenizer import gguf_tokenizer, stop_ids
from kilnlm_compile.tokenizer import TokenizerExport

SUFFIX = ".gguf"
SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
EMBEDDING = "token_embd.weight"
MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_qkv": QKV,
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
GEMMA_MODULES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
FAMILY_MODULES = {"phi3": {"ffn_up": GATE_UP}, "gemma2": GEMMA_MODULES, "gemma3": GEMMA_MODULES}
SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {k: k for k in ("top_k", "top_p", "min_p")}


def part_names(name: str) -> list[str]:
    """The files of a model that `llama-gguf-split` has cut up, given any one of them."""
    split = SPLIT_NAME.fullmatch(name)
    count = int(split[2]) if split else 0
    return [f"{split[1]}-{part + 1:05}-of-{count:05}{SUFFIX}" for part in range(count)] if split and count else [name]


class GgufSource(Source):
    def __init__(self, files: Files, name: str) -> None:
        super().__init__(files)
        self._parts = part_names(name)
        for part in self._parts:
            if part not in files:
                raise KilnError(f"{files} has no {part}.")
        self.name = Path(SPLIT_NAME.sub(r"\1", name)).name.removesuffix(SUFFIX)

    @cached_property
    def config(self) -> Config:
        entries, metadata = self._entries, self._metadata
        if not entries:
            raise KilnError(f"{metadata.path} holds no tensors.")
        # With no embedding, the architecture is the better thing to complain of.
        vocab_size = entries[EMBEDDING].shape[0] if EMBEDDING in entries else 1
        config = transformers_config(metadata, vocab_size, entries, lambda name: read_vector(self.files, entries[name]))
        if EMBEDDING not in entries:
            raise KilnError(f"{metadata.path}: tensor {EMBEDDING} is missing.")
        return config

    def generation(self) -> Config:
        values = {name: self._metadata.values.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
        return Config(self._metadata.path, values | {"eos_token_id": stop_ids(self._metadata)})

    def tokenizer(self) -> TokenizerExport:
        return gguf_tokenizer(self._metadata, self.name, self.config)

    def checkpoint(self) -> Checkpoint:
        config, architecture = self.config, self._metadata.get("general.architecture", str)
        paths = dict(zip(self._parts, self.files.fetch(*self._parts), strict=True))
        modules = LAYER_MODULES | FAMILY_MODULES.get(architecture, {})
        entries = (entry for entry in self._entries.values() if entry.name not in ROPE_TENSORS)
        named = ((_rename(entry.name, modules), stored_tensor(paths[entry.file], entry)) for entry in entries)
        tensors = restore(named, config)
        if architecture == "llama":
            rotated = [name for name in tensors if ".q_proj." in name or ".k_proj." in name]
            tensors |= {name: _unpaired(tensors[name], head_size(config)) for name in rotated}
        return Checkpoint(tensors, config.path, "its metadata")

    def stored_format(self) -> Format | None:
        """That of most of its matrices."""
        counts = Counter(entry.type for entry in self._entries.values() if len(entry.shape) == 2)
        return EXACT_FORMATS.get(max(counts, key=counts.__getitem__)) if counts else None

    def stored_head_format(self) -> Format | None:
        return EXACT_FORMATS.get(self._entries.get("output.weight", self._entries[EMBEDDING]).type)

    def weight_files(self) -> list[str]:
        return self._parts

    def inputs(self) -> list[Path]:
        return [self.files.folder / part for part in self._parts]

    @cached_property
    def _headers(self) -> list[Header]:
        return [read_header(self.files, part) for part in self._parts]

    @cached_property
    def _metadata(self) -> Config:
        metadata = Config(self.files.folder / self._parts[0], self._headers[0].metadata)
        if (count := metadata.get("split.count", int, 0)) > len(self._parts):
            raise metadata.error("split.count", f"is {count}. Name the parts NAME-00001-of-{count:05}.gguf and so on")
        return metadata

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for entry in (entry for header in self._headers for entry in header.entries):
            if (first := entries.setdefault(entry.name, entry)) is not entry:
                raise KilnError(f"{self.files.folder / entry.file}: tensor {entry.name} is also in {first.file}.")
        return entries


def _rename(name: str, layer_modules: dict[str, str]) -> str:
    """A name that means nothing stays, and is reported as having no place."""
    match name.split("."):
        case ["blk", layer, module, kind] if module in layer_modules:
            return f"model.layers.{layer}.{layer_modules[module]}.{kind}"
        case [module, kind] if module in MODEL_MODULES:
            return f"{MODEL_MODULES[module]}.{kind}"
    return name


def _unpaired(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    """For `llama`, the converter puts the two rows of each rotary pair next to each other."""
    if tensor.shape[0] % head_dim or head_dim % 2:
        raise tensor.error(f"has shape {list(tensor.shape)}, which does not fit heads of {head_dim}")
    return tensor.select(np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())

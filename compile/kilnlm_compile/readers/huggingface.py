"""Checkpoints as transformers saves them."""

from functools import cached_property
from pathlib import Path

from kilnlm.artifact import TOKENIZER_FILE
from kilnlm.errors import KilnError
from kilnlm.template_files import template_file, template_names
from kilnlm_compile.checkpoint import Checkpoint, StoredTensor
from kilnlm_compile.config import Config
from kilnlm_compile.readers.base import Source
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.safetensors_file import read_safetensors
from kilnlm_compile.readers.stored import by_name, text_model
from kilnlm_compile.readers.torch_file import read_torch
from kilnlm_compile.tokenizer import TokenizerExport, export_tokenizer

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
INDEX_SUFFIX = ".index.json"
# In the order that transformers prefers them.
WEIGHT_FILES = [name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", INDEX_SUFFIX)]
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
# Needed only where there is no tokenizer.json.
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")


class HuggingFaceSource(Source):
    @cached_property
    def config(self) -> Config:
        return read_config(self.files, CONFIG_FILE)

    def generation(self) -> Config:
        return read_config(self.files, GENERATION_FILE)

    def tokenizer(self) -> TokenizerExport:
        return export_tokenizer(fetch_tokenizer(self.files), self.name, self.config)

    def checkpoint(self) -> Checkpoint:
        name = self.files.first(*WEIGHT_FILES)
        if name is None:
            raise KilnError(
                f"{self.files} has no model.safetensors or pytorch_model.bin, nor an index of their shards."
            )
        if name.endswith(INDEX_SUFFIX):
            paths, where = self.files.fetch_listed(self.weight_files(), name), self.files.folder
        else:
            paths, where = self.files.fetch(name), self.files.folder / name
        tensors = by_name(tensor for path in paths for tensor in read_tensors(path))
        return Checkpoint(text_model(tensors), where, CONFIG_FILE)

    def weight_files(self) -> list[str]:
        name = self.files.first(*WEIGHT_FILES)
        if name and name.endswith(INDEX_SUFFIX):
            return sorted(set(read_config(self.files, name).get("weight_map", dict[str, str]).values()))
        return [name] if name else []


def read_config(files: Files, name: str) -> Config:
    """Empty if there is no such file."""
    files.fetch(name)
    return Config.read(files.folder / name, optional=True)


def read_tensors(path: Path) -> list[StoredTensor]:
    return read_safetensors(path) if path.suffix == ".safetensors" else read_torch(path)


def fetch_tokenizer(files: Files) -> Path:
    """The folder, once it holds the tokenizer's files."""
    templates = map(template_file, template_names(files.sizes))
    files.fetch(*TOKENIZER_SETTINGS, *templates, *([TOKENIZER_FILE] if TOKENIZER_FILE in files else VOCABULARY_FILES))
    return files.folder

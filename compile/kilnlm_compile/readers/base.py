"""What the compiler asks of a checkpoint, in any format."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from kilnlm_compile.checkpoint import Checkpoint
from kilnlm_compile.config import Config
from kilnlm_compile.formats import Format
from kilnlm_compile.readers.files import Files
from kilnlm_compile.tokenizer import TokenizerExport

READ_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".safetensors", ".bin")


class Source(ABC):
    """Each part is fetched when it is asked for, so a config that is refused costs no download of weights."""

    def __init__(self, files: Files) -> None:
        self.files, self.name = files, files.name

    @cached_property
    @abstractmethod
    def config(self) -> Config:
        """With the keys of transformers' config.json."""

    @abstractmethod
    def generation(self) -> Config:
        """With the keys of transformers' generation_config.json."""

    @abstractmethod
    def tokenizer(self) -> TokenizerExport: ...

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """With transformers' names, order of rows and conventions."""

    @abstractmethod
    def weight_files(self) -> list[str]:
        """Those of `files` that `checkpoint` would fetch."""

    def stored_format(self) -> Format | None:
        """The format that takes the weights as they are, where that should be the default. Fetches no weights."""
        return None

    def stored_head_format(self) -> Format | None:
        """The same for the output matrix alone."""
        return self.stored_format()

    def inputs(self) -> list[Path]:
        """The files on which the result may depend."""
        return [self.files.folder / name for name in sorted(self.files.sizes) if name.endswith(READ_SUFFIXES)]

"""The public face of a loaded artifact."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from kilnlm.artifact import TEMPLATE_FILE, TOKENIZER_FILE, Artifact
from kilnlm.devices import open_device
from kilnlm.engine import Engine
from kilnlm.errors import KilnError
from kilnlm.generation import Chunk, Generator, TokenIds
from kilnlm.options import GenerateOptions

if TYPE_CHECKING:
    from kilnlm.template import ChatTemplate, Message

__all__ = ["Chunk", "Model", "load"]


class Model:
    """A compiled model on one device. Make one with `load`."""

    def __init__(self, artifact: Artifact, engine: Engine, generator: Generator) -> None:
        self.artifact = artifact
        self.engine = engine
        self.device = engine.device
        self.context_length = artifact.manifest["context_length"]
        self._generator = generator
        self._closed = False

    @property
    def template(self) -> "ChatTemplate":
        return self._generator.template

    def logits(self, token_ids: TokenIds) -> NDArray[np.float32]:
        """The next token's logits after each position, as `[position, token]`."""
        self._check_open()
        return self.engine.logits(self._generator.check_ids(token_ids))

    def generate(self, text_or_ids: str | TokenIds, **options: Unpack[GenerateOptions]) -> Iterator[Chunk]:
        """Continue a prompt, one chunk for each token. Special tokens written in the text count as tokens."""
        self._check_open()
        return self._generator.generate(text_or_ids, options)

    def chat(self, messages: Sequence["Message"], **options: Unpack[GenerateOptions]) -> Iterator[Chunk]:
        """Write the assistant's next turn, one chunk for each token."""
        return self.generate(self.template.encode(messages), **options)

    def reset(self) -> None:
        """Forget the cached prefix."""
        self.engine.reset()

    def close(self) -> None:
        """Release the device. Streams that are still open fail at their next token."""
        if not self._closed:
            self._closed = True
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise KilnError("The model is closed.")


def load(
    path: str | os.PathLike[str], device: str = "auto", threads: int | None = None, portable: bool = False
) -> Model:
    """Open the folder that `kilnlm compile` wrote.

    `threads` is for the `cpu` device. `portable` makes a GPU take the portable kernels, unchecked and untimed.
    """
    artifact = Artifact.open(path)
    manifest = artifact.manifest
    tokenizer_json = _read(artifact, TOKENIZER_FILE)
    chat_template = _read(artifact, TEMPLATE_FILE) if TEMPLATE_FILE in manifest["files"] else None
    opened, plan = open_device(artifact, device, threads, portable)
    try:
        engine = Engine(plan, opened, manifest["spec"]["vocab_size"])
        return Model(artifact, engine, Generator(manifest, tokenizer_json, chat_template, engine))
    except BaseException:
        opened.close()
        raise


def _read(artifact: Artifact, name: str) -> str:
    try:
        return (artifact.folder / name).read_text("utf-8")
    except (OSError, ValueError) as error:
        raise KilnError(f"Cannot read {artifact.folder / name}: {error}") from error

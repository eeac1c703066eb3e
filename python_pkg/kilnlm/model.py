"""The public face of a loaded artifact."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self, Unpack

from kilnlm.artifact import TOKENIZER_FILE, Artifact
from kilnlm.devices import open_device
from kilnlm.engine import Engine
from kilnlm.errors import KilnError
from kilnlm.generation import Generator, Prompt, ReplyOptions, TokenIds
from kilnlm.jobs import Scoring
from kilnlm.jsonfile import read_json
from kilnlm.memory import release_freed
from kilnlm.reply import Chunk
from kilnlm.speculation import DraftModel, Speculator
from kilnlm.stream import Stream, read_together
from kilnlm.template_files import artifact_templates
from kilnlm.vocabulary import Logprobs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from kilnlm.template import ChatTemplate, Message

__all__ = ["Chunk", "Model", "Stream", "load"]


class Model:
    """A compiled model on one device. Make one with `load`."""

    def __init__(self, artifact: Artifact, engine: Engine, generator: Generator) -> None:
        self.artifact = artifact
        self.engine = engine
        self.device = engine.device
        self.context_length = artifact.manifest["context_length"]
        self.tokenizer = generator.tokenizer
        self.generator = generator

    @property
    def template(self) -> "ChatTemplate":
        return self.generator.template

    def logits(self, token_ids: TokenIds) -> "NDArray[np.float32]":
        """The next token's logits after each position, as `[position, token]`."""
        return self.engine.logits(self.generator.check_ids(token_ids))

    def score(self, token_ids: TokenIds, top: int = 0) -> list[Logprobs]:
        """The log-probability of each token after the first, and of the `top` likeliest in its place."""
        job = Scoring(self.generator.check_ids(token_ids), top, self.engine.vocab_size)
        self.engine.complete(job)
        return list(map(self.generator.describe, job.draws))

    async def score_async(self, token_ids: TokenIds, top: int = 0) -> list[Logprobs]:
        import asyncio

        job = Scoring(self.generator.check_ids(token_ids), top, self.engine.vocab_size)
        await self.engine.complete_async(job)
        return await asyncio.to_thread(list, map(self.generator.describe, job.draws))

    def generate(self, text_or_ids: Prompt, **options: Unpack[ReplyOptions]) -> Stream:
        """Continue a prompt, one chunk for each token. Special tokens written in the text count as tokens."""
        self.engine.check_open()
        return Stream(self.engine, self.generator.reply(text_or_ids, options))

    def chat(self, messages: Sequence["Message"], **options: Unpack[ReplyOptions]) -> Stream:
        """Write the assistant's next turn, one chunk for each token."""
        self.engine.check_open()
        return Stream(self.engine, self.generator.chat_reply(messages, options))

    def batch(self, streams: Iterable[Stream]) -> list[Chunk]:
        """Run streams together, and give the whole of each reply as one chunk."""
        return read_together(self.engine, streams)

    def reset(self) -> None:
        """Forget the cached prefixes."""
        self.engine.reset()

    def close(self) -> None:
        """Release the device. Streams that are still open fail at their next token."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    portable: bool = False,
    cache_mb: float | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    speculate: bool | None = None,
    draft: str | os.PathLike[str] | None = None,
) -> Model:
    """Open the folder that `kilnlm compile` wrote.

    `threads` is for the `cpu` device. `portable` makes a GPU take the portable kernels, unchecked and untimed.
    `cache_mb` is the room for the tokens of all requests together, which is never less than one context.
    `chat_template` replaces the model's own: a name, or a Jinja file.
    `speculate` guesses ahead from the text so far, and is on for the CPU. A `draft` is a smaller model to guess with.
    """
    if draft is not None and speculate is False:
        raise KilnError("A draft model was given, but speculation is turned off.")
    artifact = Artifact.open(path)
    manifest, templates = artifact_templates(artifact, chat_template)
    generator = Generator(manifest, _read(artifact, TOKENIZER_FILE), templates)
    smaller = None if draft is None else _draft_for(artifact, Artifact.open(draft))
    # Parsing a tokenizer takes twice the memory that it keeps. That goes back before the weights come in.
    release_freed()
    with ExitStack() as resources:
        opened, plan = open_device(artifact, device, threads, portable, cache_mb)
        resources.callback(opened.close)
        # Only on the CPU does checking a draft give the very bits that plain decoding would.
        speculator = Speculator() if speculate or (speculate is None and opened.name == "cpu") else None
        if smaller:
            its_device, its_plan = open_device(smaller, opened.name, threads, portable)
            resources.callback(its_device.close)
            its_engine = Engine(its_plan, its_device, smaller.manifest["spec"]["vocab_size"])
            speculator = Speculator(DraftModel(its_engine, smaller.manifest["context_length"]))
        model = Model(artifact, Engine(plan, opened, manifest["spec"]["vocab_size"], speculator), generator)
        resources.pop_all()
    return model


def _draft_for(artifact: Artifact, draft: Artifact) -> Artifact:
    ours, theirs = (read_json(each.folder / TOKENIZER_FILE)["model"]["vocab"] for each in (artifact, draft))
    if ours != theirs:
        raise KilnError(f"{draft.folder} cannot draft for {artifact.folder}: their tokenizers have different tokens.")
    return draft


def _read(artifact: Artifact, name: str) -> bytes:
    try:
        return (artifact.folder / name).read_bytes()
    except OSError as error:
        raise KilnError(f"Cannot read {artifact.folder / name}: {error}") from error

"""The tokens to calibrate on: the user's text, or what a plainly rounded copy of the model writes for itself."""

import math
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from kilnlm.artifact import TEMPLATE_FILE, TOKENIZER_FILE
from kilnlm.corpus import cut_chunks
from kilnlm.devices.cpu import CpuDevice
from kilnlm.engine import Engine
from kilnlm.errors import KilnError
from kilnlm.kv_cache import enlarge_cache
from kilnlm.sampling import Request, Sampling
from kilnlm.template import ChatTemplate
from kilnlm.tokenizer import Tokenizer
from kilnlm_compile import progress
from kilnlm_compile.calibration.prompts import OPENINGS, REQUESTS
from kilnlm_compile.shards import Tensor
from kilnlm_compile.spec import Spec
from kilnlm_compile.tokenizer import TokenizerExport
from kilnlm_compile.weights import Weights

TEXT_TOKENS = 384
MAX_USER_TEXTS = 64
# Warm enough to vary, and cool enough that a small model stays coherent.
TEMPERATURE = 0.9


def text_length(spec: Spec) -> int:
    return min(TEXT_TOKENS, spec.max_positions)


def user_texts(text: str, spec: Spec, tokenizer: TokenizerExport) -> list[list[int]]:
    """Of a long text, chunks from all the way through."""
    chunks = cut_chunks(tokenizer.files[TOKENIZER_FILE], text, text_length(spec))
    count = min(len(chunks), MAX_USER_TEXTS)
    return [chunks[index * len(chunks) // count] for index in range(count)]


def written_texts(spec: Spec, weights: Weights, tokenizer: TokenizerExport, draft: Iterable[Tensor]) -> list[list[int]]:
    from kilnlm_compile.targets.cpu import build_to_run_here

    length = text_length(spec)
    try:
        plan, files = build_to_run_here(spec, weights, length)
    except KilnError as error:
        remedy = "Give --calibration-text, or --no-calibrate."
        raise KilnError(f"The model cannot run here to write its calibration text. {error} {remedy}") from error
    enlarge_cache(plan, math.inf)
    tensors = {name: values.reshape(-1).view(np.uint8).data for name, values in draft}
    texts = [prompt[:length] for prompt in _prompts(tokenizer)]

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        [(name, code)] = files.items()
        path = Path(folder, Path(name).name)
        path.write_bytes(code)
        with (
            closing(Engine(plan, CpuDevice(plan, tensors.__getitem__, path), spec.vocab_size)) as engine,
            progress.bar("Writing calibration text", sum(length - len(text) for text in texts), " tokens") as bar,
        ):
            growing = [
                (text, engine.generate(Request(text, Sampling(seed, TEMPERATURE), length - len(text))))
                for seed, text in enumerate(texts)
            ]
            # Read in turn, so that they share their steps.
            while growing := [(text, draws) for text, draws in growing if len(text) < length]:
                for text, draws in growing:
                    text.append(next(draws).token)
                bar.update(len(growing))
    return texts


def _prompts(export: TokenizerExport) -> list[list[int]]:
    tokenizer = Tokenizer(export.files[TOKENIZER_FILE].decode(), [], TEXT_TOKENS)
    try:
        template = ChatTemplate(export.files[TEMPLATE_FILE].decode(), export.special_tokens, tokenizer)
        requests = [template.encode([{"role": "user", "content": request}]) for request in REQUESTS]
    except (KeyError, KilnError):
        # A model that cannot chat still continues a question.
        requests = [tokenizer.encode(request) for request in REQUESTS]
    # A tokenizer may have no token at all for a script.
    return [prompt for prompt in (*requests, *map(tokenizer.encode, OPENINGS)) if prompt]

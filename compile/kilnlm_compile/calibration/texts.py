"""The tokens to calibrate on: the user's text, or what a plainly rounded copy of the model writes for itself."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from kilnlm import plan
from kilnlm.artifact import TEMPLATE_FILE, TOKENIZER_FILE
from kilnlm.corpus import cut_chunks
from kilnlm.devices.base import Call
from kilnlm.devices.cpu import CpuDevice, choose_library
from kilnlm.errors import KilnError
from kilnlm.sampling import Request, Sampler, Sampling
from kilnlm.state import HostState, pages_in_order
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
    """All the texts grow together, a position at a time, so each step is one batch."""
    from kilnlm_compile.targets.cpu import build_lockstep

    texts, length = _prompts(tokenizer), text_length(spec)
    try:
        program, files = build_lockstep(spec, weights, len(texts), length)
        library = choose_library(program)["file"]
    except KilnError as error:
        remedy = "Give --calibration-text, or --no-calibrate."
        raise KilnError(f"The model cannot run here to write its calibration text. {error} {remedy}") from error
    tensors = {name: values.reshape(-1).view(np.uint8) for name, values in draft}

    state, count = HostState(program["state"]), len(texts)
    state.words[[plan.TOKEN_COUNT, plan.OUTPUT_COUNT]] = count
    state.tokens[:, plan.TOKEN_PAGE_TABLE] = list(
        map(state.add_list, np.split(pages_in_order(program["state"]), count))
    )
    state.outputs[:count, plan.OUTPUT_TOKEN] = range(count)
    for index in range(count):
        request = Request(texts[index], Sampling(seed=index, temperature=TEMPERATURE), length)
        Sampler(request, spec.vocab_size).write(state, index)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, Path(library).name)
        path.write_bytes(files[library])
        with (
            closing(CpuDevice(program, tensors.__getitem__, path)) as device,
            progress.bar("Writing calibration text", count * (length - 1), " tokens") as bar,
        ):
            for position in range(length - 1):
                state.tokens[:, plan.TOKEN_ID] = [text[position] for text in texts]
                state.tokens[:, plan.TOKEN_POSITION] = position
                device.submit(state.used(), [Call(stage, 0, count) for stage in ("layers", "head", "sample")])
                sampled = np.frombuffer(device.read(plan.SAMPLED, 4 * count)(), np.int32).tolist()
                for text, token in zip(texts, sampled, strict=True):
                    if len(text) == position + 1:
                        text.append(token)
                bar.update(count)
    return [text[:length] for text in texts]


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

"""How well a model predicts a text, and how far it strays from a reference.

The method is `llama-perplexity`'s, so that figures compare: whole chunks, each run from an empty cache, with only the
second half scored.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from kilnlm.artifact import TOKENIZER_FILE
from kilnlm.corpus import cut_chunks
from kilnlm.errors import KilnError
from kilnlm.model import Model

# The shortest chunk whose second half has a token to predict.
MIN_CHUNK = 3


class Scores(TypedDict):
    scored_tokens: int
    perplexity: float
    reference_perplexity: NotRequired[float]
    mean_kl: NotRequired[float]
    top1_agreement: NotRequired[float]


def chunks_for(model: Model, text: str, size: int) -> list[list[int]]:
    if not MIN_CHUNK <= size <= model.context_length:
        raise KilnError(f"A chunk must be {MIN_CHUNK} to {model.context_length} tokens for this model, not {size}.")
    return cut_chunks((model.artifact.folder / TOKENIZER_FILE).read_bytes(), text, size)


def check_comparable(model: Model, reference: Model, size: int) -> None:
    def vocabulary(each: Model) -> object:
        manifest = each.artifact.manifest
        return manifest["spec"]["vocab_size"], manifest["files"][TOKENIZER_FILE]["sha256"]

    if vocabulary(model) != vocabulary(reference):
        raise KilnError("The reference has another tokenizer or vocabulary, so its logits cannot be compared.")
    if size > reference.context_length:
        raise KilnError(f"The reference's context of {reference.context_length} is shorter than a chunk of {size}.")


def score(model: Model, chunks: Iterable[list[int]], reference: Model | None) -> Scores:
    rows = [row for chunk in chunks for row in _score_tokens(model, chunk, reference)]
    loss, *compared = np.mean(rows, axis=0).tolist()
    scores: Scores = {"scored_tokens": len(rows), "perplexity": math.exp(loss)}
    if compared:
        reference_loss, scores["mean_kl"], scores["top1_agreement"] = compared
        scores["reference_perplexity"] = math.exp(reference_loss)
    return scores


def _score_tokens(model: Model, chunk: list[int], reference: Model | None) -> Iterator[tuple[float, ...]]:
    first = len(chunk) // 2
    logits = [each.engine.logits(chunk[:-1], first) for each in (model, reference) if each]
    for index, token in enumerate(chunk[first + 1 :]):
        ours = _log_softmax(logits[0][index])
        if reference:
            theirs = _log_softmax(logits[1][index])
            divergence = (np.exp(theirs) * (theirs - ours)).sum()
            yield -ours[token], -theirs[token], divergence, float(ours.argmax() == theirs.argmax())
        else:
            yield (-ours[token],)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted

"""Runs the calibration text through the model in NumPy, a matrix at a time: both as it is and as rounded so far."""

from collections.abc import Callable, Generator
from concurrent.futures import Executor
from functools import partial

import numpy as np

from kilnlm_compile.calibration.operators import attention, gate, rms_norm
from kilnlm_compile.mapping import Origins
from kilnlm_compile.quantize import Floats
from kilnlm_compile.rounding import Evidence
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Matrix, Vector, Weights

EMBEDDING_STRIP = 4096
# Work is cut up by these sizes and by text, never by the number of threads, which would change the sums.
BAND = 256

Pair = tuple[Floats, Floats]
"""Activations `[text, token, channel]` of the exact model, and of the rounded one."""


def observe(
    origins: Origins, spec: Spec, weights: Weights, texts: list[list[int]], pool: Executor
) -> Generator[Evidence, Floats, None]:
    """Yields the evidence for each layer's matrices, then the head's. Send back each matrix as it was rounded."""
    embedded = _embed(origins, weights.embedding, texts) * np.float32(spec.embedding_scale)
    hidden = embedded, embedded.copy()
    # A token counts once after the same two, so that a repetitive text does not pass for a long one.
    tokens = len({tuple(text[: end + 1][-3:]) for text in texts for end in range(len(text))})

    def each(function: Callable[..., Floats], *arguments: Floats) -> Floats:
        return np.stack(list(pool.map(function, *arguments)))

    def vector(name: Vector | None) -> Floats | None:
        return origins.vectors[name].view(np.float32) if name else None

    def norm(pair: Pair, gain: Floats | float) -> Pair:
        apply = partial(rms_norm, gain=gain, eps=spec.norm_eps)
        return each(apply, pair[0]), each(apply, pair[1])

    def normed(matrix: Matrix) -> Pair:
        return norm(hidden, origins.matrices[matrix].norm)

    def expand(matrix: Matrix, inputs: Pair, then: Callable[[Floats], Floats]) -> Generator[Evidence, Floats, Pair]:
        exact = origins.matrices[matrix].read(range(matrix.rows))
        shortfall = exact @ _mean_product(inputs[0] - inputs[1], inputs[1], pool)
        rounded = yield Evidence(tokens, _mean_product(inputs[1], inputs[1], pool), shortfall)
        return each(lambda x: then(x @ exact.T), inputs[0]), each(lambda x: then(x @ rounded.T), inputs[1])

    def add(matrix: Matrix, inputs: Pair, gain: Floats | None) -> Generator[Evidence, Floats, None]:
        if gain is not None:
            # Through a norm, a matrix cannot make up for the residual stream's error.
            for stream, update in zip(hidden, norm((yield from expand(matrix, inputs, np.asarray)), gain), strict=True):
                stream += update
            return
        exact = origins.matrices[matrix].read(range(matrix.rows))
        missing = each(lambda x, y, drift: (x - y) @ exact.T + drift, *inputs, _drift(*hidden))
        moments, shortfall = _mean_product(inputs[1], inputs[1], pool), _mean_product(missing, inputs[1], pool)
        rounded = yield Evidence(tokens, moments, shortfall, residual=True)
        hidden[0][:] += each(lambda x: x @ exact.T, inputs[0])
        hidden[1][:] += each(lambda x: x @ rounded.T, inputs[1])

    for index, (layer, extra) in enumerate(zip(weights.layers, weights.layer_vectors, strict=True)):
        attend = attention(spec, index, len(texts[0]), vector(extra.qkv_bias), vector(extra.head_norms))
        yield from add(
            layer.attention_out, (yield from expand(layer.qkv, normed(layer.qkv), attend)), vector(extra.attention_norm)
        )
        activate = partial(gate, gelu=spec.gelu)
        yield from add(
            layer.down, (yield from expand(layer.gate_up, normed(layer.gate_up), activate)), vector(extra.mlp_norm)
        )
    # The head makes up for nothing, since it may be the embedding too.
    last = normed(weights.head)[1]
    yield Evidence(tokens, _mean_product(last, last, pool))


def _embed(origins: Origins, embedding: Matrix, texts: list[list[int]]) -> Floats:
    ids = np.array(texts)
    rows = np.empty((*ids.shape, embedding.columns), np.float32)
    for start in range(0, embedding.rows, EMBEDDING_STRIP):
        strip = origins.matrices[embedding].read(range(embedding.rows)[start : start + EMBEDDING_STRIP])
        inside = (ids >= start) & (ids < start + len(strip))
        rows[inside] = strip[ids[inside] - start]
    return rows


def _drift(exact: Floats, rounded: Floats) -> Floats:
    """The residual stream's error. An attention sink's stream is huge, and its error would drown all the others."""
    sizes = np.einsum("...i,...i", exact, exact)[..., None]
    limit = 4 * np.median(sizes)
    drift: Floats = (exact - rounded) * np.divide(limit, sizes, out=np.ones_like(sizes), where=sizes > limit)
    return drift


def _mean_product(left: Floats, right: Floats, pool: Executor) -> Floats:
    """The mean over tokens of the outer product. Of a symmetric one, only half is worked out."""
    first, second = (each.reshape(-1, each.shape[-1]) for each in (left, right))
    result = np.empty((first.shape[1], second.shape[1]), np.float32)

    def fill(start: int) -> None:
        band, skipped = slice(start, start + BAND), start if left is right else 0
        values = result[band, skipped:] = first[:, band].T @ second[:, skipped:] / len(first)
        if left is right:
            result[start:, band] = values.T

    list(pool.map(fill, range(0, len(result), BAND)))
    return result

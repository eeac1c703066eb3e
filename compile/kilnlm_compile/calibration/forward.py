"""Runs the calibration text through the model in NumPy, a matrix at a time: both as it is and as rounded so far."""

from collections.abc import Callable, Generator
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from kilnlm_compile.calibration.operators import Operator, attention, gate, rms_norm
from kilnlm_compile.mapping import Origins
from kilnlm_compile.quantize import Floats
from kilnlm_compile.rounding import Evidence
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Matrix, Vector, Weights

EMBEDDING_STRIP = 4096
# Work is cut up by these sizes and by text, never by the number of threads, which would change the sums.
BAND = 256


class Pair(NamedTuple):
    """Activations `[text, token, channel]` of the model as it is, and as it is rounded so far."""

    exact: Floats
    rounded: Floats


def observe(
    origins: Origins, spec: Spec, weights: Weights, texts: list[list[int]], pool: Executor
) -> Generator[Evidence, Floats, None]:
    """Yields the evidence for each layer's matrices, then the head's. Send back each matrix as it was rounded."""
    models = _Models(origins, spec, weights, texts, pool)

    def vector(name: Vector | None) -> Floats | None:
        return origins.vectors[name].view(np.float32) if name else None

    def block(first: Matrix, between: Operator, last: Matrix, norm: Vector | None) -> Generator[Evidence, Floats, None]:
        inner = yield from models.multiply(first, models.input_of(first), between)
        yield from models.add(last, inner, vector(norm))

    for index, (layer, extra) in enumerate(zip(weights.layers, weights.layer_vectors, strict=True)):
        attend = attention(spec, index, len(texts[0]), vector(extra.qkv_bias), vector(extra.head_norms))
        yield from block(layer.qkv, attend, layer.attention_out, extra.attention_norm)
        yield from block(layer.gate_up, partial(gate, gelu=spec.gelu), layer.down, extra.mlp_norm)
    # The head makes up for nothing, since it may be the embedding too.
    yield models.evidence(models.input_of(weights.head))


class _Models:
    """The residual streams of the two models. A product yields its evidence, and waits for the rounded matrix."""

    def __init__(self, origins: Origins, spec: Spec, weights: Weights, texts: list[list[int]], pool: Executor) -> None:
        self._origins, self._eps, self._pool = origins, spec.norm_eps, pool
        embedded = _embed(origins, weights.embedding, texts) * np.float32(spec.embedding_scale)
        self._hidden = Pair(embedded, embedded.copy())
        # A token counts once after the same two, so that a repetitive text does not pass for a long one.
        self._tokens = len({tuple(text[: end + 1][-3:]) for text in texts for end in range(len(text))})

    def input_of(self, matrix: Matrix) -> Pair:
        return self._norm(self._hidden, self._origins.matrices[matrix].norm)

    def evidence(self, inputs: Pair, shortfall: Floats | None = None, *, residual: bool = False) -> Evidence:
        return Evidence(self._tokens, _mean_product(inputs.rounded, inputs.rounded, self._pool), shortfall, residual)

    def multiply(self, matrix: Matrix, inputs: Pair, then: Operator = np.asarray) -> Generator[Evidence, Floats, Pair]:
        exact = self._read(matrix)
        shortfall = exact @ _mean_product(inputs.exact - inputs.rounded, inputs.rounded, self._pool)
        rounded = yield self.evidence(inputs, shortfall)
        return Pair(self._times(exact, inputs.exact, then), self._times(rounded, inputs.rounded, then))

    def add(self, matrix: Matrix, inputs: Pair, gain: Floats | None) -> Generator[Evidence, Floats, None]:
        """Add a product to the streams, through a norm if there is a gain for one."""
        if gain is not None:
            # Through a norm, a matrix cannot make up for the residual stream's error.
            updates = self._norm((yield from self.multiply(matrix, inputs)), gain)
            for stream, update in zip(self._hidden, updates, strict=True):
                stream += update
            return
        exact = self._read(matrix)
        missing = self._each(lambda x, y, drift: (x - y) @ exact.T + drift, *inputs, _drift(*self._hidden))
        rounded = yield self.evidence(inputs, _mean_product(missing, inputs.rounded, self._pool), residual=True)
        self._hidden.exact[:] += self._times(exact, inputs.exact)
        self._hidden.rounded[:] += self._times(rounded, inputs.rounded)

    def _read(self, matrix: Matrix) -> Floats:
        return self._origins.matrices[matrix].read(range(matrix.rows))

    def _norm(self, pair: Pair, gain: Floats | float) -> Pair:
        return Pair(*(self._each(partial(rms_norm, gain=gain, eps=self._eps), values) for values in pair))

    def _times(self, matrix: Floats, inputs: Floats, then: Operator = np.asarray) -> Floats:
        return self._each(lambda x: then(x @ matrix.T), inputs)

    def _each(self, function: Callable[..., Floats], *arguments: Floats) -> Floats:
        """A text at a time."""
        return np.stack(list(self._pool.map(function, *arguments)))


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

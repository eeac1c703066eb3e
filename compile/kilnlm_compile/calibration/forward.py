"""Runs the unquantized model over the calibration text in NumPy, a layer at a time, to see each matrix's input."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile.mapping import Origins
from kilnlm_compile.quantize import Floats
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Matrix, Weights

EMBEDDING_STRIP = 4096
MOMENT_BAND = 128


def input_moments(
    origins: Origins, spec: Spec, weights: Weights, texts: list[list[int]], pool: Executor
) -> Iterator[Floats]:
    """The mean outer product of the input of each layer's matrices, in order, and then of the head's."""
    hidden = _embed(origins, weights.embedding, texts)
    rotations = np.exp(1j * np.arange(hidden.shape[1])[:, None, None] * spec.rope_frequencies).astype(np.complex64)

    def normed(matrix: Matrix) -> Floats:
        def norm(x: Floats) -> Floats:
            scale: Floats = origins.matrices[matrix].norm / np.sqrt(np.square(x).mean(1, keepdims=True) + spec.norm_eps)
            return x * scale

        return np.stack(list(pool.map(norm, hidden)))

    def through(matrix: Matrix, inputs: Floats, then: Callable[[Floats], Floats] = np.asarray) -> Floats:
        values = origins.matrices[matrix].read(range(matrix.rows)).T
        return np.stack(list(pool.map(lambda x: then(x @ values), inputs)))

    for layer in weights.layers:
        yield _moments(inputs := normed(layer.qkv), pool)
        yield _moments(inputs := through(layer.qkv, inputs, lambda x: _attend(x, spec, rotations)), pool)
        hidden += through(layer.attention_out, inputs)
        yield _moments(inputs := normed(layer.gate_up), pool)
        yield _moments(inputs := through(layer.gate_up, inputs, _swiglu), pool)
        hidden += through(layer.down, inputs)
    yield _moments(normed(weights.head), pool)


def _embed(origins: Origins, embedding: Matrix, texts: list[list[int]]) -> Floats:
    ids = np.array(texts)
    rows = np.empty((*ids.shape, embedding.columns), np.float32)
    for start in range(0, embedding.rows, EMBEDDING_STRIP):
        strip = origins.matrices[embedding].read(range(embedding.rows)[start : start + EMBEDDING_STRIP])
        inside = (ids >= start) & (ids < start + len(strip))
        rows[inside] = strip[ids[inside] - start]
    return rows


def _moments(inputs: Floats, pool: Executor) -> Floats:
    """The result is symmetric, so each band of rows is worked out from its diagonal onwards."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    moments = np.empty((rows.shape[1],) * 2, np.float32)

    def fill(start: int) -> None:
        band = slice(start, start + MOMENT_BAND)
        values = rows[:, band].T @ rows[:, start:] / len(rows)
        moments[band, start:], moments[start:, band] = values, values.T

    list(pool.map(fill, range(0, len(moments), MOMENT_BAND)))
    return moments


def _attend(projected: Floats, spec: Spec, rotations: NDArray[np.complex64]) -> Floats:
    """Rotary pairs are neighbours in the stored row order, so they are complex numbers as they lie."""
    tokens, group = len(projected), spec.heads // spec.kv_heads
    heads = projected.reshape(tokens, -1, spec.head_dim)
    heads.view(np.complex64)[:, : -spec.kv_heads] *= rotations
    queries, keys, values = np.split(heads.swapaxes(0, 1), [spec.heads, spec.heads + spec.kv_heads])
    future = np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1)
    attended = np.empty((tokens, spec.heads, spec.head_dim), np.float32)
    for head, query in enumerate(queries):
        shares = query * spec.head_dim**-0.5 @ keys[head // group].T
        shares += future
        shares -= shares.max(1, keepdims=True)
        np.exp(shares, out=shares)
        attended[:, head] = shares @ values[head // group] / shares.sum(1, keepdims=True)
    return attended.reshape(tokens, -1)


def _swiglu(projected: Floats) -> Floats:
    gate = np.ascontiguousarray(projected[:, ::2])
    activated: Floats = gate * projected[:, 1::2] / (1 + np.exp(np.minimum(-gate, 80)))
    return activated

"""The decoder's operators between its matrices, in NumPy, for one text at a time."""

import math
from collections.abc import Callable

import numpy as np

from kilnlm_compile.quantize import Floats
from kilnlm_compile.spec import GELU_CUBIC, GELU_SLOPE, Spec

QUERY_BAND = 128

Operator = Callable[[Floats], Floats]


def rms_norm(x: Floats, gain: Floats | float, eps: float) -> Floats:
    scale: Floats = gain / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)
    return x * scale


def gate(projected: Floats, gelu: bool) -> Floats:
    x = np.ascontiguousarray(projected[:, ::2])
    argument = GELU_SLOPE * x * (1 + GELU_CUBIC * x * x) if gelu else x
    activated: Floats = x * projected[:, 1::2] / (1 + np.exp(np.minimum(-argument, 80)))
    return activated


def attention(spec: Spec, layer: int, tokens: int, bias: Floats | None, norms: Floats | None) -> Operator:
    """One layer's, from the result of its QKV product."""
    slides, positions, group = layer in spec.sliding_layers, np.arange(tokens), spec.heads // spec.kv_heads
    frequencies = spec.rope_frequencies(sliding=slides, long=tokens > (spec.rope_switch or tokens))
    gain = 1 if slides and spec.sliding_rope_theta else spec.rope_gain
    rotations = (gain * np.exp(1j * positions[:, None, None] * frequencies)).astype(np.complex64)
    distances = positions[:, None] - positions
    seen = (distances >= 0) & (distances < ((slides and spec.window) or tokens))
    mask = np.where(seen, 0, -math.inf).astype(np.float32)

    def attend(projected: Floats) -> Floats:
        heads = (projected if bias is None else projected + bias).reshape(tokens, -1, spec.head_dim)
        queries, keys, values = np.split(heads.swapaxes(0, 1), [spec.heads, spec.heads + spec.kv_heads])
        if norms is not None:
            for part, weights in zip((queries, keys), np.split(norms, 2), strict=True):
                part[:] = rms_norm(part, weights, spec.norm_eps)
        # Rotary pairs are neighbours in the stored row order, so they are complex numbers as they lie.
        heads.view(np.complex64)[:, : -spec.kv_heads, : len(frequencies)] *= rotations
        attended = [
            _attend_head(spec, query, keys[head // group], values[head // group], mask)
            for head, query in enumerate(queries)
        ]
        return np.concatenate(attended, axis=1)

    return attend


def _attend_head(spec: Spec, queries: Floats, keys: Floats, values: Floats, mask: Floats) -> Floats:
    """A band of queries at a time, which leaves out the keys that come after it."""
    attended = np.empty(queries.shape, np.float32)
    for start in range(0, len(queries), QUERY_BAND):
        stop = min(start + QUERY_BAND, len(queries))
        shares = queries[start:stop] * (spec.score_scale or spec.head_dim**-0.5) @ keys[:stop].T
        if spec.score_cap:
            shares = spec.score_cap * np.tanh(shares / spec.score_cap)
        shares += mask[start:stop, :stop]
        shares -= shares.max(1, keepdims=True)
        np.exp(shares, out=shares)
        attended[start:stop] = shares @ values[:stop] / shares.sum(1, keepdims=True)
    return attended

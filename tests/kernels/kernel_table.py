"""The table of kernel cases. Each is an operator at an awkward size, with its result worked out in NumPy."""

import math
from functools import partial

import numpy as np
from kernel_rig import EPS
from sampler_cases import SAMPLING

from kilnlm import plan
from kilnlm_compile.formats import F16, Q3, Q4, Q5, Q6, Q8, Quantized
from kilnlm_compile.kernels.epilogues import Residual, RotateAndCache, Store, SwiGlu
from kilnlm_compile.kernels.inputs import Rotations
from kilnlm_compile.kernels.quantize_heads import QuantizeHeads
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.quantize import quantize
from kilnlm_compile.weights import Matrix, Piece

EXACT = 2e-4
HALF = 1e-3
# The CPU rounds activations to eight bits, as the packed dot product does.
INT8 = 0.015
HADAMARD = (-1.0) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32))


class SplitMatrix(Matrix):
    """In pieces of 64 rows, as a matrix too large for one buffer would be."""

    @property
    def pieces(self):
        return [Piece(f"w.{at}", range(at, min(at + 64, self.rows))) for at in range(0, self.rows, 64)]


def rotate(rows):
    return (rows.reshape(-1, 32) @ HADAMARD).reshape(rows.shape)


def add_gain(rig, vector):
    rig.contents[vector.name] = gain = (1 + rig.normal(vector.length) / 4) / 4
    return gain


def add_matrix(rig, format, rows, columns, split, normed=False, rotated=False):
    matrix = (SplitMatrix if split else Matrix)("w", rows, columns, format, normed, rotated)
    if split:
        rig.ops.max_buffer_bytes = 0
    source = rig.normal(rows, columns) / columns**0.5
    parts = [quantize(source[piece.rows.start : piece.rows.stop], format) for piece in matrix.pieces]
    rig.contents |= {piece.name: part.pack() for piece, part in zip(matrix.pieces, parts, strict=True)}
    return matrix, np.concatenate([part.values() for part in parts]).astype(np.float64)


def two_sequences(tokens, depth):
    return [(depth, tokens)] if tokens == 1 else [(depth, tokens - tokens // 3), (5, tokens // 3)]


def product(
    rig, tokens, *, format, rows, columns, then, norm=False, rotated=False, stage="layers", split=False, size=3
):
    matrix, weights = add_matrix(rig, format, rows, columns, split, norm, rotated)
    rig.ops.stage = stage
    placed = rig.place(two_sequences(tokens, 60))
    x = rig.normal(tokens + 3, columns) * size
    x[0, :32] = 0
    source, chosen = rig.buffer("x", x), x[:tokens]
    if stage == "head":
        tokens = rig.state[plan.OUTPUT_COUNT] = min(tokens, len(rig.outputs))
        rig.outputs[:tokens, plan.OUTPUT_TOKEN] = picked = rig.rng.permutation(len(x))[:tokens]
        chosen = x[picked]
    if norm:
        chosen = chosen / np.sqrt((chosen**2).mean(1, keepdims=True) + EPS)
    if matrix.gain:
        chosen = chosen * add_gain(rig, matrix.gain)
    if rotated:
        chosen = rotate(chosen)
    result, tolerance = chosen @ weights.T, rig.quantized_tolerance if format.scaled else EXACT

    width = (
        then.heads.width if isinstance(then, RotateAndCache) else rows // 2 if isinstance(then, SwiGlu) else then.stride
    )
    out = rig.normal(tokens + 1, width)
    buffers = {"out": rig.buffer("out", out)}
    match then:
        case Store(_, cap):
            # Rows that pad the last vector may be written, as zeros.
            out[:, rows:] = rig.contents["out"][:, rows:] = 0
            out[:tokens, :rows] = cap * np.tanh(result / cap) if cap else result
        case Residual():
            out[:tokens] += result
        case SwiGlu(gelu=True):
            gate = result[:, ::2]
            out[:tokens] = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * result[:, 1::2]
        case SwiGlu():
            out[:tokens] = result[:, ::2] / (1 + np.exp(-result[:, ::2])) * result[:, 1::2]
        case RotateAndCache(heads, biased):
            if biased:
                buffers["bias"] = rig.buffer("bias", bias := rig.normal(rows))
                result = result + bias
            angles = rig.normal(tokens, heads.dim // 2)
            buffers["rotations"] = rig.buffer("rotations", rotation_table(angles))
            cache = rig.normal(rig.page_count, heads.kv, 2, PAGE, heads.dim)
            buffers["cache"] = rig.buffer("cache", rig.stored_cache(cache))
            result = result.reshape(tokens, -1, heads.dim)
            rotated = turned(result, angles)
            out[:tokens] = rotated[:, : heads.queries].reshape(tokens, -1) / heads.dim**0.5 / np.log(2)
            write_slots(cache, placed, rotated[:, heads.queries : -heads.kv], result[:, -heads.kv :])
            rig.expect("cache", rig.stored_cache(cache), max(tolerance, HALF))
    rig.expect("out", out, tolerance)
    rig.ops.linear(source, matrix, then, **buffers)
    return tokens


def turned(heads, angles):
    return (np.ascontiguousarray(heads).view(np.complex128) * np.exp(1j * angles)[:, None]).view(np.float64)


def write_slots(cache, placed, keys, values):
    for (position, pages), *pair in zip(placed, keys, values, strict=True):
        cache[pages[position // PAGE], :, :, position % PAGE] = np.stack(pair, 1)


def extreme_product(rig, tokens, *, format):
    """Whole groups of the lowest or highest code, against the largest inputs, as would overflow a narrow sum."""
    codes = np.int8([-format.zero, format.zero - 1] * 16)[:, None, None].repeat(32, 2)
    weights, matrix = Quantized(format, codes, np.ones((32, 1), np.float16)), Matrix("w", 32, 32, format)
    rig.contents[matrix.pieces[0].name] = weights.pack()
    rig.place([(0, tokens)])
    x = np.float32([[1] * 32, [-1] * 32, [1, 1, -1, -1] * 8])[np.arange(tokens) % 3]
    rig.ops.linear(rig.buffer("x", x), matrix, Residual(32), out=rig.buffer("out", np.zeros_like(x)))
    rig.expect("out", x @ weights.values().T, EXACT)
    return tokens


def rotation_table(angles):
    sines = np.stack([-np.sin(angles), np.sin(angles)], -1).reshape(len(angles), -1)
    return np.concatenate([np.cos(angles).repeat(2, 1), sines], 1).astype(np.float32)


def add_cache(rig, heads, placed):
    """A random one: its buffer, and its values by `[page, head, keys or values, slot, dim]`."""
    cache = rig.normal(rig.page_count, heads.kv, 2, PAGE, heads.dim)
    if not heads.quantized:
        return rig.buffer("cache", rig.stored_cache(cache)), cache.astype(np.float16).astype(np.float64)
    scales = np.abs(cache).max(-1) / 127
    codes = np.rint(cache / scales[..., None]).astype(np.int8)
    # What an earlier sequence left after each one's end must count for nothing, however large.
    for position, pages in {pages[0]: (position, pages) for position, pages in placed}.values():
        scales[pages[-1], :, :, position % PAGE + 1 :] = 2.0**57
    return rig.buffer("cache", rig.stored_bytes(codes, scales)), codes * np.float64(scales[..., None])


def attended(heads, queries, cache, placed):
    for query, (position, pages) in zip(queries, placed, strict=True):
        seen = np.concatenate(cache[pages], axis=2)[:, :, : position + 1].repeat(heads.group, 0)
        seen = seen[:, :, -heads.window :] if heads.window else seen
        scores = np.einsum("hd,hkd->hk", query, seen[:, 0]) * np.log(2)
        shares = np.exp(heads.score_cap * np.tanh(scores / heads.score_cap) if heads.score_cap else scores)
        yield np.einsum("hk,hkd->hd", shares / shares.sum(1, keepdims=True), seen[:, 1])


def attention(rig, tokens, *, heads, depth, spread=3):
    placed = rig.place(two_sequences(tokens, min(depth, rig.ops.bounds.context - tokens)))
    cache, values = add_cache(rig, heads, placed)
    queries = rig.normal(tokens, heads.queries, heads.dim) * spread / heads.dim**0.5
    out = rig.normal(tokens + 1, heads.queries, heads.dim)
    rig.ops.attend(heads, rig.buffer("queries", queries), cache, rig.buffer("out", out))
    out[:tokens] = list(attended(heads, queries, values, placed))
    rig.expect("out", out, rig.quantized_tolerance if heads.quantized else EXACT)
    return tokens


def quantize_and_attend(rig, tokens, *, heads):
    """Rounding may go either way at a tie, so the cache is judged by what attention makes of it."""
    placed = rig.place([(30, tokens - 2), (5, 2)])
    cache, values = add_cache(rig, heads, placed)
    x, angles = rig.normal(tokens, heads.queries + 2 * heads.kv, heads.dim), rig.normal(tokens, heads.dim // 2)
    bias, run = rig.normal(*x.shape[1:]), math.gcd(heads.dim, 32)
    # Keys are the size of those in the cache once they are transformed, and one is all zeros.
    for array in x, bias[None]:
        array[:, heads.queries : -heads.kv] /= run**0.5
    x[1, heads.queries] = -bias[heads.queries]
    queries, out = rig.normal(2, tokens + 1, heads.queries, heads.dim)
    buffers = {"x": x, "bias": bias, "rotations": rotation_table(angles)}
    buffers = {name: rig.buffer(name, array) for name, array in buffers.items()}
    # The last token has overflowed, which must not spoil the one before it in its page.
    rig.contents["x"][-1, heads.queries :] = np.nan
    written = rig.buffer("queries", queries)
    rig.ops.launch(QuantizeHeads(RotateAndCache(heads, biased=True)), cache=cache, out=written, **buffers)
    rig.ops.attend(heads, written, cache, rig.buffer("out", out))

    x = np.float64(x + bias)
    mixed = (turned(x, angles).reshape(-1, run) @ HADAMARD[:run, :run]).reshape(x.shape)
    queries[:tokens] = mixed[:, : heads.queries] / run / heads.dim**0.5 / np.log(2)
    write_slots(values, placed, mixed[:, heads.queries : -heads.kv], x[:, -heads.kv :])
    out[:tokens] = list(attended(heads, queries[:tokens], values, placed))
    rig.expect("queries", queries, EXACT)
    rig.expect("out", out[: tokens - 1], INT8)
    return tokens


def embedding(rig, tokens, *, format, rows, columns, split=False, rotated=False):
    matrix, weights = add_matrix(rig, format, rows, columns, split, rotated=rotated)
    if rotated:
        weights = rotate(weights) * add_gain(rig, matrix.row_gain)
    rig.place([(0, tokens)])
    ids = rig.rng.integers(rows, size=tokens)
    ids[:2] = rows - 1, 0
    rig.tokens[:tokens, plan.TOKEN_ID] = [-3, *ids[1:]]
    out = rig.normal(tokens + 1, columns)
    rig.ops.embed(matrix, sampled=rig.buffer("sampled", np.int32([1, 2, ids[0], 3])), out=rig.buffer("out", out))
    out[:tokens] = weights[ids]
    rig.expect("out", out, 1e-6)
    return tokens


def rotations(rig, tokens, *, dim):
    rig.place([(0, tokens)])
    rig.tokens[1:tokens, plan.TOKEN_POSITION] = rig.rng.integers(131072, size=tokens - 1)
    frequencies = 5e5 ** (-np.arange(0, dim, 2) / dim)
    turns = np.rint(frequencies / (2 * np.pi) * 2**32).astype(np.uint32)
    out = rig.normal(tokens + 1, 2 * dim)
    rig.ops.launch(Rotations(dim, dim), frequencies=rig.buffer("frequencies", turns), out=rig.buffer("out", out))
    out[:tokens] = rotation_table(rig.tokens[:tokens, plan.TOKEN_POSITION, None] * frequencies)
    rig.expect("out", out, 5e-5)
    return tokens


def qkv(heads, biased=False):
    return {"rows": (heads.queries + 2 * heads.kv) * heads.dim, "then": RotateAndCache(heads, biased), "norm": True}


PRODUCTS = {
    "q5 qkv": partial(product, format=Q5, columns=96, rotated=True, **qkv(Heads(3, 1, 48), biased=True)),
    "q4 residual": partial(product, format=Q4, rows=96, columns=2208, then=Residual(96), rotated=True),
    "q3 swiglu split": partial(
        product, format=Q3, rotated=True, rows=128, columns=32, then=SwiGlu(64, gelu=True), norm=True, split=True
    ),
    "q8 plain": partial(product, format=Q8, rows=32, columns=64, then=Residual(32)),
    "q6 head": partial(
        product, format=Q6, rotated=True, rows=77, columns=608, then=Store(128, cap=9.0), norm=True, stage="head"
    ),
    "f16 residual": partial(product, format=F16, rows=32, columns=160, then=Residual(32)),
    "f16 qkv split": partial(product, format=F16, columns=64, split=True, **qkv(Heads(4, 2, 16))),
}
BYTE_HEADS = Heads(6, 2, 48, score_cap=3.0, window=300, quantized=True)
ATTENTIONS = {
    "groups of 3": partial(attention, heads=Heads(6, 2, 64), depth=700),
    "first token, heads of 96": partial(attention, heads=Heads(2, 2, 96), depth=0),
    "32 heads in pairs": partial(attention, heads=Heads(32, 16, 16), depth=200),
    "group of 7, heads of 16": partial(attention, heads=Heads(7, 1, 16), depth=127),
    "window and cap": partial(attention, heads=Heads(2, 1, 32, score_cap=3.0, window=300), depth=640),
    "heads of 256": partial(attention, heads=Heads(2, 1, 256), depth=33),
    "q8, window and cap": partial(attention, heads=BYTE_HEADS, depth=640),
}
# Of what only the CPU's kernels do: sums in 16 bits, and a softmax whose top lags behind its scores.
CPU_ONLY = {
    **{f"{format.name} at its extremes": partial(extreme_product, format=format) for format in (Q5, Q6)},
    "scores far apart": partial(ATTENTIONS["groups of 3"], spread=30),
}
OTHERS = {
    "embed q4": partial(embedding, format=Q4, rows=77, columns=96),
    "embed q6 split": partial(embedding, format=Q6, rotated=True, rows=131, columns=1056, split=True),
    "embed q3": partial(embedding, format=Q3, rows=17, columns=32),
    "embed q8": partial(embedding, format=Q8, rows=17, columns=64, rotated=True),
    "embed f16": partial(embedding, format=F16, rows=17, columns=32),
    "quantize heads of 48": partial(quantize_and_attend, heads=BYTE_HEADS),
    "rotations": partial(rotations, dim=80),
    **SAMPLING,
}

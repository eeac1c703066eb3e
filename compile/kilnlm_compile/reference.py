"""Works out the check that a runtime puts a variant through: seeded inputs, and a few of the results they must give."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan
from kilnlm.tuning.check import fill_words
from kilnlm_compile.formats import GROUP, HADAMARD, TILE, Quantized
from kilnlm_compile.kernels.epilogues import Residual, RotateAndCache, Store, SwiGlu
from kilnlm_compile.kernels.state import PAGE, SCALE_BYTES, Heads
from kilnlm_compile.kernels.vectors import LOG2_E
from kilnlm_compile.spec import GELU_CUBIC, GELU_SLOPE
from kilnlm_compile.variants import Product

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

SAMPLES, SAMPLED_TOKENS = 24, 6
# The fewest outputs that a tile of rows gives.
NEARBY = TILE // 2
# The error that a sum may have, as a share of its usual size. Rounding activations to int8 costs an eighth of this.
LEEWAY = 0.04
# As f16 values or scales these are 2^-7 to 2^-3, and as codes they leave all but three bits of sixteen to chance.
WEIGHT_BITS = 0x8FFF8FFF, 0x20002000
# From a half to two, either sign.
CACHE_BITS = 0x87FF87FF, 0x38003800
# As an 8-bit cache's scales these are 2^-7 to 2^-5, and as its codes they leave three bytes of four to chance.
BYTE_CACHE_BITS = 0x80FFFFFF, 0x3C000000


@dataclass(frozen=True)
class _Output:
    """What an epilogue writes to one buffer: where, and its values as a function of the product's sums."""

    role: str
    at: Indices
    values: Callable[[Floats], Floats]


class _Inputs:
    def __init__(self) -> None:
        self.fills: list[plan.Fill] = []

    def words(self, role: str, at: int, count: int, keep: int, force: int) -> NDArray[np.uint32]:
        self.fills.append({"buffer": role, "at": at, "words": count, "keep": keep, "force": force})
        return fill_words(self.fills[-1], len(self.fills) - 1)

    def floats(self, role: str, rows: Indices, width: int, size: float = 1.0) -> Floats:
        """Fills up to the last of `rows`, and returns those. Values have either sign, and are about `size`."""
        exponent = 126 + 2 * round(float(np.log2(size)) / 2)
        words = self.words(role, 0, (int(rows[-1]) + 1) * width, 0x80FFFFFF, exponent << 23)
        return words.view(np.float32).reshape(-1, width)[rows].astype(np.float64)

    def cache(self, heads: Heads, tokens: int) -> NDArray[np.uint32]:
        bits = BYTE_CACHE_BITS if heads.quantized else CACHE_BITS
        return self.words("cache", 0, -(-tokens // PAGE) * heads.page_bytes // 4, *bits)


def product_check(work: Product, tokens: int, key_run: int) -> plan.Check:
    """Only a few tiles of the matrix are filled, so the check is quick at any size."""
    inputs, input = _Inputs(), work.input
    some = np.unique(np.linspace(0, tokens - 1, SAMPLED_TOKENS).astype(np.intp))
    x = inputs.floats("x", some, input.columns)
    if input.norm_eps is not None:
        x /= np.sqrt((x**2).mean(1, keepdims=True) + input.norm_eps)
    if input.has_gain:
        x *= inputs.floats("gain", some[:1], input.columns, 1 / 16)
    if input.rotated:
        x = np.einsum("gi,ij->gj", x.reshape(-1, GROUP), HADAMARD).reshape(x.shape)
    rows, weights = _some_rows(inputs, work)
    sums, size = np.einsum("tc,rc->tr", x, weights), float(np.sqrt((x**2).mean() * (weights**2).sum(1).max()))

    rng, expected = np.random.default_rng(0), []
    errors = rng.choice([-LEEWAY * size, LEEWAY * size], (8, *sums.shape))
    for output in _outputs(inputs, work, some, rows, size, key_run):
        values = output.values(sums)
        chosen = _largest_nearby(values.ravel(), _sample(values.size))
        tolerance = max(np.abs(output.values(sums + error) - values).flat[chosen].max() for error in errors)
        expected.append(_expected(output.role, output.at.flat[chosen], values.flat[chosen], tolerance))
    return {"rows": tokens, "depth": 0, "fills": inputs.fills, "expected": expected}


def attention_check(heads: Heads, tokens: int, depth: int, key_run: int) -> plan.Check:
    inputs, window = _Inputs(), heads.window if heads.window else depth + tokens
    # Deeper than this, a sliding layer's pages are no longer in order.
    depth = min(depth, window)
    every = np.arange(tokens)
    queries = inputs.floats("queries", every, heads.width, 1.5 / heads.dim**0.5).reshape(tokens, -1, heads.dim)
    cache = inputs.cache(heads, depth + tokens)
    inputs.floats("out", every, heads.width)
    at, values = _sample(queries.size), []
    for token, head, dim in zip(*np.unravel_index(at, queries.shape), strict=True):
        positions, kv_head = np.arange(depth + token + 1)[-window:], head // heads.group
        keys = _cached(cache, heads, positions[:, None], kv_head, np.arange(heads.dim), key_run)
        shares = 2 ** _capped(keys @ queries[token, head], heads.score_cap and heads.score_cap * LOG2_E)
        values.append(shares @ _cached(cache, heads, positions, heads.kv + kv_head, dim, key_run) / shares.sum())
    expected = _expected("out", at, np.array(values), LEEWAY * float(np.std(values)))
    return {"rows": tokens, "depth": depth, "fills": inputs.fills, "expected": [expected]}


def _some_rows(inputs: _Inputs, work: Product) -> tuple[Indices, Floats]:
    """Fill the first, middle and last tile of each part, and the first that holds keys."""
    tile_words = work.input.groups * work.format.block_words
    rows, weights = [], []
    for index, part in enumerate(work.parts):
        wanted = {0, len(part) // 2 | TILE, len(part) - 1}
        if isinstance(work.epilogue, RotateAndCache):
            wanted.add(work.epilogue.heads.width - part.start)
        for tile in sorted({row // TILE for row in wanted if 0 <= row < len(part)}):
            words = inputs.words(f"weights.{index}", tile * tile_words, tile_words, *WEIGHT_BITS)
            rows.append(part[tile * TILE : (tile + 1) * TILE])
            weights.append(Quantized.unpack(work.format, words.reshape(1, -1, work.format.block_words)).values())
            weights[-1] = weights[-1][: len(rows[-1])]
    return np.concatenate(rows), np.concatenate(weights).astype(np.float64)


def _outputs(
    inputs: _Inputs, work: Product, tokens: Indices, rows: Indices, size: float, key_run: int
) -> list[_Output]:
    token = tokens[:, None]
    match work.epilogue:
        case Store(stride, cap):
            inputs.floats("out", tokens, stride, size)
            return [_Output("out", token * stride + rows, lambda sums: _capped(sums, cap))]
        case Residual(stride):
            earlier = inputs.floats("out", tokens, stride, size)[:, rows]
            return [_Output("out", token * stride + rows, lambda sums: earlier + sums)]
        case SwiGlu(width, gelu):
            inputs.floats("out", tokens, width, size)
            return [_Output("out", token * width + rows[::2] // 2, lambda sums: _swiglu(sums, gelu))]
        case RotateAndCache(heads, biased):
            inputs.floats("out", tokens, heads.width, size)
            inputs.cache(heads, int(tokens[-1]) + 1)
            table = inputs.floats("rotations", tokens, 2 * heads.dim)
            bias = inputs.floats("bias", tokens[:1], work.rows, size)[:, rows] if biased else 0
            head, dim = np.divmod(rows, heads.dim)
            is_query, is_value = head < heads.queries, head >= heads.queries + heads.kv

            def rotated(sums: Floats) -> Floats:
                sums = sums + bias
                partners = sums[:, np.arange(len(rows)) ^ 1]
                return np.where(is_value, sums, sums * table[:, dim] + partners * table[:, heads.dim + dim])

            scale, cached = heads.query_scale, _cache_at(heads, token, head - heads.queries, dim, key_run)
            return [
                _Output("out", token * heads.width + rows[is_query], lambda sums: rotated(sums)[:, is_query] * scale),
                _Output("cache", cached[:, ~is_query], lambda sums: rotated(sums)[:, ~is_query]),
            ]


def _capped(values: Floats, cap: float | None) -> Floats:
    return cap * np.tanh(values / cap) if cap else values


def _swiglu(sums: Floats, gelu: bool) -> Floats:
    gate, up = sums[:, ::2], sums[:, 1::2]
    argument = GELU_SLOPE * (gate + GELU_CUBIC * gate**3) if gelu else gate
    activated: Floats = gate * (1 + np.tanh(argument / 2)) / 2 * up
    return activated


def _cached(
    cache: NDArray[np.uint32], heads: Heads, position: Indices, head: Indices, dim: Indices, key_run: int
) -> Floats:
    at = _cache_at(heads, position, head, dim, key_run)
    if not heads.quantized:
        return cache.view(np.float16)[at].astype(np.float64)
    (page, slot), (is_value, kv_head) = np.divmod(position, PAGE), np.divmod(head, heads.kv)
    scales = cache.view(np.float32)[heads.scales_at(page, kv_head, SCALE_BYTES) + is_value * PAGE + slot]
    values: Floats = cache.view(np.int8)[at] * scales.astype(np.float64)
    return values


def _cache_at(heads: Heads, position: Indices, head: Indices, dim: Indices, key_run: int) -> Indices:
    """Offsets in elements, with pages in order. Heads count through the keys and then through the values."""
    page, slot = np.divmod(position, PAGE)
    key = heads.keys_at(page, head) + heads.key_offset(slot, dim, key_run)
    value = heads.values_at(page, head - heads.kv) + heads.value_offset(slot, dim)
    at: Indices = np.where(head < heads.kv, key, value)
    return at


def _sample(count: int) -> Indices:
    """The two ends, where tiles are cut short, and some between."""
    return np.unique([0, count - 1, *np.random.default_rng(0).permutation(count)[: SAMPLES - 2]])


def _largest_nearby(values: Floats, at: Indices) -> Indices:
    """Samples share one tolerance, within which a small value could not be told from zero."""
    runs = np.minimum(at[:, None] // NEARBY * NEARBY + np.arange(NEARBY), len(values) - 1)
    return np.unique(runs[np.arange(len(runs)), np.abs(values[runs]).argmax(1)])


def _expected(role: str, at: Indices, values: Floats, tolerance: float) -> plan.Expected:
    # Values are stored as multiples of a small step, which keeps the plan short.
    step = float(f"{tolerance / plan.CHECK_STEPS:.1e}")
    return {
        "buffer": role,
        "half": role == "cache",
        "at": at.tolist(),
        "step": step,
        "values": np.rint(values / step).astype(int).tolist(),
    }

"""Finishes the QKV product for an 8-bit cache. No product can fuse this, since a head's scale needs all of the head."""

import math
from dataclasses import dataclass

from kilnlm_compile.formats import GROUP
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import HeadPart, RotateAndCache, Store
from kilnlm_compile.kernels.linear import hadamard
from kilnlm_compile.kernels.norms import head_reader
from kilnlm_compile.kernels.state import PAGE, SCALE_BYTES, State
from kilnlm_compile.kernels.vectors import (
    Expr,
    all_of,
    bitcast,
    clamp,
    convert,
    greatest,
    lane,
    least,
    select,
    splat,
    total,
    unsigned,
    vector_type,
)

# The bits of 2 ** -64 and 2 ** 64. Magnitudes order as their bits do, with NaN above all.
LEAST_PEAK, MOST_PEAK = 63 << 23, 191 << 23


@dataclass(frozen=True)
class QuantizeHeads:
    """A group takes one head of `x`, which it overwrites. Queries go to `out`, and keys and values to the cache.

    Rotated queries and keys both go through a Hadamard transform, in runs of 32 or else of 16. That leaves their dot
    products alone, and spreads the few large dimensions that would take up all of a key's range.
    """

    rotation: RotateAndCache
    eps: float | None = None
    """If set, queries and keys are normalised first."""
    name = "quantize_heads"
    threads = 32

    @property
    def grid(self) -> tuple[int, int]:
        return self.rotation.heads.queries + 2 * self.rotation.heads.kv, 1

    def emit(self, k: Builder) -> None:
        heads, x = self.rotation.heads, k.buffer("x", vector_type("float32", k.lanes))
        run, read = math.gcd(heads.dim, GROUP), head_reader(k, heads, self.eps)
        peaks = k.cell(splat(unsigned(LEAST_PEAK), k.lanes))
        vectors, x_at = run // k.lanes, k.let((k.block * self.grid[0] + k.group) * (heads.dim // k.lanes))

        with k.spread(heads.dim // run) as number:
            indices = [k.let(number * vectors + index) for index in range(vectors)]
            rows = [k.let(k.group * heads.dim + index * k.lanes) for index in indices]
            parts = [self.rotation.rotate(k, k.block, row, read(at)) for row, at in zip(rows, indices, strict=True)]
            mixed = hadamard(k, [self._centred(k, row, each) for row, each in zip(rows, parts, strict=True)])
            for row, index, each, value in zip(rows, indices, parts, mixed, strict=True):
                with k.when(k.group < heads.queries):
                    Store(heads.width).apply(k, k.block, row, value * (heads.query_scale / run))
                x[x_at + index] = kept = k.let(select(k.group < heads.queries + heads.kv, value, each.plain))
                peaks.value = greatest(peaks.value, bitcast("uint32", kept) & unsigned(0x7FFFFFFF))

        # Attention multiplies a stale slot's scale by zero, so not even a NaN may give one that is not finite.
        (peak,) = k.reduce((greatest, k.let(bitcast("float32", k.let(least(peaks.value, unsigned(MOST_PEAK)))))))
        with k.when(k.group >= heads.queries):
            self._store(k, x_at, peak, run)

    def _centred(self, k: Builder, row: Expr, part: HeadPart) -> Expr:
        """Takes a key's bias off again in the slower half of its pairs, where it barely turns and can dwarf the rest.

        That moves all of a query's scores alike, which only a cap would notice.
        """
        heads = self.rotation.heads
        if not self.rotation.biased or heads.score_cap:
            return part.rotated
        bias = k.let(k.buffer("bias", vector_type("float32", k.lanes))[row // k.lanes])
        # Whole vectors of any width, so that all processors agree.
        slow = all_of(k.group >= heads.queries, part.dim >= heads.dim // 32 * 16)
        return k.let(part.rotated - select(slow, bias, 0.0))

    def _store(self, k: Builder, x_at: Expr, peak: Expr, run: int) -> None:
        """Each thread reads back the runs that it wrote."""
        heads, x = self.rotation.heads, k.buffer("x", vector_type("float32", k.lanes))
        page, slot = State(k).place(heads, k.block)
        is_value = k.let(select(k.group < heads.queries + heads.kv, 0, 1))
        kv_head, factor = k.let(k.group - heads.queries - is_value * heads.kv), k.let(127.0 / peak)
        with k.leader():
            scale_at = heads.scales_at(page, kv_head) + (is_value * PAGE + slot) * SCALE_BYTES
            _store_bytes(k, scale_at, bitcast("uint32", peak * (1 / 127)))

        keys_at, values_at = k.let(heads.keys_at(page, kv_head)), k.let(heads.values_at(page, kv_head))
        with k.spread(heads.dim // run) as part, k.loop(run // k.lanes) as vector:
            index = k.let(part * (run // k.lanes) + vector)
            for number, word in enumerate(_signed_bytes(k, x[x_at + index] * factor)):
                dim = k.let(index * k.lanes + 4 * number)
                with k.when(is_value == 0):
                    _store_bytes(k, keys_at + heads.key_offset(slot, dim, k.key_run), word)
                with k.when(is_value == 1):
                    _store_bytes(k, values_at + heads.value_offset(slot, dim, k.slot_run), word, k.slot_run)


def _signed_bytes(k: Builder, scaled: Expr) -> list[Expr]:
    """A word for each four lanes. A cast rounds towards zero, so the lanes are made positive for it."""
    codes = k.let(convert("uint32", k.let(clamp(k.let(scaled), -127.0, 127.0) + 128.5)))
    return [
        k.let(total(lane(codes, first + byte) << unsigned(8 * byte) for byte in range(4)) ^ unsigned(0x80808080))
        for first in range(0, k.lanes, 4)
    ]


def _store_bytes(k: Builder, at: Expr, word: Expr, stride: int = 1) -> None:
    """Only where slots are interleaved is there any need, or any way, to write less than a word."""
    at, word = k.let(at), k.let(word)
    if k.slot_run == 1:
        k.buffer("cache", "uint32")[at // 4] = word
        return
    for byte in range(4):
        k.buffer("cache", "uint8")[at + byte * stride] = convert("uint8", word >> unsigned(8 * byte))

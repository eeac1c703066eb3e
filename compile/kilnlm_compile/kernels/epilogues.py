"""What a matrix product does with its results before they leave registers. Each is written once for all targets."""

from dataclasses import dataclass
from typing import NamedTuple

from kilnlm_compile.formats import MAX_HALF
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import (
    LOG2_E,
    Expr,
    clamp,
    lanes_of,
    least,
    pick,
    split_index,
    vector_type,
)
from kilnlm_compile.spec import GELU_CUBIC, GELU_SLOPE


def capped(k: Builder, value: Expr, cap: float | None) -> Expr:
    """`cap * tanh(value / cap)`."""
    if cap is None:
        return value
    return cap - 2 * cap / (1.0 + k.exp2(least(value * (2 * LOG2_E / cap), 100.0)))


@dataclass(frozen=True)
class Store:
    """`out[token] = result`, in rows of `stride` floats."""

    stride: int
    cap: float | None = None
    name = "store"

    def apply(self, k: Builder, token: Expr, row: Expr, value: Expr) -> None:
        k.buffer("out", str(value.ty.dtype))[(token * self.stride + row) // lanes_of(value)] = capped(
            k, value, self.cap
        )


@dataclass(frozen=True)
class Residual:
    """`out[token] += result`."""

    stride: int
    name = "residual"

    def apply(self, k: Builder, token: Expr, row: Expr, value: Expr) -> None:
        k.accumulate("out", k.let((token * self.stride + row) // lanes_of(value)), value)


@dataclass(frozen=True)
class SwiGlu:
    """`out[token] = silu(gate) * up`, or the same with GELU, from rows that alternate between the two."""

    width: int
    gelu: bool = False
    name = "swiglu"

    def apply(self, k: Builder, token: Expr, row: Expr, value: Expr) -> None:
        gate, up = (k.let(pick(value, range(first, lanes_of(value), 2))) for first in (0, 1))
        argument = gate * (gate * gate * GELU_CUBIC + 1.0) * GELU_SLOPE if self.gelu else gate
        activated = gate * up / (1.0 + k.exp2(least(argument * -LOG2_E, 100.0)))
        Store(self.width).apply(k, token, row // 2, activated)


class HeadPart(NamedTuple):
    """A vector of the QKV product's results, with any bias."""

    head: Expr
    """Counted through the queries, the keys and the values."""
    dim: Expr
    plain: Expr
    rotated: Expr


@dataclass(frozen=True)
class RotateAndCache:
    """Rotates queries and keys. Queries go to `out`; keys and values go to the token's slot in an f16 cache."""

    heads: Heads
    biased: bool = False
    name = "qkv"

    def apply(self, k: Builder, token: Expr, row: Expr, value: Expr) -> None:
        heads, lanes = self.heads, lanes_of(value)
        head, dim, value, rotated = self.rotate(k, token, row, value)
        with k.when(head < heads.queries):
            Store(heads.width).apply(k, token, row, rotated * heads.query_scale)
        with k.when(head >= heads.queries):
            page, slot = State(k).place(heads, token)
            kv_head = k.let(head - heads.queries)
            with k.when(kv_head < heads.kv):
                key, run = k.let(clamp(rotated, -MAX_HALF, MAX_HALF)), k.key_run
                start = k.let(heads.keys_at(page, kv_head) + heads.key_offset(slot, dim, run))
                for first in range(0, lanes, run):
                    k.store_halves("cache", start + first * PAGE, pick(key, range(first, min(first + run, lanes))))
            with k.when(kv_head >= heads.kv):
                start = heads.values_at(page, kv_head - heads.kv) + heads.value_offset(slot, dim)
                k.store_halves("cache", start, clamp(value, -MAX_HALF, MAX_HALF))

    def rotate(self, k: Builder, token: Expr, row: Expr, value: Expr) -> HeadPart:
        heads, lanes = self.heads, lanes_of(value)
        if self.biased:
            value = k.let(value + k.buffer("bias", vector_type("float32", lanes))[row // lanes])
        head, dim = map(k.let, split_index(row, heads.dim))
        rotations = k.buffer("rotations", vector_type("float32", lanes))
        at = k.let((token * 2 * heads.dim + dim) // lanes)
        partner = pick(value, (index ^ 1 for index in range(lanes)))
        return HeadPart(head, dim, value, k.let(value * rotations[at] + partner * rotations[at + heads.dim // lanes]))


Epilogue = Store | Residual | SwiGlu | RotateAndCache

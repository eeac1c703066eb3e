"""The sampler, for every target: top-k, then top-p, then temperature.

Nothing is sorted. Each filter finds the lowest logit that it keeps by bisection, and keeps ties. The draw is the
Gumbel-max trick, with noise hashed from the seed, the position and the token id, so it needs no state and does not
depend on how a device shares out the vocabulary.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add, mul

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder, Cell
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import (
    HUGE,
    LOG2_E,
    Expr,
    bitcast,
    convert,
    greatest,
    lane_indices,
    least,
    select,
    splat,
    unsigned,
    vector_type,
)

# Each round at least halves the range, so this many separate any two logits that differ enough to matter.
BISECTION_ROUNDS = 32


@dataclass(frozen=True)
class Sample:
    vocab_size: int
    """The tokens that may be drawn. Any further rows of the model's only pad it."""
    stride: int
    name = "sample"
    grid = (1, 1)

    def emit(self, k: Builder) -> None:
        state, row = State(k), _Row(k, self.vocab_size, self.stride)
        temperature = k.let(state.output(k.block, plan.OUTPUT_TEMPERATURE, "float32"))
        top_k = k.let(state.output(k.block, plan.OUTPUT_TOP_K))
        top_p = k.let(state.output(k.block, plan.OUTPUT_TOP_P, "float32"))
        top, best = row.argmax(lambda ids, logits: logits)
        chosen = k.cell(best)

        with k.when(temperature > 0.0):
            floor = k.cell(-HUGE / 2)
            with k.when(top_k > 0):
                row.raise_floor(floor, top, lambda logits: 1.0, lambda _: convert("float32", top_k))
            with k.when(top_p < 1.0):
                row.raise_floor(floor, top, lambda logits: k.exp2((logits - top) * LOG2_E), lambda mass: mass * top_p)

            position = convert("uint32", state.position(state.source("sample", k.block)))
            low, high = (state.output(k.block, at, "uint32") for at in (plan.OUTPUT_SEED_LOW, plan.OUTPUT_SEED_HIGH))
            stream = _mix(k, k.wrapping(add, _mix(k, _mix(k, low ^ unsigned(0x9E3779B9)) ^ high), position))
            # Mixed twice: one round would cancel the first below, for the token whose id equals the seed.
            salt = _mix(k, _mix(k, stream ^ low))
            # The limits keep the product finite at the smallest temperatures.
            sharpness = k.let(LOG2_E / greatest(temperature, 1e-20))

            def score(ids: Expr, logits: Expr) -> Expr:
                noise = _gumbel(k, _mix(k, _mix(k, bitcast("uint32", ids) ^ stream) ^ salt))
                return select(logits >= floor.value, greatest(logits - top, -1e9) * sharpness + noise, -HUGE)

            chosen.value = row.argmax(score)[1]
        with k.leader():
            k.buffer(plan.SAMPLED, "int32")[k.block] = chosen.value


class _Row:
    """Passes over one row of logits."""

    def __init__(self, k: Builder, size: int, stride: int) -> None:
        self._k, self._size, self._stride = k, size, stride
        self._logits = k.buffer(plan.LOGITS, vector_type("float32", k.lanes))

    @contextmanager
    def scan(self) -> Iterator[tuple[Expr, Expr]]:
        """Token ids and their logits, a vector at a time. Padding reads as `-HUGE`."""
        k = self._k
        with k.spread(-(-self._size // k.lanes)) as index:
            ids = k.let(index * k.lanes + lane_indices(k.lanes))
            logits = self._logits[k.block * (self._stride // k.lanes) + index]
            yield ids, k.let(select(ids < self._size, logits, -HUGE) if self._size % k.lanes else logits)

    def argmax(self, score: Callable[[Expr, Expr], Expr]) -> tuple[Expr, Expr]:
        """The top score, and the lowest id that has it."""
        k = self._k
        best, where = k.cell(splat(-HUGE, k.lanes)), k.cell(splat(0, k.lanes))
        with self.scan() as (ids, logits):
            value = k.let(score(ids, logits))
            where.value = select(value > best.value, ids, where.value)
            best.value = select(value > best.value, value, best.value)
        (top,) = k.reduce((greatest, best.value))
        (first,) = k.reduce((least, select(best.value >= top, convert("float32", where.value), self._size - 1.0)))
        return top, k.let(convert("int32", first))

    def raise_floor(
        self, floor: Cell, top: Expr, weight: Callable[[Expr], Expr], needed: Callable[[Expr], Expr]
    ) -> None:
        """Raise `floor` to the highest logit at which the tokens kept weigh `needed(their weight now)`."""
        k = self._k
        mass, lowest, _ = self._measure(floor.value, weight, True)
        floor.value = lowest
        target, ceiling = k.let(needed(mass)), k.cell(top)
        # A fixed count, because WGSL allows no barrier in a loop whose end depends on shared memory.
        with k.loop(BISECTION_ROUNDS):
            open_range = floor.value < ceiling.value
            halfway = k.let((floor.value + ceiling.value) * 0.5)
            pivot = k.let(select(halfway > floor.value, halfway, ceiling.value))
            mass, above, below = self._measure(pivot, weight, open_range)
            with k.when(open_range):
                floor.value = select(mass >= target, above, floor.value)
                ceiling.value = select(mass > target, ceiling.value, select(mass < target, below, above))

    def _measure(self, pivot: Expr, weight: Callable[[Expr], Expr], active: Expr) -> tuple[Expr, Expr, Expr]:
        """The weight at or above `pivot`, and the nearest logit on each side of it."""
        k = self._k
        mass, above, below = k.zeros(k.lanes), k.cell(splat(HUGE, k.lanes)), k.cell(splat(-HUGE, k.lanes))
        with k.when(active), self.scan() as (_, logits):
            kept = logits >= pivot
            mass.value += select(kept, weight(logits), 0.0)
            above.value = least(above.value, select(kept, logits, HUGE))
            below.value = greatest(below.value, select(kept, -HUGE, logits))
        mass_total, nearest_above, nearest_below = k.reduce(
            (add, mass.value), (least, above.value), (greatest, below.value)
        )
        return mass_total, nearest_above, nearest_below


def _mix(k: Builder, bits: Expr) -> Expr:
    """MurmurHash3's 32-bit finaliser."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = k.let(bits)
        bits = k.wrapping(mul, bits ^ (bits >> unsigned(shift)), unsigned(multiplier))
    bits = k.let(bits)
    return k.let(bits ^ (bits >> unsigned(16)))


def _gumbel(k: Builder, bits: Expr) -> Expr:
    """Gumbel noise in base 2, up to a constant."""
    uniform = k.let(least((convert("float32", bitcast("int32", bits >> unsigned(1))) + 0.5) * 2.0**-31, 0.9999999))
    # Rare tokens win on tiny draws, whose digits `1 - uniform` would round away. A series keeps them.
    series = uniform * (uniform * (uniform * (LOG2_E / 3) + LOG2_E / 2) + LOG2_E)
    return 0.0 - k.log2(select(uniform < 2.0**-6, series, 0.0 - k.log2(1.0 - uniform)))

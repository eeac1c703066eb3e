"""The draw is the Gumbel-max trick: the token whose logit is highest once noise is added.

The noise is hashed from the seed, the position and the token id. So it needs no state, and does not depend on how a
device shares out the vocabulary or on which tokens the filters leave.
"""

from operator import add, mul

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.vectors import (
    HUGE,
    LOG2_E,
    Expr,
    bitcast,
    convert,
    greatest,
    least,
    select,
    splat,
    unsigned,
)


class Noise:
    def __init__(self, k: Builder, seed_low: Expr, seed_high: Expr, position: Expr, temperature: Expr) -> None:
        self._k = k
        seed = _mix(k, _mix(k, seed_low ^ unsigned(0x9E3779B9)) ^ seed_high)
        self._stream = _mix(k, k.wrapping(add, seed, convert("uint32", position)))
        # Mixed twice: one round would cancel the first below, for the token whose id equals the seed.
        self._salt = _mix(k, _mix(k, self._stream ^ seed_low))
        # Whichever side has to shrink does, so that no temperature makes a score overflow.
        self._logit_share = k.let(1.0 / greatest(temperature, 1.0))
        self._noise_share = k.let(least(temperature, 1.0) * (1 / LOG2_E))
        self._best = k.cell(-HUGE / 2)

    def added_to(self, ids: Expr, logits: Expr) -> Expr:
        """A vector that cannot match this thread's best so far reads as ruled out, which spares most logarithms."""
        k, scores = self._k, self._k.cell(splat(-HUGE, self._k.lanes))
        bits = _mix(k, _mix(k, bitcast("uint32", ids) ^ self._stream) ^ self._salt)
        uniform = k.let((convert("float32", bitcast("int32", bits >> unsigned(1))) + 0.5) * 2.0**-31)
        scaled = k.let(select(logits > -HUGE / 2, logits * self._logit_share, -HUGE))
        # The noise is under -log2(uniform), and a float's bits are a little under its logarithm.
        most = 127.0 - convert("float32", bitcast("int32", uniform)) * 2.0**-23
        with k.when(k.across_lanes(greatest, scaled + most * self._noise_share) >= self._best.value):
            scores.value = scaled + _gumbel(k, uniform) * self._noise_share
            self._best.value = greatest(self._best.value, k.across_lanes(greatest, scores.value))
        return scores.value


def _mix(k: Builder, bits: Expr) -> Expr:
    """MurmurHash3's 32-bit finaliser."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = k.let(bits)
        bits = k.wrapping(mul, bits ^ (bits >> unsigned(shift)), unsigned(multiplier))
    bits = k.let(bits)
    return k.let(bits ^ (bits >> unsigned(16)))


def _gumbel(k: Builder, uniform: Expr) -> Expr:
    """Gumbel noise in base 2, up to a constant."""
    uniform = k.let(least(uniform, 0.9999999))
    # Rare tokens win on tiny draws, whose digits `1 - uniform` would round away. A series keeps them.
    series = uniform * (uniform * (uniform * (LOG2_E / 3) + LOG2_E / 2) + LOG2_E)
    return 0.0 - k.log2(select(uniform < 2.0**-6, series, 0.0 - k.log2(1.0 - uniform)))

"""How one matrix is made ready for rounding: the transform of its input, its correction, and its columns' feedback.

With channel scales `s` and the Hadamard matrix `H` of each group, `W x = (W s H) (H x / s)`. The scales move outliers
out of the input, and `H` spreads what is left over the group, so that no one weight sets a group's step and no one
input magnifies a weight's error.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kilnlm_compile.formats import GROUP, HADAMARD, Format, Quantized
from kilnlm_compile.quantize import Feedback, Floats, quantize

ROTATION = (HADAMARD / GROUP**0.5).astype(np.float32)
# Added to the moments' diagonal as a share of its median, for directions that the text happened not to use.
DAMPING = 0.1
# Little of the residual stream's error can be told from one matrix's input, so that fit is damped this many times more.
RESIDUAL_DAMPING = 5
# The share of a fitted correction that holds on other text.
TRUST = 0.9
# More than float32 sums can lose. Without it on their diagonal, the moments might be indefinite.
MOMENT_ERROR = 1e-3
# No channel counts as smaller than this share of the median.
FLOOR = 1e-3


@dataclass(frozen=True)
class Evidence:
    """What a text shows of one matrix, in a model whose earlier matrices are rounded."""

    tokens: int
    moments: Floats
    """The mean outer product of its input."""
    shortfall: Floats | None = None
    """The mean outer product of what its output lacks, against the exact model's, with its input."""
    residual: bool = False
    """Whether that output is the whole residual stream."""

    @property
    def usable(self) -> bool:
        finite = all(np.isfinite(each).all() for each in (self.moments, self.shortfall) if each is not None)
        return finite and bool(self.moments.any())

    @property
    def damping(self) -> float:
        """The fewer tokens a column, the more directions go unseen."""
        return DAMPING + len(self.moments) / self.tokens


@dataclass(frozen=True)
class Rounding:
    format: Format
    scales: Floats | None = None
    """The signed scale of each channel, if the matrix is rotated."""
    feedback: Feedback | None = None
    correction: Floats | None = None
    """Added to the rotated matrix, to make up for the errors of those before it."""

    @classmethod
    def rotating(cls, format: Format, strips: Iterable[Floats], evidence: Evidence | None) -> "Rounding":
        """Without evidence, the input's channels are taken to be alike."""
        weight_sizes = np.asarray(sum(np.einsum("ij,ij->j", strip, strip, dtype=np.float64) for strip in strips))
        if evidence is None or not evidence.usable:
            return cls(format, _scales(np.ones_like(weight_sizes), weight_sizes))
        moments = evidence.moments.astype(np.float64)
        np.fill_diagonal(moments, moments.diagonal() * (1 + MOMENT_ERROR))
        # Feedback cancels what the other channels can predict of a channel, so only the rest of it counts.
        unpredictable = 1 / np.square(_whitener(_damped(moments, evidence.damping))).sum(0)
        scales = _scales(unpredictable, weight_sizes)
        moments = _rotate(_rotate(moments / scales / scales[:, None]).T)
        feedback = Feedback.of(_damped(moments, evidence.damping))
        if evidence.shortfall is None:
            return cls(format, scales, feedback)
        # Ridge regression of what the output lacks on the input.
        whitener = _whitener(_damped(moments, evidence.damping * (RESIDUAL_DAMPING if evidence.residual else 1)))
        return cls(format, scales, feedback, TRUST * _rotate(evidence.shortfall / scales) @ whitener.T @ whitener)

    def input_gain(self) -> Floats | float:
        """The kernels' transform is unscaled, so its factor goes here."""
        return 1.0 if self.scales is None else GROUP**-0.5 / self.scales

    def apply(self, values: Floats, rows: range) -> Quantized:
        """`values` are those rows of the matrix."""
        if self.scales is not None:
            values = _rotate(values * self.scales)
        if self.correction is not None:
            values = values + self.correction[rows.start : rows.stop]
        return quantize(values, self.format, self.feedback)

    def restore(self, rounded: Quantized) -> Floats:
        """The rows that act on an untransformed input as these do on a transformed one."""
        return rounded.values() if self.scales is None else _rotate(rounded.values()) / self.scales


def _scales(input_sizes: np.ndarray, weight_sizes: np.ndarray) -> Floats:
    """The fourth root makes the product of the two sizes least. Random signs keep a shared offset from piling up."""
    signs = np.random.default_rng(0).choice([-1, 1], len(input_sizes))
    return np.asarray((_relative(input_sizes) / _relative(weight_sizes)) ** 0.25 * signs, np.float32)


def _relative(sizes: np.ndarray) -> np.ndarray:
    typical = np.median(sizes) or sizes.mean()
    return np.clip(sizes / typical, FLOOR, FLOOR**-2) if typical else np.ones(len(sizes))


def _rotate(rows: np.ndarray) -> np.ndarray:
    return np.reshape(rows.reshape(-1, GROUP) @ ROTATION, rows.shape)


def _damped(moments: np.ndarray, share: float) -> np.ndarray:
    """The trace's part serves when most channels are dead."""
    result = moments.copy()
    np.fill_diagonal(result, moments.diagonal() + share * np.median(moments.diagonal()) + 1e-9 * moments.trace())
    return result


def _whitener(moments: np.ndarray) -> Floats:
    """The triangular `T` for which `T.T @ T` is the inverse of the moments."""
    return _invert_lower(np.linalg.cholesky(moments).astype(np.float32))


def _invert_lower(lower: Floats) -> Floats:
    """NumPy has no triangular solver, and its general one is several times slower."""
    if len(lower) <= 2 * GROUP:
        return np.asarray(np.linalg.inv(lower), np.float32)
    half, result = len(lower) // 2, np.zeros_like(lower)
    first = result[:half, :half] = _invert_lower(lower[:half, :half])
    second = result[half:, half:] = _invert_lower(lower[half:, half:])
    result[half:, :half] = -(second @ lower[half:, :half] @ first)
    return result

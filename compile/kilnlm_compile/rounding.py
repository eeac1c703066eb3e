"""How one matrix is made ready for rounding: the transform of its input, and the feedback between its columns.

With channel scales `s` and the Hadamard matrix `H` of each group, `W x = (W s H) (H x / s)`. The scales move outliers
out of the input, and `H` spreads what is left over the group, so that no one weight sets a group's step and no one
input magnifies a weight's error.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kilnlm_compile.formats import GROUP, Format, Quantized
from kilnlm_compile.quantize import Feedback, Floats, quantize

_INDICES = np.arange(GROUP)
HADAMARD = ((-1.0) ** np.bitwise_count(_INDICES[:, None] & _INDICES) / GROUP**0.5).astype(np.float32)
# Added to the moments' diagonal as a share of its median, for directions that the text happened not to use.
DAMPING = 0.05
# No channel counts as smaller than this share of the median.
FLOOR = 1e-3


@dataclass(frozen=True)
class Rounding:
    format: Format
    scales: Floats | None = None
    """The signed scale of each channel, if the matrix is rotated."""
    feedback: Feedback | None = None

    @classmethod
    def rotating(cls, format: Format, strips: Iterable[Floats], inputs: Floats | None) -> "Rounding":
        """`inputs` holds the input's second moments. Without them, its channels are taken to be alike."""
        weight_sizes = sum(np.einsum("ij,ij->j", strip, strip, dtype=np.float64) for strip in strips)
        input_sizes = np.ones_like(weight_sizes) if inputs is None else inputs.diagonal()
        # The fourth root makes the product of the two sizes least. Random signs keep a shared offset from piling up.
        scales = (_relative(input_sizes) / _relative(np.asarray(weight_sizes))) ** 0.25
        scales = (scales * np.random.default_rng(0).choice([-1, 1], len(scales))).astype(np.float32)
        if inputs is None or not np.isfinite(inputs).all() or not inputs.any():
            return cls(format, scales)
        moments = inputs.astype(np.float64) / scales / scales[:, None]
        # The second term keeps rounding errors in the moments from making them indefinite.
        damping = DAMPING * np.median(moments.diagonal()) + 1e-6 * moments.trace()
        return cls(format, scales, Feedback.of(_rotate(_rotate(moments).T) + damping * np.eye(len(scales))))

    def input_gain(self) -> Floats | float:
        """The kernels' transform is unscaled, so its factor goes here."""
        return 1.0 if self.scales is None else GROUP**-0.5 / self.scales

    def apply(self, rows: Floats) -> Quantized:
        return quantize(rows if self.scales is None else _rotate(rows * self.scales), self.format, self.feedback)


def _rotate(rows: np.ndarray) -> np.ndarray:
    return np.reshape(rows.reshape(-1, GROUP) @ HADAMARD, rows.shape)


def _relative(sizes: np.ndarray) -> np.ndarray:
    typical = np.median(sizes) or sizes.mean()
    return np.clip(sizes / typical, FLOOR, FLOOR**-2) if 0 < typical < np.inf else np.ones(len(sizes))

"""Rounds weights to a format, using no data."""

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile.formats import F16, GROUP, Q4, Format, Quantized


def quantize(matrix: NDArray[np.float32], format: Format) -> Quantized:
    groups = matrix.reshape(len(matrix), -1, GROUP)
    if format == F16:
        return Quantized(format, groups.astype(np.float16), None)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)[..., 0]
    # The 4-bit range is lopsided, so its long side goes to the group's largest weight.
    scales = (extreme / (-8 if format == Q4 else 127)).astype(np.float16)
    limit = 2 ** (format.bits - 1)
    divisor = np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
    return Quantized(format, np.rint(groups / divisor).clip(-limit, limit - 1).astype(np.int8), scales)

"""Rounds weights to a format, using no data. Rows are independent, so a matrix can be done in strips."""

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile.formats import F16, GROUP, Q4, Format, Quantized

Floats = NDArray[np.float32]

# Where a group's largest weight may land on the 4-bit range. That range is lopsided, and its long side is negative.
Q4_ANCHORS = (-7.0, -7.5, -8.0, -8.5, -9.0)
# Groups that are searched at once, few enough to stay in the processor's cache.
SEARCH_GROUPS = 4096


def quantize(matrix: Floats, format: Format) -> Quantized:
    groups = matrix.reshape(len(matrix), -1, GROUP)
    if format == F16:
        return Quantized(format, groups.astype(np.float16), None)
    if format == Q4:
        flat = groups.reshape(-1, GROUP)
        found = [_search_scales(flat[at : at + SEARCH_GROUPS]) for at in range(0, len(flat), SEARCH_GROUPS)]
        scales, low, high = np.concatenate(found).reshape(groups.shape[:2]).astype(np.float16), -8, 7
    else:
        scales, low, high = (np.abs(groups).max(-1) / 127).astype(np.float16), -127, 127
    return Quantized(format, _round(groups, scales.astype(np.float32), low, high).astype(np.int8), scales)


def _round(groups: Floats, scales: Floats, low: int, high: int) -> Floats:
    codes: Floats = np.divide(groups, np.where(scales == 0, 1, scales)[..., None])
    return np.rint(codes, out=codes).clip(low, high, out=codes)


def _search_scales(groups: Floats) -> Floats:
    """For each anchor, round and then refit the scale by least squares. Keep the scale that leaves the least error."""
    extreme = groups[np.arange(len(groups)), np.abs(groups).argmax(-1)]
    best: Floats = np.zeros_like(extreme)
    most_explained = np.zeros_like(extreme)
    for anchor in Q4_ANCHORS:
        codes = _round(groups, extreme / anchor, -8, 7)
        overlap = np.einsum("gi,gi->g", groups, codes)
        scales = overlap / np.maximum(np.einsum("gi,gi->g", codes, codes), 1)
        explained = scales * overlap
        best, most_explained = np.where(explained > most_explained, scales, best), np.maximum(explained, most_explained)
    return best

"""Rounds weights to a format. Rows are independent, so a matrix can be done in strips."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile.formats import F16, GROUP, MAX_HALF, Format, Quantized

Floats = NDArray[np.float32]

# Where a group's largest weight may land, in steps past the low end of the range, which is its longer side.
ANCHORS = (-1.0, -0.5, 0.0, 0.5, 1.0)
# Groups that are searched at once, few enough to stay in the processor's cache.
SEARCH_GROUPS = 4096
# Any smaller, and its reciprocal would overflow.
SMALLEST_SCALE = np.float32(1e-30)


@dataclass(frozen=True)
class Feedback:
    """How the rounding error of each column is best made up for in those that follow it (GPTQ, in its LDL form)."""

    order: NDArray[np.intp]
    """Columns with the largest inputs go first, while most others are free to move. Groups stay together."""
    shares: Floats
    """Unit upper triangular: entry `(i, j)` is how much of column `i`'s error goes to column `j`."""

    @classmethod
    def of(cls, moments: Floats) -> "Feedback":
        """From the input's second moments, which must be positive definite."""
        sizes = moments.diagonal().reshape(-1, GROUP)
        groups = np.argsort(-sizes.sum(1), kind="stable")
        order = (groups[:, None] * GROUP + np.argsort(-sizes[groups], kind="stable")).ravel()
        factor = np.linalg.cholesky(moments[np.ix_(order[::-1], order[::-1])].astype(np.float64))[::-1, ::-1]
        return cls(order, (factor / factor.diagonal()).astype(np.float32))


def quantize(matrix: Floats, format: Format, feedback: Feedback | None = None) -> Quantized:
    groups = matrix.reshape(len(matrix), -1, GROUP)
    if format == F16:
        return Quantized(format, groups.astype(np.float16), None)
    if feedback:
        return _quantize_in_turn(matrix, format, feedback)
    scales = _choose_scales(groups.reshape(-1, GROUP), format).reshape(groups.shape[:2])
    return Quantized(format, _round(groups, _reciprocal(scales)[..., None], format).astype(np.int8), scales)


def _quantize_in_turn(matrix: Floats, format: Format, feedback: Feedback) -> Quantized:
    columns, shares = np.ascontiguousarray(matrix.T[feedback.order]), feedback.shares
    errors, codes = np.empty_like(columns), np.empty(columns.shape, np.int8)
    scales = np.empty((len(columns) // GROUP, len(matrix)), np.float16)
    for start in range(0, len(columns), GROUP):
        group = slice(start, start + GROUP)
        carried, within = shares[:start, group].T @ errors[:start], shares[group, group].T
        # The scale has to suit the group as it would be with no rounding of its own.
        ideal = columns[group] + np.linalg.inv(within) @ carried
        scale = scales[feedback.order[start] // GROUP] = _choose_scales(np.ascontiguousarray(ideal.T), format)
        step, reciprocal, targets = scale.astype(np.float32), _reciprocal(scale), columns[group] + carried
        for offset, target in enumerate(targets):
            code = _round(target + within[offset, :offset] @ errors[start : start + offset], reciprocal, format)
            codes[feedback.order[start + offset]] = code
            errors[start + offset] = columns[start + offset] - code * step
    return Quantized(format, np.ascontiguousarray(codes.T).reshape(len(matrix), -1, GROUP), scales.T)


def _reciprocal(scales: NDArray[np.floating]) -> Floats:
    result = np.zeros(scales.shape, np.float32)
    np.divide(1, scales, out=result, where=np.abs(scales) > SMALLEST_SCALE, dtype=np.float32)
    return result


def _round(values: Floats, reciprocal: Floats, format: Format) -> Floats:
    codes = values * reciprocal
    np.rint(codes, out=codes).clip(-format.zero, format.zero - 1, out=codes)
    return codes


def _choose_scales(groups: Floats, format: Format) -> NDArray[np.float16]:
    found = [_search(groups[at : at + SEARCH_GROUPS], format) for at in range(0, len(groups), SEARCH_GROUPS)]
    return np.concatenate(found).clip(-MAX_HALF, MAX_HALF).astype(np.float16)


def _search(groups: Floats, format: Format) -> Floats:
    """For each anchor, round and then refit the scale by least squares. Keep the scale that leaves the least error."""
    extreme = groups[np.arange(len(groups)), np.abs(groups).argmax(-1)]
    best: Floats = np.zeros_like(extreme)
    least_error = np.full_like(extreme, np.inf)
    for anchor in ANCHORS:
        codes = _round(groups, _reciprocal(extreme / -(format.zero + anchor))[:, None], format)
        scales = np.einsum("gi,gi->g", groups, codes) / np.maximum(np.einsum("gi,gi->g", codes, codes), 1)
        codes *= scales[:, None]
        codes -= groups
        error = np.einsum("gi,gi->g", codes, codes)
        best, least_error = np.where(error < least_error, scales, best), np.minimum(error, least_error)
    return best

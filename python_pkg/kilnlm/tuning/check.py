"""Checks a variant's results against those that the compiler stored."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan
from kilnlm.devices.base import Gpu
from kilnlm.state import step_state

MULTIPLIERS = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


def fill_words(fill: plan.Fill, number: int) -> NDArray[np.uint32]:
    """The content of a check's fill with this index."""
    words = np.arange(fill["words"], dtype=np.uint32) + np.uint32(number + 1 << 24)
    for multiplier in MULTIPLIERS:
        words *= np.uint32(multiplier)
        words ^= words >> 15
    words &= np.uint32(fill["keep"])
    words |= np.uint32(fill["force"])
    return words


class Checker:
    """One choice's check, on the buffers that `roles` names. It overwrites them."""

    def __init__(self, gpu: Gpu, layout: plan.StateLayout, check: plan.Check, roles: Mapping[str, str]) -> None:
        self._gpu, self._check, self._roles = gpu, check, roles
        self._state = step_state(layout, check["rows"], check["depth"])
        self._contents = [fill_words(fill, number) for number, fill in enumerate(check["fills"])]

    def passes(self, launches: Sequence[plan.Launch]) -> bool:
        for fill, words in zip(self._check["fills"], self._contents, strict=True):
            self._gpu.write(self._roles[fill["buffer"]], 4 * fill["at"], words.view(np.uint8).data)
        self._gpu.run(self._state, launches, self._check["rows"])
        return all(map(self._matches, self._check["expected"]))

    def _matches(self, expected: plan.Expected) -> bool:
        dtype = np.dtype(np.float16 if expected["half"] else np.float32)
        size = (max(expected["at"]) * dtype.itemsize // 4 + 1) * 4
        actual = np.frombuffer(self._gpu.read(self._roles[expected["buffer"]], size)(), dtype)[expected["at"]]
        steps = (value / expected["step"] for value in actual.tolist())
        return all(abs(a - b) <= plan.CHECK_STEPS for a, b in zip(steps, expected["values"], strict=True))

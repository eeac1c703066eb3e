"""What the engine asks of a device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kilnlm.plan import Stage

Tensors = Callable[[str], NDArray[np.uint8]]
"""The bytes of a stored tensor, by name."""


class Call(NamedTuple):
    """One program of the plan, over this many rows."""

    stage: Stage
    program: int
    rows: int


class Device(Protocol):
    name: str
    """The target that it runs: `cpu` or `webgpu`."""
    description: str
    """The hardware, for people."""
    asynchronous: bool
    """Whether `submit` returns before the work is done, so that queueing the next step early pays."""

    def submit(self, state: NDArray[np.int32], calls: Sequence[Call]) -> None:
        """Write the state buffer, then run the programs in order."""

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        """Queue a copy of a buffer's first bytes, and return the call that waits for it.

        The call may be dropped. It is valid until two more reads of that buffer have been queued.
        """

    def close(self) -> None:
        """Release the device's memory and threads."""

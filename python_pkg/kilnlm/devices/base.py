"""What the engine asks of a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from kilnlm.errors import KilnError
from kilnlm.plan import Kernel, Launch, Program, Stage

Tensors = Callable[[str], memoryview]
"""The bytes of a stored tensor, by name."""


class NoDeviceError(KilnError):
    """This machine lacks the device, its driver or its extra. `auto` moves on without a word."""


class Call(NamedTuple):
    """One program of the plan, over this many rows."""

    stage: Stage
    program: int
    rows: int
    unread: int = 0
    """How many of the first rows give no logits, and so need not go through the program's `tail`."""


class Device(Protocol):
    name: str
    """The target that it runs."""
    description: str
    """The hardware, for people."""
    asynchronous: bool
    """Whether `submit` returns before the work is done, so that queueing the next step early pays."""

    def submit(self, state: memoryview, calls: Sequence[Call]) -> None:
        """Write the state buffer, then run the programs in order."""

    def run(self, state: memoryview, launches: Sequence[Launch], rows: int) -> float:
        """Write the state buffer, run the launches and wait. Returns their seconds, without the host's preparation."""

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        """Queue a copy of a buffer's first bytes, and return the call that waits for it.

        The call may be dropped. It is valid until two more reads of that buffer have been queued.
        """

    def close(self) -> None:
        """Release the device's memory and threads."""


class Gpu(Device, Protocol):
    """What `devices.startup` and the tuner ask besides. Everything takes effect in the order of the calls."""

    identity: str
    """The adapter and its driver, for people and as the key of what was chosen."""
    features: frozenset[str]
    """What a variant's `needs` are held against."""
    software: bool
    sample_seconds: float
    """How long a `run` has to be for its time to mean something."""

    def load(self, kernels: Mapping[str, Kernel]) -> dict[str, str]:
        """Compile those that are not loaded yet. Returns the reason for each one that the driver refuses."""

    def write(self, buffer: str, offset: int, data: memoryview) -> None: ...

    def clear(self, buffer: str) -> None: ...

    def bind(self, stages: Mapping[Stage, Sequence[Program]]) -> None:
        """Make these the programs that `submit` runs. Kernels that they do not launch may be dropped."""

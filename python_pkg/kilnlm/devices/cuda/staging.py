"""Pinned host memory, which copies go through so that the host need not wait for them."""

from typing import Any, NamedTuple

from cuda.bindings import driver

from kilnlm.devices.cuda.card import checked

# A read stays valid while two more are queued.
RING = 3


class Area(NamedTuple):
    address: int
    size: int
    copied: Any
    """The event to record after each copy."""

    def wait(self) -> None:
        checked(driver.cuEventSynchronize(self.copied))


class Staging:
    def __init__(self) -> None:
        self._rings: dict[str, list[Area]] = {}

    def take(self, purpose: str, size: int) -> Area:
        """The least recent of the areas for that purpose, once its last copy is over."""
        ring = self._rings.setdefault(purpose, [])
        if len(ring) == RING and ring[0].size < size:
            _free(ring.pop(0))
        if len(ring) < RING:
            copied = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            # The state grows a little with each step.
            size = 1 << (size - 1).bit_length()
            ring.insert(0, Area(int(checked(driver.cuMemAllocHost(size))), size, copied))
        ring.append(ring.pop(0))
        ring[-1].wait()
        return ring[-1]

    def close(self) -> None:
        while self._rings:
            for area in self._rings.popitem()[1]:
                _free(area)


def _free(area: Area) -> None:
    driver.cuEventSynchronize(area.copied)
    driver.cuEventDestroy(area.copied)
    driver.cuMemFreeHost(area.address)

"""Brings a block's input into shared memory ahead of its use, by asynchronous copies."""

from collections.abc import Callable, Iterable

from tvm import tirx

from kilnlm_compile.kernels.cuda.builder import CudaBuilder
from kilnlm_compile.kernels.vectors import Expr, splat, split_index

Copies = Callable[[Expr], Iterable[tuple[Expr, Expr]]]
"""A thread's share of a step: where each 16 bytes go in the slot, and their load from global memory."""


class Pipeline:
    """Each step fills a slot of `size` elements. One slot is in use while the others are on their way."""

    def __init__(self, k: CudaBuilder, dtype: str, size: int, slots: int, steps: Expr, copies: Copies) -> None:
        self._k, self._size, self._count, self._steps, self._copies = k, size, slots, steps, copies
        self.slots = k.shared(dtype, slots * size)
        for step in range(slots - 1):
            self._send_for(splat(step, 1))

    def advance(self, step: Expr) -> Expr:
        """Wait for the step's data, and return where it starts in `slots`."""
        self._k.do(f"await_copies_but_{self._count - 2}")
        # This also frees the last step's slot.
        self._k.barrier()
        self._send_for(self._k.let(step + self._count - 1))
        return self._slot(step)

    def _slot(self, step: Expr) -> Expr:
        return self._k.let(split_index(step, self._count)[1] * self._size)

    def _send_for(self, step: Expr) -> None:
        with self._k.when(step < self._steps):
            slot = self._slot(step)
            for place, source in self._copies(step):
                self._k.do("copy_async", tirx.address_of(self.slots[slot + place]), tirx.address_of(source))
        self._k.do("commit_copies")

"""The host's copy of a plan's state buffer."""

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan


class HostState:
    """`tokens` and `outputs` are views of `words`. After them come lists, such as page tables, which each step adds."""

    def __init__(self, layout: plan.StateLayout) -> None:
        self.words = np.zeros(layout["words"], np.int32)
        tokens, outputs = (self.words[layout["tokens_at"] :], self.words[layout["outputs_at"] :])
        self.tokens = tokens[: layout["max_tokens"] * plan.TOKEN_WORDS].reshape(-1, plan.TOKEN_WORDS)
        self.outputs = outputs[: layout["max_outputs"] * plan.OUTPUT_WORDS].reshape(-1, plan.OUTPUT_WORDS)
        self._lists_at = self._end = layout["lists_at"]

    def clear_lists(self) -> None:
        self._end = self._lists_at

    def add_list(self, words: NDArray[np.int32]) -> int:
        """Returns its offset."""
        start, self._end = self._end, self._end + len(words)
        self.words[start : self._end] = words
        return start

    def used(self) -> NDArray[np.int32]:
        return self.words[: self._end]


def pages_in_order(layout: plan.StateLayout) -> NDArray[np.int32]:
    """The page table of a sequence that has the whole cache to itself. Sliding layers go round theirs as a ring."""
    pages = np.arange(layout["pages"], dtype=np.int32)
    return pages | pages % layout.get("window_pages", layout["pages"]) << plan.PAGE_BITS


def step_state(layout: plan.StateLayout, rows: int, depth: int) -> NDArray[np.int32]:
    """The state for a trial of any stage: `rows` tokens from position `depth`, and an output for each."""
    state = HostState(layout)
    state.words[[plan.TOKEN_COUNT, plan.OUTPUT_COUNT]] = rows, min(rows, len(state.outputs))
    state.tokens[:, plan.TOKEN_PAGE_TABLE] = state.add_list(pages_in_order(layout))
    state.tokens[:rows, plan.TOKEN_POSITION] = range(depth, depth + rows)
    state.outputs[:, plan.OUTPUT_TOKEN] = range(len(state.outputs))
    return state.used()

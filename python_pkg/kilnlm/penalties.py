"""The list of tokens that have a bias or a penalty, which the sampler reads from the state."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kilnlm.plan import ENTRY_BIAS, ENTRY_TOKEN, ENTRY_USES, ENTRY_WORDS

UNSEEN = -1


class Entries:
    """One for each token that has a bias or is in a window of the sequence. Moving the window by one costs O(1)."""

    def __init__(self, prompt: Sequence[int], bias: Mapping[int, float], window: range, capacity: int) -> None:
        """The window starts within the prompt."""
        self.tokens = list(prompt)
        self._prompt_length, self._bias, self._window = len(prompt), bias, window
        self._seen = Counter(self.tokens[window.start : window.stop])
        listed = [*self._seen, *(bias.keys() - self._seen.keys())]
        self._slots = dict(zip(listed, range(len(listed)), strict=True))
        self._rows = np.zeros((capacity + len(bias), ENTRY_WORDS), np.int32)
        self._rows[: len(listed), ENTRY_TOKEN] = listed
        self._rows[len(self._seen) : len(listed), ENTRY_USES] = UNSEEN
        self._rows.view(np.float32)[[self._slots[token] for token in bias], ENTRY_BIAS] = list(bias.values())

    def over(self, window: range) -> NDArray[np.int32]:
        old, self._window = self._window, window
        for position in (*range(window.start, old.start), *range(old.stop, window.stop)):
            self._count(position, 1)
        for position in (*range(old.start, window.start), *range(window.stop, old.stop)):
            self._count(position, -1)
        return self._rows[: len(self._slots)]

    def _count(self, position: int, change: int) -> None:
        token, rows = self.tokens[position], self._rows
        if token not in self._slots:
            rows[self._slots.setdefault(token, len(self._slots))] = token, 0, UNSEEN
        slot = self._slots[token]
        self._seen[token] += change
        if self._seen[token]:
            rows[slot, ENTRY_USES] = max(rows[slot, ENTRY_USES], 0) + change * (position >= self._prompt_length)
        elif token in self._bias:
            rows[slot, ENTRY_USES] = UNSEEN
        else:
            rows[slot] = rows[len(self._slots) - 1]
            self._slots[int(rows[slot, ENTRY_TOKEN])] = slot
            del self._slots[token]

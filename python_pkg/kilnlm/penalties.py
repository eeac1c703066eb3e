"""The list of tokens that have a bias or a penalty, which the sampler reads from the state."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence

from kilnlm.plan import ENTRY_TOKEN, ENTRY_USES, ENTRY_WORDS

UNSEEN = -1


class Entries:
    """One for each token that has a bias or is in a window of the sequence. Moving the window by one costs O(1)."""

    def __init__(self, prompt: Sequence[int], bias: Mapping[int, float], window: range) -> None:
        """The window starts within the prompt."""
        self.tokens = list(prompt)
        self._prompt_length, self._bias, self._window = len(prompt), bias, window
        self._seen = Counter(self.tokens[window.start : window.stop])
        self._words, self._starts = array("i"), dict[int, int]()
        bits = dict(zip(bias, array("i", array("f", bias.values()).tobytes()), strict=True))
        for token in self._seen.keys() | bias.keys():
            self._add(token, bits.get(token, 0), 0 if token in self._seen else UNSEEN)

    def over(self, window: range) -> "array[int]":
        old, self._window = self._window, window
        for position in (*range(window.start, old.start), *range(old.stop, window.stop)):
            self._count(position, 1)
        for position in (*range(old.start, window.start), *range(window.stop, old.stop)):
            self._count(position, -1)
        return self._words

    def _add(self, token: int, bias_bits: int, uses: int) -> None:
        self._starts[token] = len(self._words)
        self._words.extend((token, bias_bits, uses))

    def _count(self, position: int, change: int) -> None:
        token, words = self.tokens[position], self._words
        if token not in self._starts:
            self._add(token, 0, UNSEEN)
        start = self._starts[token]
        self._seen[token] += change
        if self._seen[token]:
            words[start + ENTRY_USES] = max(words[start + ENTRY_USES], 0) + change * (position >= self._prompt_length)
        elif token in self._bias:
            words[start + ENTRY_USES] = UNSEEN
        else:
            words[start : start + ENTRY_WORDS] = words[-ENTRY_WORDS:]
            self._starts[words[start + ENTRY_TOKEN]] = start
            del words[-ENTRY_WORDS:], self._starts[token]

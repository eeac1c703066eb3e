"""Guesses that a text will go on as it did where its end came before."""

import math
from collections.abc import Iterator
from itertools import count, cycle, islice

LONGEST_MATCH = 32
# An edit may put in or leave out this many tokens, and the copying be taken up again behind it.
LONGEST_EDIT = 6
# A match of this length counts as copying, and so does one token that takes it up again.
COPYING = 4
# The log-odds that a match carries on, by the bit length of its length, in a mix of chats, quotations and edits.
ODDS = 0.0, -1.7, -0.3, 0.7, 2.0, 3.0, 4.0
# How far a surprise moves the odds of its own length, and those of all: a reply that copies tends to go on copying.
OWN_RATE, SHARED_RATE = 0.1, 0.2


class Lookup:
    """Follows the longest match of the text's end, and learns how often such a match carries on."""

    def __init__(self, tokens: list[int]) -> None:
        # A character for each token, so that the search is `str.rfind` and needs no index.
        self._tokens, self._text = tokens, "".join(map(chr, tokens))
        self._source, self._length = self._longest_match()
        # Where in the text the copying last broke off, and how far its source had got.
        self._break = -LONGEST_EDIT, 0
        self._odds, self._shared_odds = list(ODDS), 0.0

    def catch_up(self) -> None:
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token)
            if self._length and self._carries_on(token):
                self._source, self._length = self._source + 1, min(self._length + 1, LONGEST_MATCH)
            else:
                if self._length > COPYING:
                    self._break = len(self._text) - 1, self._source
                self._source, self._length = self._longest_match()
            if self._length < COPYING:
                self._resume()

    def chances(self) -> Iterator[float]:
        """That each guess is right, if those before it are."""
        return map(self._chance, count(self._length) if self._length else ())

    def guesses(self, length: int) -> list[int]:
        """A match that runs into the end of the text goes on as a repetition."""
        return list(islice(cycle(self._tokens[self._source : self._source + length]), length))

    def _chance(self, length: int) -> float:
        return 1 / (1 + math.exp(-self._odds[min(length, LONGEST_MATCH).bit_length()] - self._shared_odds))

    def _carries_on(self, token: int) -> bool:
        hit = self._tokens[self._source] == token
        surprise = hit - self._chance(self._length)
        self._odds[self._length.bit_length()] += surprise * OWN_RATE
        self._shared_odds += surprise * SHARED_RATE
        return hit

    def _longest_match(self) -> tuple[int, int]:
        """Where the latest of them ends, and its length. Each search goes on backwards from the last one's find."""
        text, end, length = self._text, len(self._text) - 1, 0
        while end > 0 and length < LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            end, length = start + length + 1, length + 1
        return end, length

    def _resume(self) -> None:
        """Behind an edit, one token that is near the break is better evidence than a short match elsewhere."""
        text, (position, source) = self._text, self._break
        if len(text) - position <= LONGEST_EDIT:
            found = text.find(text[-1], source, min(source + LONGEST_EDIT, len(text) - 1))
            if found >= 0:
                self._source, self._length = found + 1, COPYING

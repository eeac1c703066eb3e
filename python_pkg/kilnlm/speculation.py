"""Guesses a lone request's next tokens, so that one step can check several.

A draw depends only on the seed, the position and the logits. So a guess is kept just when it is what would have been
drawn, and the text is the one that plain decoding gives. Drafts are as long as what they have cost and gained so far
makes worthwhile, which is often not at all.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, count, cycle, islice, repeat
from operator import mul
from typing import TYPE_CHECKING

from kilnlm.jobs import Generation
from kilnlm.sampling import Request

if TYPE_CHECKING:
    from kilnlm.engine import Engine

# With the token before them, they make steps of even sizes, which kernels take in pairs.
DRAFT_LENGTHS = 1, 3, 7, 15
# What a step with that many guesses takes, in plain steps. Measured costs drift back to these, so each gets new turns.
HOPED_COSTS, DRIFT = {1: 1.3, 3: 1.7, 7: 2.3, 15: 3.3}, 0.002
# A plain step comes at least this often, to keep its time up to date.
MOST_DRAFTS_IN_A_ROW = 32
# How much faster than plain decoding a draft must promise to be.
MARGIN = 1.1
# Of the latest measurement, in a running mean.
WEIGHT = 0.2

NGRAM, LONGEST_MATCH = 3, 32
# A draft model that does not pay is asked again after this many steps, then twice as many, and so on.
FIRST_RETRY = 32


class Lookup:
    """Finds where the end of a text has come before, and learns how often such a match carries on."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._seen = tokens, len(tokens)
        self._ends = dict(zip(zip(*(tokens[start:-1] for start in range(NGRAM)), strict=False), count(NGRAM)))
        self._source = self._length = 0
        # By the bit length of a match. A few imagined trials make a long match look likelier than a short one.
        self._hits = [4 * 2**bits / (2**bits + 4) for bits in range(LONGEST_MATCH.bit_length() + 1)]
        self._trials = [4.0] * len(self._hits)
        self._find(self._seen)

    def catch_up(self) -> None:
        for position in range(self._seen, len(self._tokens)):
            hit = self._length > 0 and self._tokens[self._source] == self._tokens[position]
            kind = self._length.bit_length()
            self._hits[kind] += hit
            self._trials[kind] += 1
            if hit:
                self._source, self._length = self._source + 1, min(self._length + 1, LONGEST_MATCH)
                self._ends[tuple(self._tokens[position + 1 - NGRAM : position + 1])] = position + 1
            else:
                self._find(position + 1)
        self._seen = len(self._tokens)

    def chances(self) -> Iterator[float]:
        """That each guess is right, if those before it are."""
        for length in count(self._length) if self._length else ():
            kind = min(length, LONGEST_MATCH).bit_length()
            yield self._hits[kind] / self._trials[kind]

    def guesses(self, length: int) -> list[int]:
        """A match that runs into the end of the text goes on as a repetition."""
        return list(islice(cycle(self._tokens[self._source : self._source + length]), length))

    def _find(self, end: int) -> None:
        tokens, key = self._tokens, tuple(self._tokens[max(end - NGRAM, 0) : end])
        self._source, self._ends[key], self._length = self._ends.get(key, 0), end, 0
        while self._length < min(self._source, LONGEST_MATCH):
            if tokens[self._source - 1 - self._length] != tokens[end - 1 - self._length]:
                break
            self._length += 1


class DraftModel:
    """A smaller model with the same tokens. It draws with the same noise, which makes the two agree most often."""

    def __init__(self, engine: "Engine", context_length: int) -> None:
        self.engine, self.context_length = engine, context_length
        self.chance, self.seconds = 0.8, 0.0
        """That a guess is right, and the time that one takes."""

    def guesses(self, job: Generation, length: int) -> list[int]:
        # Models of one family pad their vocabularies to different sizes.
        last, sampling = self.engine.vocab_size - 1, job.request.sampling
        bias = {token: value for token, value in sampling.logit_bias.items() if token <= last}
        tokens = job.tokens if max(job.tokens) <= last else [min(token, last) for token in job.tokens]
        guesses, times = list[int](), list[float]()
        for draw in self.engine.generate(Request(tokens, replace(sampling, logit_bias=bias, logprobs=False), length)):
            guesses.append(draw.token)
            times.append(time.perf_counter())
        # The first includes catching up with the text.
        if length > 1:
            self.seconds = _mean(self.seconds, (times[-1] - times[0]) / (length - 1))
        return guesses

    def observe(self, drafted: int, accepted: int) -> None:
        for hit in [1] * accepted + [0] * (accepted < drafted):
            self.chance += (hit - self.chance) * WEIGHT / 4


class Speculator:
    def __init__(self, model: DraftModel | None = None) -> None:
        self._model, self._from_model = model, False
        self._job: Generation | None = None
        self._lookup = Lookup([])
        self._plain_seconds = 0.0
        self._costs, self._drafts_in_a_row = dict(HOPED_COSTS), 0
        self._idle, self._retry = 0, FIRST_RETRY

    def propose(self, job: Generation, room: int) -> list[int]:
        if job is not self._job:
            self._job, self._lookup, self._retry = job, Lookup(job.tokens), FIRST_RETRY
        self._lookup.catch_up()
        self._from_model = False
        if not self._plain_seconds or self._drafts_in_a_row == MOST_DRAFTS_IN_A_ROW:
            return []
        gain, length = self._best(self._lookup.chances(), room, 0)
        if model := self._model:
            room = max(min(room, model.context_length - len(job.tokens)), 0)
            model_gain, model_length = self._best(repeat(model.chance), room, model.seconds / self._plain_seconds)
            self._idle = 0 if model_length else self._idle + 1
            if self._idle >= self._retry and not length and room >= DRAFT_LENGTHS[1]:
                self._idle, self._retry, model_gain, model_length = 0, 2 * self._retry, gain + 1, DRAFT_LENGTHS[1]
            if model_gain > gain:
                self._from_model = True
                return model.guesses(job, model_length)
        return self._lookup.guesses(length)

    def observe(self, drafted: int, accepted: int, seconds: float) -> None:
        self._drafts_in_a_row = self._drafts_in_a_row + 1 if drafted else 0
        self._costs = {length: cost + (HOPED_COSTS[length] - cost) * DRIFT for length, cost in self._costs.items()}
        if not drafted:
            self._plain_seconds = _mean(self._plain_seconds, seconds)
            return
        self._costs[drafted] = _mean(self._costs[drafted], min(max(seconds / self._plain_seconds, 1), 1 + drafted))
        if self._model and self._from_model:
            self._model.observe(drafted, accepted)

    def reset(self) -> None:
        self._job, self._lookup = None, Lookup([])
        if self._model:
            self._model.engine.reset()

    def close(self) -> None:
        if self._model:
            self._model.engine.close()

    def _best(self, chances: Iterable[float], room: int, cost_of_guess: float) -> tuple[float, int]:
        """The most tokens for the time of a plain step, and the length of draft that gives them."""
        expected = list(accumulate(accumulate(islice(chances, min(room, DRAFT_LENGTHS[-1])), mul), initial=1.0))
        lengths = (length for length in DRAFT_LENGTHS if length < len(expected))
        return max([(MARGIN, 0), *((expected[n] / (self._costs[n] + n * cost_of_guess), n) for n in lengths)])


def _mean(mean: float, latest: float) -> float:
    """A step that was cold or lost its core is too slow, never too quick, and should not count for much."""
    return mean + (min(latest, 2 * mean) - mean) * WEIGHT if 0 < mean < 2 * latest else latest

"""Guesses a lone request's next tokens, so that one step can check several.

A draw depends only on the seed, the position and the logits. So a guess is kept just when it is what would have been
drawn, and the text is the one that plain decoding gives. Drafts are as long as what they have cost and gained so far
makes worthwhile, which is often not at all. Costs are counted in plain steps.
"""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise, repeat
from typing import TYPE_CHECKING

from kilnlm.jobs import Generation
from kilnlm.lookup import Lookup
from kilnlm.sampling import Request, Sampling

if TYPE_CHECKING:
    from kilnlm.engine import Engine

# With the token before them, they make steps of even sizes, which kernels take in pairs.
DRAFT_LENGTHS = 1, 3, 5, 7, 11, 15, 23, 31
# What a row adds to a step. The measured cost drifts back to this, so that a slow spell does not end all guessing.
HOPED_ROW_COST, DRIFT = 0.2, 0.0005
# The cost of a row is a mean over about this many guesses, and a draft model's hits over as many drafts.
MEMORY = 100
# A plain step comes at least this often, to keep its time up to date.
MOST_DRAFTS_IN_A_ROW = 32
# How much faster than plain decoding a draft must promise to be.
MARGIN = 1.1
# Of the latest measurement, in a running mean.
WEIGHT = 0.2
# No draft is worth going on with past a guess that is this unlikely to count.
HOPELESS = 0.02

# What a draft model is expected to get right at first, and of how many guesses.
HOPED_HITS, HOPED_GUESSES = 3.2, 4.0
# A reply is taken to go on for as long as it has, and for at least this many tokens.
SHORTEST_FUTURE = 128
# A draft model's gain over that future must be this many times the cost of its reading.
CAUTION = 2
# A draft model that did not pay gets this share of the time for new trials. One loses about that many steps.
TRIAL_SHARE, TRIAL_COST = 0.01, 8


class StepCosts:
    """What checking a draft takes. Any step tells the cost of a row, and each length has its own correction."""

    def __init__(self) -> None:
        self.plain_seconds, self.row = 0.0, HOPED_ROW_COST
        self._rows = {length: length + 0.5 for length in DRAFT_LENGTHS}
        self._drafted, self._cold = 4, set(DRAFT_LENGTHS)

    def of(self, length: int) -> float:
        return 1 + self.row * self._rows[length]

    def observe(self, length: int, seconds: float) -> None:
        """The first step of a size may be slow out of all proportion, and is then left out."""
        if not length:
            self.plain_seconds = _mean(self.plain_seconds, seconds)
            self.row += (HOPED_ROW_COST - self.row) * DRIFT
            return
        was_cold, self._cold = length in self._cold, self._cold - {length}
        if 2 * seconds < self.plain_seconds:
            self.plain_seconds = 0
        elif not (was_cold and seconds > 1.5 * (1 + length) * self.plain_seconds):
            self._learn(length, seconds / self.plain_seconds - 1)

    def best(self, chances: Iterable[float], room: int, cost_of_guess: float = 0) -> tuple[float, int]:
        """The most tokens for the time of a plain step, and the length of draft that gives them."""
        best, tokens, reached = (MARGIN, 0), 1.0, 1.0
        for length, chance in zip(range(1, min(room, DRAFT_LENGTHS[-1]) + 1), chances, strict=False):
            if (reached := reached * chance) < HOPELESS:
                break
            tokens += reached
            if length in self._rows:
                best = max(best, (tokens / (self.of(length) + length * cost_of_guess), length))
        return best

    def _learn(self, length: int, extra: float) -> None:
        # A long draft tells more of a row's cost than a short one, and the first few have little to go by.
        self._drafted += length
        extra = min(max(extra, 0.01), length, 3 * (self.of(length) - 1))
        self.row *= (extra / (self.of(length) - 1)) ** (length / min(self._drafted, MEMORY))
        self._rows[length] *= (extra / (self.of(length) - 1)) ** (2 * WEIGHT)


class DraftModel:
    """A smaller model with the same tokens. It draws with the same noise, which makes the two agree most often."""

    def __init__(self, engine: "Engine", context_length: int) -> None:
        self.engine, self._context_length = engine, context_length
        self._hits, self._guesses, self._idle, self._seconds = HOPED_HITS, HOPED_GUESSES, 0, 0.0
        # The job that it has read, and how much of it.
        self._read: tuple[Generation | None, int] = None, 0

    def offer(self, job: Generation, room: int, costs: StepCosts) -> tuple[float, int]:
        """As `StepCosts.best`. It must first read the text that it has missed, which can cost more than it gains."""
        if (room := min(room, self._context_length - len(job.tokens))) < 1:
            return 0, 0
        if not self._seconds:
            self._generate(Request([0], Sampling(), min(4, self._context_length - 1)))
        cost = self._seconds / costs.plain_seconds
        reading = (len(job.tokens) - self._read[1] * (self._read[0] is job)) * cost * costs.row
        self._idle += 1
        if self._idle * TRIAL_SHARE > reading + TRIAL_COST:
            self._hits, self._guesses, self._idle, self._seconds = HOPED_HITS, HOPED_GUESSES, 0, 0.0
        gain, length = costs.best(repeat(self._hits / self._guesses), room, cost)
        future = min(max(len(job.tokens) - len(job.request.prompt), SHORTEST_FUTURE), job.longest - len(job.tokens))
        return (gain, length) if length and future > future / gain + reading * CAUTION else (0, 0)

    def guesses(self, job: Generation, length: int) -> list[int]:
        # Models of one family pad their vocabularies to different sizes.
        last, sampling = self.engine.vocab_size - 1, job.request.sampling
        bias = {token: value for token, value in sampling.logit_bias.items() if token <= last}
        tokens = job.tokens if max(job.tokens) <= last else [min(token, last) for token in job.tokens]
        self._read, self._idle = (job, len(tokens) + length), 0
        return self._generate(Request(tokens, replace(sampling, logit_bias=bias, logprobs=False), length))

    def observe(self, drafted: int, accepted: int) -> None:
        kept = 1 - 1 / MEMORY
        self._hits, self._guesses = self._hits * kept + accepted, self._guesses * kept + min(accepted + 1, drafted)

    def reset(self) -> None:
        self._read = None, 0
        self.engine.reset()

    def _generate(self, request: Request) -> list[int]:
        timed = [(draw.token, time.perf_counter()) for draw in self.engine.generate(request)]
        # The first includes the reading.
        for (_, start), (_, end) in pairwise(timed):
            self._seconds = _mean(self._seconds, end - start)
        return [token for token, _ in timed]


class Speculator:
    def __init__(self, model: DraftModel | None = None) -> None:
        self._model, self._from_model = model, False
        self._job: Generation | None = None
        self._lookup, self._costs, self._drafts_in_a_row = Lookup([]), StepCosts(), 0

    def propose(self, job: Generation, room: int) -> list[int]:
        if job is not self._job:
            self._job, self._lookup = job, Lookup(job.tokens)
        self._lookup.catch_up()
        self._from_model = False
        if not self._costs.plain_seconds or self._drafts_in_a_row == MOST_DRAFTS_IN_A_ROW:
            return []
        gain, length = self._costs.best(self._lookup.chances(), room)
        if self._model and (offer := self._model.offer(job, room, self._costs))[0] > gain:
            self._from_model = True
            return self._model.guesses(job, offer[1])
        return self._lookup.guesses(length)

    def observe(self, drafted: int, accepted: int, seconds: float) -> None:
        self._drafts_in_a_row = self._drafts_in_a_row + 1 if drafted else 0
        self._costs.observe(drafted, seconds)
        if self._model and self._from_model:
            self._model.observe(drafted, accepted)

    def reset(self) -> None:
        self._job, self._lookup = None, Lookup([])
        if self._model:
            self._model.reset()

    def close(self) -> None:
        if self._model:
            self._model.engine.close()


def _mean(mean: float, latest: float) -> float:
    """A step that was cold or lost its core is too slow, never too quick, and should not count for much."""
    return mean + (min(latest, 2 * mean) - mean) * WEIGHT if 0 < mean < 2 * latest else latest

"""Decides which tokens of which jobs make up each step."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kilnlm.jobs import Generation, Job, Scoring
from kilnlm.kv_cache import KvCache, Lease
from kilnlm.pages import common_prefix
from kilnlm.plan import StateLayout

# While anyone is decoding, prompts get this part of the largest step, so that no token is held up for long.
BUSY_SHARE = 4
# A prompt waits for another that is about to compute this many of its tokens.
WORTH_WAITING = 16


class Run(NamedTuple):
    """The tokens of one job in a step."""

    job: Job
    lease: Lease
    start: int
    end: int
    draft: Sequence[int] = ()
    """Guesses at the tokens from `end` on."""


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """First come, first served. When pages run out the latest job gives up its own, and resumes from what is left."""

    def __init__(self, limits: StateLayout, cache: KvCache) -> None:
        self.cache, self.totals = cache, Totals()
        self.arrivals = deque[Job]()
        """Any thread may append."""
        self.jobs: list[Job] = []
        self._max_tokens, self._max_jobs = limits["max_tokens"], limits["max_outputs"]
        self._rope_switch = limits.get("rope_switch", limits["pages"] * limits["page_size"])
        self._full = False

    def next_step(self) -> list[Run]:
        self.tidy()
        wanting = [job for job in self.jobs if self._wants_step(job)]
        self._admit(wanting)
        running = [(job, job.lease) for job in wanting if job.lease]
        counts, runs = self._share_out(running), []
        for job, lease in running:
            while job.lease and not lease.grow(counts[job]):
                self._suspend(next(other for other in reversed(self.jobs) if other.lease))
                self.totals.preemptions += 1
            if job.lease and counts[job]:
                runs.append(Run(job, lease, lease.length, lease.length + counts[job]))
        return runs

    def room_for_draft(self, job: Generation) -> int:
        """A draft may not outrun the request, nor cross to where keys are rotated differently."""
        longest = job.longest - 1 if self._is_long(job) else min(job.longest - 1, self._rope_switch)
        return min(longest - len(job.tokens), self._max_jobs - 1, self._max_tokens - 1)

    def tidy(self) -> None:
        """Take in the jobs that have come, and free those that have ended."""
        while self.arrivals:
            self.jobs.append(self.arrivals[0])
            self.arrivals.popleft()
        for job in [job for job in self.jobs if job.ended]:
            self._suspend(job)
            self.jobs.remove(job)

    def restart(self, forget: bool = False) -> None:
        """Take every lease back, whatever state it is in. No step may be in flight."""
        self.jobs = list(dict.fromkeys(job for job in self.jobs if job not in self.arrivals))
        for job in self.jobs:
            job.lease = None
            while job.tokens and job.tokens[-1] < 0:
                job.tokens.pop()
        self.cache.release_all(forget)
        self._full = False

    def _wants_step(self, job: Job) -> bool:
        wants = job.wants_steps()
        if job.lease and not (wants and job.lease.long == self._is_long(job)):
            self._suspend(job)
        # The last draw may be on its way.
        return wants and not (isinstance(job, Generation) and len(job.tokens) == job.longest)

    def _admit(self, wanting: list[Job]) -> None:
        running = [(job, job.lease) for job in wanting if job.lease]
        for job in wanting:
            if (self._full and running) or len(running) == self._max_jobs:
                return
            if job.lease or (job.follows and _is_behind(*job.follows)):
                continue
            match = self.cache.match(reusable := job.reusable(), long := self._is_long(job))
            shared = (
                (other, common_prefix(reusable, other.tokens))
                for other, lease in running
                if lease.long == long and _is_behind(other, len(other.tokens))
            )
            coming = (each for each in shared if each[1] - match.length >= WORTH_WAITING and _is_behind(*each))
            job.follows = next(coming, None)
            if job.follows:
                continue
            # A page to spare for each, or the newcomer would soon be preempted.
            spare = self.cache.page_size if running else 0
            others = [(lease, len(other.tokens) + spare) for other, lease in running]
            self._full = not self.cache.has_room(match, len(job.tokens) + spare, others)
            if not self._full:
                job.lease = Lease(self.cache, match, long)
                running.append((job, job.lease))
                if job.cached_tokens is None:
                    job.cached_tokens = match.length
                    self.totals.prompt_tokens += len(job.tokens)
                    self.totals.cached_tokens += match.length

    def _share_out(self, running: list[tuple[Job, Lease]]) -> dict[Job, int]:
        """Decoding goes first, then the shortest prompts, but half of the room is kept for the oldest."""
        counts = {job: len(job.tokens) - lease.length for job, lease in running}
        spare_outputs = self._max_jobs - len(counts)
        for job, count in counts.items():
            if count and isinstance(job, Scoring):
                counts[job] = min(count, 1 + spare_outputs)
                spare_outputs -= counts[job] - 1
        prompts = [job for job, count in counts.items() if count > 1]
        if prompts:
            decoding = len(counts) - len(prompts)
            room = self._max_tokens // BUSY_SHARE if decoding else self._max_tokens
            room = min(max(room - decoding, room // 2, 1), self._max_tokens - decoding)
            kept = min(counts[prompts[0]], -(-room // 2))
            for job in sorted(prompts, key=counts.__getitem__):
                kept *= job is not prompts[0]
                counts[job] = min(counts[job], room - kept)
                room -= counts[job]
        return counts

    def _suspend(self, job: Job) -> None:
        if job.lease:
            job.lease.record(job.tokens)
            job.lease.release()
        job.lease, self._full = None, False

    def _is_long(self, job: Job) -> bool:
        return len(job.tokens) > self._rope_switch


def _is_behind(job: Job, length: int) -> bool:
    """Whether it is running, and has enough of that many tokens still to compute for another to wait."""
    return job.lease is not None and length - job.lease.length >= WORTH_WAITING

"""Runs the scheduler's steps on a device. One thread at a time may call it."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kilnlm import plan as layout
from kilnlm.devices.base import Call, Device
from kilnlm.errors import KilnError
from kilnlm.jobs import Generation, Job, Logits, Scoring
from kilnlm.kv_cache import KvCache
from kilnlm.plan import Plan, Stage
from kilnlm.scheduler import Run, Scheduler
from kilnlm.speculation import Speculator
from kilnlm.state import HostState

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SAMPLING_JOBS = Generation | Scoring


class _Outputs(NamedTuple):
    """One job's, in a step."""

    job: Generation | Scoring
    first: int
    positions: range
    draft: Sequence[int]


class _Submitted(NamedTuple):
    outputs: list[_Outputs]
    sampled: Callable[[], bytes]


class Stepper:
    def __init__(self, plan: Plan, device: Device, vocab_size: int, speculator: Speculator | None) -> None:
        self._plan, self._device, self._vocab_size, self._speculator = plan, device, vocab_size, speculator
        self._state = HostState(plan["state"])
        self.scheduler = Scheduler(plan["state"], KvCache(plan, self._copy_page))
        self._in_flight: _Submitted | None = None
        self._accepting: Job | None = None

    def step(self) -> None:
        """On a GPU, a step is queued before the last one is read, and takes its tokens from the device."""
        try:
            if self._in_flight and any(each.job.sampler.needs_last_token for each in self._in_flight.outputs):
                self._finish(None)
            runs = self.scheduler.next_step()
            if self._speculator and len(runs) == 1 and _takes_drafts(runs[0]):
                self._speculate(self._speculator, runs[0])
                return
            self._finish(self._submit(runs) if runs else None)
            if not self._device.asynchronous:
                self._finish(None)
        except Exception as error:
            for job in self.scheduler.jobs:
                job.fail(error)
            self.restart()

    def restart(self, forget: bool = False) -> None:
        """Drops the step in flight. A draw depends only on its seed and position, so it will come out the same."""
        if self._accepting:
            self._accepting.fail(KilnError("The request was interrupted."))
        self._in_flight = self._accepting = None
        self.scheduler.restart(forget)

    def read_logits(self, rows: int) -> "NDArray[np.float32]":
        import numpy as np

        data = self._device.read(layout.LOGITS, 4 * rows * self._plan["logits_stride"])()
        return np.frombuffer(data, np.float32).reshape(rows, -1)[:, : self._vocab_size]

    def _speculate(self, speculator: Speculator, run: Run) -> None:
        job, lease = run.job, run.lease
        assert isinstance(job, Generation)
        self._finish(None)
        if job.ended:
            return
        draft = speculator.propose(job, self.scheduler.room_for_draft(job))
        draft = draft if draft and lease.grow(1 + len(draft)) else []
        started = time.perf_counter()
        self._in_flight = self._submit([Run(job, lease, run.start, run.end, draft)])
        self._finish(None)
        accepted = len(job.tokens) - run.end - 1
        lease.length += accepted
        self.scheduler.totals.drafted_tokens += len(draft)
        self.scheduler.totals.accepted_tokens += accepted
        speculator.observe(len(draft), accepted, time.perf_counter() - started)

    def _submit(self, runs: list[Run]) -> _Submitted:
        outputs, calls = self._write(runs)
        self._device.submit(self._state.used(), calls)
        # Even with no output, so that the host stays at most one step ahead.
        words = 1
        for each in outputs:
            words = max(words, each.job.sampler.result_words * calls[-1].rows)
        submitted = _Submitted(outputs, self._device.read(layout.SAMPLED, 4 * words))

        row = 0
        for job, lease, start, end, _ in runs:
            lease.length = end
            lease.record(job.tokens)
            if isinstance(job, Logits):
                self._fill_logits(job, job.outputs(start, end), row - start)
            row += end - start
        return submitted

    def _write(self, runs: list[Run]) -> tuple[list[_Outputs], list[Call]]:
        """Fills in the state. Returns what the step will sample, and its programs."""
        state, page_size = self._state, self.scheduler.cache.page_size
        records: list[int] = []
        sources: list[int] = []
        outputs: list[_Outputs] = []
        rows = unread = context = 0
        state.clear_lists()
        for job, lease, start, end, draft in runs:
            stop = end + len(draft)
            positions = job.outputs(start, stop)
            if unread == rows:
                unread += (positions.start if positions else stop) - start
            if positions and isinstance(job, _SAMPLING_JOBS):
                outputs.append(_Outputs(job, len(sources), positions, draft))
                sources += range(rows + positions.start - start, rows + stop - start)
            table = state.add_list(lease.table[: -(-stop // page_size)])
            for position, token in enumerate([*job.tokens[start:end], *draft], start):
                records += token, position, table, lease.long
            rows, context = rows + stop - start, max(context, stop)
        state.set_tokens(records)
        state.set_sources(sources)
        for each in outputs:
            each.job.write(state, each.first, each.positions, each.draft)
        calls = [self._call("layers", rows, context, unread)]
        if sources:
            calls += self._call("head", len(sources)), self._call("sample", len(sources))
        return outputs, calls

    def _finish(self, following: _Submitted | None) -> None:
        earlier, self._in_flight = self._in_flight, following
        if earlier is None:
            return
        sampled = memoryview(earlier.sampled()).cast("i")
        for job, first, positions, draft in earlier.outputs:
            if not job.ended:
                self._accepting = job
                try:
                    self.scheduler.totals.generated_tokens += job.accept(sampled, first, positions, draft)
                except KilnError as error:
                    job.fail(error)
                self._accepting = None

    def _fill_logits(self, job: Logits, positions: range, first_row: int) -> None:
        most = len(self._state.outputs)
        for first in positions[::most]:
            some = range(first, min(first + most, positions.stop))
            self._state.set_sources([first_row + position for position in some])
            self._device.submit(self._state.used(), [self._call("head", len(some))])
            job.rows[first - job.skip : some.stop - job.skip] = self.read_logits(len(some))
        if positions.stop == len(job.tokens):
            job.ended = True

    def _copy_page(self, source: int, destination: int) -> None:
        words = self._state.words
        words[layout.COPY_FROM], words[layout.COPY_TO] = source, destination
        self._device.submit(words[: layout.HEADER_WORDS], [self._call("copy", 1)])

    def _call(self, stage: Stage, rows: int, context: int = 0, unread: int = 0) -> Call:
        for index, program in enumerate(self._plan["stages"][stage]):
            if rows <= program["max_rows"] and context <= program["max_context"]:
                return Call(stage, index, rows, unread)
        raise KilnError(f"This model's plan cannot run {rows} tokens at a context of {context}.")


def _takes_drafts(run: Run) -> bool:
    job = run.job
    return isinstance(job, Generation) and job.sampler.takes_drafts and run.start + 1 == run.end == len(job.tokens)

"""Runs the scheduler's steps on a device. One thread at a time may call it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan as layout
from kilnlm.devices.base import Call, Device
from kilnlm.errors import KilnError
from kilnlm.jobs import Generation, Job, Scoring
from kilnlm.kv_cache import KvCache
from kilnlm.plan import Plan, Stage
from kilnlm.scheduler import Run, Scheduler
from kilnlm.state import HostState


class _Submitted(NamedTuple):
    outputs: list[tuple[Generation, int]]
    """Whose draw each is, and for which position."""
    sampled: Callable[[], bytes]


class Stepper:
    def __init__(self, plan: Plan, device: Device, vocab_size: int) -> None:
        self._plan, self._device, self._vocab_size = plan, device, vocab_size
        self._state = HostState(plan["state"])
        self.scheduler = Scheduler(plan["state"], KvCache(plan, self._copy_page))
        self._in_flight: _Submitted | None = None
        self._accepting: Job | None = None

    def step(self) -> None:
        """On a GPU, a step is queued before the last one is read, and takes its tokens from the device."""
        try:
            if self._in_flight and any(job.sampler.needs_last_token for job, _ in self._in_flight.outputs):
                self._finish(None)
            runs = self.scheduler.next_step()
            self._finish(self._submit(runs) if runs else None)
            if not self._device.asynchronous:
                self._finish(None)
        except Exception as error:
            for job in self.scheduler.jobs:
                job.fail(error)
            self.restart()
        except BaseException:
            # Ctrl-C reaches the one thread, which was stepping for everyone.
            if self._accepting:
                self._accepting.fail(KilnError("The request was interrupted."))
            self.restart()
            raise

    def restart(self, forget: bool = False) -> None:
        """Drops the step in flight. A draw depends only on its seed and position, so it will come out the same."""
        self._in_flight = self._accepting = None
        self.scheduler.restart(forget)

    def read_logits(self, rows: int) -> NDArray[np.float32]:
        data = self._device.read(layout.LOGITS, 4 * rows * self._plan["logits_stride"])()
        return np.frombuffer(data, np.float32).reshape(rows, -1)[:, : self._vocab_size]

    def _submit(self, runs: list[Run]) -> _Submitted:
        state, page_size = self._state, self.scheduler.cache.page_size
        records: list[int] = []
        outputs: list[tuple[Generation, int]] = []
        state.clear_lists()
        for job, lease, start, end in runs:
            table = state.add_list(lease.table[: -(-end // page_size)])
            for position in range(start, end):
                records += job.tokens[position], position, table, lease.long
            if isinstance(job, Generation) and end == len(job.tokens):
                state.outputs[len(outputs), layout.OUTPUT_TOKEN] = len(records) // layout.TOKEN_WORDS - 1
                outputs.append((job, end))
        state.tokens.reshape(-1)[: len(records)] = records
        for output, (job, _) in enumerate(outputs):
            job.sampler.write(state, output)
        rows = len(records) // layout.TOKEN_WORDS
        calls = [self._call("layers", rows, max(run.end for run in runs))]
        if outputs:
            calls += self._call("head", len(outputs)), self._call("sample", len(outputs))
        state.words[layout.TOKEN_COUNT], state.words[layout.OUTPUT_COUNT] = rows, len(outputs)
        self._device.submit(state.used(), calls)
        # Even with no output, so that the host stays at most one step ahead.
        words = max((job.sampler.result_words * len(outputs) for job, _ in outputs), default=1)
        submitted = _Submitted(outputs, self._device.read(layout.SAMPLED, 4 * words))

        row = 0
        for job, lease, start, end in runs:
            lease.length = end
            lease.record(job.tokens)
            if isinstance(job, Scoring):
                self._score(job, range(max(start, job.skip), end), row - start)
            row += end - start
        for output, (job, _) in enumerate(outputs):
            job.tokens.append(-1 - output)
        return submitted

    def _finish(self, following: _Submitted | None) -> None:
        earlier, self._in_flight = self._in_flight, following
        if earlier is None:
            return
        sampled = np.frombuffer(earlier.sampled(), np.int32)
        for output, (job, position) in enumerate(earlier.outputs):
            if not job.ended:
                self._accepting = job
                try:
                    job.accept(sampled, output, position)
                except KilnError as error:
                    job.fail(error)
                self._accepting = None
                self.scheduler.totals.generated_tokens += 1

    def _score(self, job: Scoring, positions: range, first_row: int) -> None:
        for first in positions[:: len(self._state.outputs)]:
            some = range(first, min(first + len(self._state.outputs), positions.stop))
            self._state.outputs[: len(some), layout.OUTPUT_TOKEN] = [first_row + position for position in some]
            self._state.words[layout.OUTPUT_COUNT] = len(some)
            self._device.submit(self._state.used(), [self._call("head", len(some))])
            job.receive(first, self.read_logits(len(some)))
            job.skip = some.stop
        if positions.stop == len(job.tokens):
            job.ended = True

    def _copy_page(self, source: int, destination: int) -> None:
        self._state.words[[layout.COPY_FROM, layout.COPY_TO]] = source, destination
        self._device.submit(self._state.words[: layout.HEADER_WORDS], [self._call("copy", 1)])

    def _call(self, stage: Stage, rows: int, context: int = 0) -> Call:
        for index, program in enumerate(self._plan["stages"][stage]):
            if rows <= program["max_rows"] and context <= program["max_context"]:
                return Call(stage, index, rows)
        raise KilnError(f"This model's plan cannot run {rows} tokens at a context of {context}.")

"""Shares one device among any number of threads and tasks.

There is no standing thread. Whichever reader is waiting runs the next step for everyone, so a single stream never
changes threads. An event loop must not block, so a thread steps on its behalf for as long as it has streams.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from kilnlm.devices.base import Device
from kilnlm.errors import KilnError
from kilnlm.jobs import MAX_UNREAD, Generation, Job, Logits
from kilnlm.plan import Plan
from kilnlm.sampling import Draw, Request
from kilnlm.scheduler import Totals
from kilnlm.speculation import Speculator
from kilnlm.steps import Stepper

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    import numpy as np
    from numpy.typing import NDArray

# An event loop takes its time from the cores that compute, so a crowd of tasks gets tokens in bursts this far apart.
BURST_SECONDS = 0.05


@dataclass
class Load(Totals):
    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    """Those that hold tokens for a later prompt to share, whether in use or not."""


class Engine:
    def __init__(self, plan: Plan, device: Device, vocab_size: int, speculator: Speculator | None = None) -> None:
        self.device, self.vocab_size, self._speculator = device, vocab_size, speculator
        self._stepper = Stepper(plan, device, vocab_size, speculator)
        self._scheduler = self._stepper.scheduler
        self._changed = threading.Condition()
        # The thread that has the stepper, and how many want it for something other than a step.
        self._owner: int | None = None
        self._claims = 0
        self._awaited: set[Job] = set()
        self._driven = self._closed = False
        self._next_burst = 0.0

    def start(self, job: Job) -> None:
        with self._changed:
            self.check_open()
            self._scheduler.arrivals.append(job)

    def cancel(self, job: Job) -> None:
        """Never waits for a step, and may be called by the garbage collector in the middle of one."""
        job.ended = True
        with self._changed:
            if self._owner is None:
                try:
                    self._owner = threading.get_ident()
                    self._hand_back()
                except BaseException:
                    self._repair()
                    raise

    def work_until(self, done: Callable[[], bool]) -> None:
        me = threading.get_ident()
        try:
            while not done():
                with self._changed:
                    while (self._owner is not None or self._claims) and not done():
                        self._changed.wait()
                    if done():
                        return
                    self._owner = me
                self._stepper.step()
                self._hand_back()
        except BaseException:
            self._repair()
            raise

    async def wait_for(self, job: Job) -> None:
        import asyncio  # Slow to import, and loaded already if anyone gets here.

        with self._changed:
            if job.is_ready():
                return
            if job.waiter and not job.waiter.done():
                raise KilnError("A stream can have only one reader at a time.")
            waiter = job.waiter = asyncio.get_running_loop().create_future()
            self._awaited.add(job)
            if not self._driven:
                threading.Thread(target=self._drive, name="kilnlm engine").start()
                self._driven = True
        await waiter

    def generate(self, request: Request) -> Iterator[Draw]:
        with self._running(job := Generation(request, self.vocab_size)):
            while True:
                self.work_until(job.is_ready)
                if not job.unread:
                    break
                yield job.unread.popleft()

    def complete(self, job: Job) -> None:
        with self._running(job):
            self.work_until(job.is_ready)

    async def complete_async(self, job: Job) -> None:
        with self._running(job):
            await self.wait_for(job)

    def logits(self, tokens: Sequence[int], skip: int = 0) -> "NDArray[np.float32]":
        self.complete(job := Logits(tokens, skip, self.vocab_size))
        return job.rows

    def last_logits(self) -> "NDArray[np.float32]":
        """What the latest step's first output sampled from."""
        with self._claimed():
            self.check_open()
            return self._stepper.read_logits(1)[0, :]

    def load(self) -> Load:
        with self._changed:
            jobs = {*self._scheduler.arrivals.copy(), *self._scheduler.jobs.copy()}
        running, pools = sum(job.lease is not None for job in jobs), [each.pool for each in self._scheduler.cache.kinds]
        return Load(
            **asdict(self._scheduler.totals),
            running=running,
            waiting=len(jobs) - running,
            pages=sum(pool.size for pool in pools),
            pages_in_use=sum(pool.size - pool.idle for pool in pools),
            pages_cached=sum(pool.filled for pool in pools),
        )

    def reset(self) -> None:
        with self._claimed():
            self._stepper.restart(forget=True)
            if self._speculator:
                self._speculator.reset()

    def close(self) -> None:
        with self._claimed():
            with self._changed:
                was_open, self._closed = not self._closed, True
            self._scheduler.tidy()
            for job in self._scheduler.jobs:
                job.fail(KilnError("The model is closed."))
            self._stepper.restart(forget=True)
            if was_open:
                self.device.close()
            if self._speculator:
                self._speculator.close()

    def check_open(self) -> None:
        if self._closed:
            raise KilnError("The model is closed.")

    @contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        try:
            self.start(job)
            yield
        finally:
            self.cancel(job)
        if job.error:
            raise job.error

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """The stepper, ahead of everyone who only wants to step."""
        me = threading.get_ident()
        try:
            with self._changed:
                self._claims += 1
                try:
                    self._changed.wait_for(lambda: self._owner is None)
                finally:
                    self._claims -= 1
                self._owner = me
            yield
            self._hand_back()
        except BaseException:
            self._repair()
            raise

    def _repair(self) -> None:
        """Ctrl-C reaches one thread, at any point of the work that it was doing for everyone."""
        if self._owner == threading.get_ident():
            self._stepper.restart()
        self._hand_back()

    def _hand_back(self) -> None:
        with self._changed:
            if self._owner == threading.get_ident():
                self._scheduler.tidy()
                if self._awaited:
                    self._wake_tasks()
                self._owner = None
            self._changed.notify_all()

    def _wake_tasks(self) -> None:
        """With one call for each event loop, however many of its streams are ready."""
        waiters: dict[AbstractEventLoop, list[Future[None]]] = {}
        ready_jobs, now = [job for job in self._awaited if job.is_ready()], time.monotonic()
        if len(self._awaited) > 1 and now < self._next_burst:
            ready_jobs = [job for job in ready_jobs if job.ended or not job.woken or 2 * len(job.unread) > MAX_UNREAD]
        else:
            self._next_burst = now + BURST_SECONDS
        for job in ready_jobs:
            if job.waiter:
                waiters.setdefault(job.waiter.get_loop(), []).append(job.waiter)
                job.waiter, job.woken = None, True
            if job.ended:
                self._awaited.remove(job)
        for loop, ready in waiters.items():
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_resolve, ready)

    def _drive(self) -> None:
        def idle() -> bool:
            with self._changed:
                # A copy, since the garbage collector may cancel one of them here.
                return not any(job.wants_steps() for job in self._awaited.copy())

        while True:
            self.work_until(idle)
            with self._changed:
                if idle():
                    self._driven = False
                    return


def _resolve(waiters: list["Future[None]"]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)

"""Replays a plan on the processor: mapped weights, and one native call for each step."""

import ctypes
import os
import sys
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from kilnlm.devices import native
from kilnlm.devices.base import Call, Tensors
from kilnlm.devices.features import processor_features
from kilnlm.errors import KilnError
from kilnlm.memory import address_of, map_in, zeros
from kilnlm.plan import STATE, Launch, Library, Plan, is_lookup

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_NativeCall = tuple["array[int]", int, int, int]


def choose_library(plan: Mapping[str, Any]) -> Library:
    """The best library that this processor and system can run."""
    libraries: list[Library] = plan["libraries"]
    platform = native.this_platform()
    ours = [library for library in libraries if library["platform"] == platform]
    if not ours:
        built = ", ".join(dict.fromkeys(library["platform"] for library in libraries))
        raise KilnError(f"This model's CPU kernels are for {built}. Compile it with --cpu-platform {platform}.")
    features = processor_features()
    for library in ours:
        missing = [feature for feature in library["features"] if feature not in features]
        if not missing:
            return library
    raise KilnError(f"This processor lacks {', '.join(missing)}, which the CPU kernels need.")


def default_threads() -> int:
    """The cores that this process may use. Threads beyond a container's quota would spend it on spinning."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "")
    return cores if quota == "max" else min(cores, -(-int(quota) // int(period)))


class CpuDevice:
    name = "cpu"
    asynchronous = False

    def __init__(self, plan: Plan, tensors: Tensors, library: Path, threads: int | None = None) -> None:
        try:
            self._library = ctypes.CDLL(str(library.resolve()))
            self._buffers = {
                name: tensors(buffer["tensors"][0]) if buffer["tensors"] else zeros(buffer["bytes"])
                for name, buffer in plan["buffers"].items()
            }
        except OSError as error:
            raise KilnError(f"Could not load the model on the CPU: {error}") from error
        # Kernels prefetch their weights, which is very slow on pages that have yet to fault.
        for name in _whole_weights(plan):
            map_in(self._buffers[name])
        self.threads = threads or default_threads()
        self.description = f"{library.name.split('-')[2]}, {self.threads} thread{'s' * (self.threads > 1)}"
        self._state = memoryview(self._buffers[STATE])
        self._addresses = {name: address_of(buffer) for name, buffer in self._buffers.items()}
        self._stages = plan["stages"]
        self._tables: dict[tuple[object, ...], array[int]] = {}
        # One decoding step has the same calls as the last.
        self._latest: tuple[list[Call], list[_NativeCall]] = [], []
        self._pool = _Pool(self._library, self.threads)
        self._stop = weakref.finalize(self, self._pool.stop)

    def submit(self, state: memoryview, calls: Sequence[Call]) -> None:
        self._state[: state.nbytes] = memoryview(state).cast("B")
        if calls != self._latest[0]:
            self._latest = list(calls), list(self._native_calls(calls))
        for arguments in self._latest[1]:
            self._pool.run(*arguments)

    def run(self, state: memoryview, launches: Sequence[Launch], rows: int) -> float:
        table = self._table(launches)
        self._state[: state.nbytes] = memoryview(state).cast("B")
        started = time.perf_counter()
        self._pool.run(table, rows)
        return time.perf_counter() - started

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        data = self._buffers[buffer][:size].tobytes()
        return lambda: data

    def close(self) -> None:
        self._stop()
        self._latest = [], []
        self._tables.clear()
        self._addresses.clear()
        self._buffers.clear()

    def _native_calls(self, calls: Sequence[Call]) -> Iterator[_NativeCall]:
        """The stages of a decoding step have equally many rows, so they are one native call."""
        for rows, group in groupby(calls, lambda call: call.rows):
            alike = list(group)
            programs = [self._stages[call.stage][call.program] for call in alike]
            if (key := tuple(call[:2] for call in alike)) not in self._tables:
                self._tables[key] = self._table([launch for program in programs for launch in program["launches"]])
            tail = programs[0].get("tail")
            yield self._tables[key], rows, tail or 0, 0 if tail is None else alike[0].unread

    def _table(self, launches: Sequence[Launch]) -> "array[int]":
        kernels = {name: _address(self._library[name]) for name in {launch["kernel"] for launch in launches}}
        table = array("Q")
        for launch in launches:
            buffers = [self._addresses[name] for name in launch["buffers"]]
            sizes = launch["groups"], launch["rows_per_group"], launch.get("first_row", 0)
            table.extend([kernels[launch["kernel"]], *sizes, *buffers, *[0] * (native.MAX_BINDINGS - len(buffers))])
        return table


class _Pool:
    """Workers spin in native code while steps keep coming, and sleep on an event when they stop."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._run, self._serve = library[native.RUN], library[native.SERVE]
        self._run.argtypes, self._serve.argtypes = [ctypes.c_uint64] * 7, [ctypes.c_uint64] * 2
        self._memory = zeros(threads * native.SCRATCH_BYTES + 8 * native.CONTROL_WORDS)
        control = self._memory[threads * native.SCRATCH_BYTES :].cast("Q")
        # The libraries import nothing, so they are handed the one system call that they use.
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        control[native.THREADS], control[native.YIELD] = threads, _address(give_way)
        self._control, self._scratch = address_of(control), address_of(self._memory)
        # Only AMD has SSE4A. There the hint just spares L3 a copy, but on Intel it bypasses L2 as well.
        if "SSE4A" in processor_features():
            for start in range(0, threads * native.SCRATCH_BYTES, native.SCRATCH_BYTES):
                self._memory[start:].cast("i")[native.STREAMS_PAST_CACHE] = 1
        self._stopped = False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        for index, alarm in enumerate(self._alarms, 1):
            scratch = self._scratch + index * native.SCRATCH_BYTES
            threading.Thread(target=self._work, args=(alarm, scratch), name="kilnlm worker", daemon=True).start()

    def run(self, table: "array[int]", rows: int, tail: int = 0, unread: int = 0) -> None:
        self._wake()
        address, words = table.buffer_info()
        self._run(self._control, self._scratch, address, words // native.LAUNCH_WORDS, rows, tail, unread)

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def _wake(self) -> None:
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()

    def _work(self, alarm: threading.Event, scratch: int) -> None:
        while not self._stopped and alarm.wait():
            alarm.clear()
            self._serve(self._control, scratch)


def _whole_weights(plan: Plan) -> list[str]:
    """Those that steps read from end to end, as they do not an embedding that is not the head too."""
    launches = (launch for programs in plan["stages"].values() for each in programs for launch in each["launches"])
    read = {name for launch in launches if not is_lookup(launch) for name in launch["buffers"]}
    return [name for name, buffer in plan["buffers"].items() if buffer["tensors"] and name in read]


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

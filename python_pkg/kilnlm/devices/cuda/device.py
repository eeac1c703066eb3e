"""Replays a plan through CUDA's driver API. A step is one graph launch."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver

from kilnlm.devices.base import Call, Tensors
from kilnlm.devices.cuda.card import Card, OutOfMemoryError, checked, find_card
from kilnlm.devices.cuda.cubins import CompileError, cached_cubin, compiler_version
from kilnlm.devices.cuda.graphs import Node, build_graph
from kilnlm.devices.cuda.staging import Staging
from kilnlm.devices.startup import start, too_little_memory
from kilnlm.memory import address_of
from kilnlm.plan import STATE, Kernel, Launch, Plan, Program, Stage

ALIGNMENT = 256
OVERLAPPING_ARCHITECTURE = 90
# Left free for the kernels' code and the graphs.
HEADROOM = 64 * 10**6


class CudaDevice:
    name = "cuda"
    asynchronous = True
    software = False
    features = frozenset[str]()
    # The GPU keeps the time itself.
    sample_seconds = 0.0005

    def __init__(self, plan: Plan, tensors: Tensors, budget: float | None = None) -> None:
        self._card = card = find_card()
        self.description, self.identity = card.name, f"{card.name}, {card.driver}, {compiler_version()}"
        self._sizes = {name: buffer["bytes"] for name, buffer in plan["buffers"].items()}
        self._functions: dict[str, tuple[Any, int]] = {}
        self._programs: Mapping[Stage, Sequence[Program]] = {}
        self._graphs: dict[tuple[Call, ...], Any] = {}
        self._staging, self._owned = Staging(), ExitStack()
        try:
            self._context = checked(driver.cuDevicePrimaryCtxRetain(card.handle))
        except OutOfMemoryError as error:
            # Even the context did not fit.
            raise too_little_memory(self.description, plan, 0, HEADROOM) from error
        # A model that is dropped without being closed gives its memory back too.
        self._release = weakref.finalize(self, _release, card, self._context, self._owned, self._staging)
        try:
            with self._current():
                flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
                self._stream = self._own(driver.cuStreamCreate(flags), driver.cuStreamDestroy)
                self._timers = [self._own(driver.cuEventCreate(0), driver.cuEventDestroy) for _ in range(2)]
                self._addresses = self._allocate(plan)
                self.choices = start(self, plan, tensors, budget)
        except BaseException:
            self.close()
            raise

    def submit(self, state: memoryview, calls: Sequence[Call]) -> None:
        # A graph fixes its grids. Blocks past the step's rows do nothing, so powers of two serve every count.
        key = tuple(Call(call.stage, call.program, 1 << (call.rows - 1).bit_length()) for call in calls)
        with self._current():
            if key not in self._graphs:
                graph = self._graph((self._programs[stage][index]["launches"], rows) for stage, index, rows, _ in key)
                self._graphs[key] = graph
                self._owned.callback(driver.cuGraphExecDestroy, graph)
            self._send_state(state)
            checked(driver.cuGraphLaunch(self._graphs[key], self._stream))

    def run(self, state: memoryview, launches: Sequence[Launch], rows: int) -> float:
        before, after = self._timers
        with self._current(), ExitStack() as stack:
            graph = self._graph([(launches, rows)])
            stack.callback(driver.cuGraphExecDestroy, graph)
            self._send_state(state)
            checked(driver.cuEventRecord(before, self._stream))
            checked(driver.cuGraphLaunch(graph, self._stream))
            checked(driver.cuEventRecord(after, self._stream))
            checked(driver.cuEventSynchronize(after))
            return float(checked(driver.cuEventElapsedTime(before, after))) / 1000

    def load(self, kernels: Mapping[str, Kernel]) -> dict[str, str]:
        refusals = {}
        with ThreadPoolExecutor(os.cpu_count()) as compilers, self._current():
            jobs = {
                name: compilers.submit(cached_cubin, kernel["source"], self._card.architecture)
                for name, kernel in kernels.items()
                if name not in self._functions
            }
            try:
                for name, job in jobs.items():
                    try:
                        module = self._own(driver.cuModuleLoadData(job.result()), driver.cuModuleUnload)
                    except CompileError as error:
                        refusals[name] = str(error)
                        continue
                    function = checked(driver.cuModuleGetFunction(module, name.encode()))
                    self._functions[name] = function, kernels[name]["threads"]
            finally:
                compilers.shutdown(cancel_futures=True)
        return refusals

    def bind(self, stages: Mapping[Stage, Sequence[Program]]) -> None:
        self._programs = stages
        self._graphs.clear()
        with self._current():
            self._staging.close()

    def write(self, buffer: str, offset: int, data: memoryview) -> None:
        with self._current():
            address = self._addresses[buffer] + offset
            checked(driver.cuMemcpyHtoDAsync(address, address_of(data), data.nbytes, self._stream))
            checked(driver.cuStreamSynchronize(self._stream))

    def clear(self, buffer: str) -> None:
        with self._current():
            checked(driver.cuMemsetD8Async(self._addresses[buffer], 0, self._sizes[buffer], self._stream))

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        with self._current():
            area = self._staging.take(f"reading {buffer}", size)
            checked(driver.cuMemcpyDtoHAsync(area.address, self._addresses[buffer], size, self._stream))
            checked(driver.cuEventRecord(area.copied, self._stream))

        def wait() -> bytes:
            with self._current():
                area.wait()
            return ctypes.string_at(area.address, size)

        return wait

    def close(self) -> None:
        self._release()

    def _current(self) -> AbstractContextManager[None]:
        return _current(self._context)

    def _own(self, result: tuple[Any, ...], release: Callable[[Any], object]) -> Any:
        handle = checked(result)
        self._owned.callback(release, handle)
        return handle

    def _allocate(self, plan: Plan) -> dict[str, int]:
        offsets, total = {}, 0
        for name, size in self._sizes.items():
            offsets[name], total = total, total + -(-size // ALIGNMENT) * ALIGNMENT
        free, _ = checked(driver.cuMemGetInfo())
        try:
            # The free figure is only for the message: the driver does not promise that it is what can be had.
            spare = checked(driver.cuMemAlloc(HEADROOM))
            try:
                base = int(self._own(driver.cuMemAlloc(total), driver.cuMemFree))
            finally:
                driver.cuMemFree(spare)
        except OutOfMemoryError as error:
            raise too_little_memory(self.description, plan, free, HEADROOM) from error
        checked(driver.cuMemsetD8Async(base, 0, total, self._stream))
        return {name: base + offset for name, offset in offsets.items()}

    def _send_state(self, state: memoryview) -> None:
        area = self._staging.take("writing the state", state.nbytes)
        ctypes.memmove(area.address, address_of(state), state.nbytes)
        checked(driver.cuMemcpyHtoDAsync(self._addresses[STATE], area.address, state.nbytes, self._stream))
        checked(driver.cuEventRecord(area.copied, self._stream))

    def _graph(self, work: Iterable[tuple[Sequence[Launch], int]]) -> Any:
        def node(launch: Launch, rows: int) -> Node:
            function, threads = self._functions[launch["kernel"]]
            grid = launch["groups"], -(-rows // launch["rows_per_group"])
            return Node(function, threads, grid, tuple(self._addresses[name] for name in launch["buffers"]))

        nodes = (node(launch, rows) for launches, rows in work for launch in launches)
        graph = build_graph(nodes, self._card.architecture >= OVERLAPPING_ARCHITECTURE)
        checked(driver.cuGraphUpload(graph, self._stream))
        return graph


@contextmanager
def _current(context: Any) -> Iterator[None]:
    """Any thread may call, and may have a context of its own, such as PyTorch's on another GPU."""
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _release(card: Card, context: Any, owned: ExitStack, staging: Staging) -> None:
    # Statuses are ignored: after a fault every call repeats it, and the rest still has to be released.
    driver.cuCtxPushCurrent(context)
    driver.cuCtxSynchronize()
    staging.close()
    owned.close()
    driver.cuCtxPopCurrent()
    driver.cuDevicePrimaryCtxRelease(card.handle)

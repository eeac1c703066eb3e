"""Replays a plan through CUDA's driver API. A step is one graph launch."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from kilnlm.devices.base import Call, Tensors
from kilnlm.devices.cuda.card import Card, checked, find_card
from kilnlm.devices.cuda.cubins import CompileError, cached_cubin
from kilnlm.devices.startup import start, too_little_memory
from kilnlm.plan import STATE, Kernel, Launch, Plan, Program, Stage

ALIGNMENT = 256
# From this architecture a launch may start before the last one ends. Kernels wait for their inputs themselves.
OVERLAPPING_ARCHITECTURE = 90
# A read stays valid while two more are queued.
STAGING_BUFFERS = 3


class _Staging(NamedTuple):
    address: int
    size: int
    copied: Any

    def free(self) -> None:
        driver.cuEventSynchronize(self.copied)
        driver.cuEventDestroy(self.copied)
        driver.cuMemFreeHost(self.address)


class CudaDevice:
    name = "cuda"
    asynchronous = True
    software = False
    features = frozenset[str]()

    def __init__(self, plan: Plan, tensors: Tensors, budget: float | None = None) -> None:
        self._card = card = find_card()
        self.description, self.identity = card.name, f"{card.name}, {card.driver}"
        self._sizes = {name: buffer["bytes"] for name, buffer in plan["buffers"].items()}
        self._functions: dict[str, tuple[Any, int]] = {}
        self._programs: Mapping[Stage, Sequence[Program]] = {}
        self._graphs: dict[tuple[Call, ...], Any] = {}
        self._staging: dict[str, list[_Staging]] = {}
        self._owned = ExitStack()
        self._context = checked(driver.cuDevicePrimaryCtxRetain(card.handle))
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

    def submit(self, state: NDArray[np.int32], calls: Sequence[Call]) -> None:
        # A graph fixes its grids. Blocks past the step's rows do nothing, so powers of two serve every count.
        key = tuple(call._replace(rows=1 << (call.rows - 1).bit_length()) for call in calls)
        with self._current():
            if key not in self._graphs:
                graph = self._capture((self._programs[stage][index]["launches"], rows) for stage, index, rows in key)
                self._graphs[key] = graph
                self._owned.callback(driver.cuGraphExecDestroy, graph)
            self.write(STATE, 0, state.view(np.uint8))
            checked(driver.cuGraphLaunch(self._graphs[key], self._stream))

    def run(self, state: NDArray[np.int32], launches: Sequence[Launch], rows: int) -> float:
        before, after = self._timers
        with self._current(), ExitStack() as stack:
            graph = self._capture([(launches, rows)])
            stack.callback(driver.cuGraphExecDestroy, graph)
            self.write(STATE, 0, state.view(np.uint8))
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
            _drop(self._staging)

    def write(self, buffer: str, offset: int, data: NDArray[np.uint8]) -> None:
        # The driver has taken its copy of pageable memory by the time that this returns.
        with self._current():
            address = self._addresses[buffer] + offset
            checked(driver.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, self._stream))

    def clear(self, buffer: str) -> None:
        with self._current():
            checked(driver.cuMemsetD8Async(self._addresses[buffer], 0, self._sizes[buffer], self._stream))

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        with self._current():
            ring = self._staging.setdefault(buffer, [])
            if len(ring) == STAGING_BUFFERS and ring[0].size < size:
                ring.pop(0).free()
            if len(ring) < STAGING_BUFFERS:
                copied = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
                ring.insert(0, _Staging(int(checked(driver.cuMemAllocHost(size))), size, copied))
            ring.append(staging := ring.pop(0))
            checked(driver.cuMemcpyDtoHAsync(staging.address, self._addresses[buffer], size, self._stream))
            checked(driver.cuEventRecord(staging.copied, self._stream))

        def wait() -> bytes:
            with self._current():
                checked(driver.cuEventSynchronize(staging.copied))
            return ctypes.string_at(staging.address, size)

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
        result = driver.cuMemAlloc(total)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise too_little_memory(self.description, plan, checked(driver.cuMemGetInfo())[0])
        base = int(self._own(result, driver.cuMemFree))
        checked(driver.cuMemsetD8Async(base, 0, total, self._stream))
        return {name: base + offset for name, offset in offsets.items()}

    def _capture(self, work: Iterable[tuple[Sequence[Launch], int]]) -> Any:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        config = driver.CUlaunchConfig()
        config.hStream, config.gridDimZ, config.blockDimY, config.blockDimZ = self._stream, 1, 1, 1
        if self._card.architecture >= OVERLAPPING_ARCHITECTURE:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        checked(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            for launches, rows in work:
                for launch in launches:
                    function, config.blockDimX = self._functions[launch["kernel"]]
                    config.gridDimX, config.gridDimY = launch["groups"], -(-rows // launch["rows_per_group"])
                    addresses = tuple(self._addresses[name] for name in launch["buffers"])
                    arguments = addresses, (ctypes.c_void_p,) * len(addresses)
                    checked(driver.cuLaunchKernelEx(config, function, arguments, 0))
        finally:
            ended = driver.cuStreamEndCapture(self._stream)
        graph = checked(ended)
        try:
            executable = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        checked(driver.cuGraphUpload(executable, self._stream))
        return executable


@contextmanager
def _current(context: Any) -> Iterator[None]:
    """Any thread may call, and may have a context of its own, such as PyTorch's on another GPU."""
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _release(card: Card, context: Any, owned: ExitStack, rings: dict[str, list[_Staging]]) -> None:
    # Statuses are ignored: after a fault every call repeats it, and the rest still has to be released.
    driver.cuCtxPushCurrent(context)
    driver.cuCtxSynchronize()
    _drop(rings)
    owned.close()
    driver.cuCtxPopCurrent()
    driver.cuDevicePrimaryCtxRelease(card.handle)


def _drop(rings: dict[str, list[_Staging]]) -> None:
    while rings:
        for staging in rings.popitem()[1]:
            staging.free()

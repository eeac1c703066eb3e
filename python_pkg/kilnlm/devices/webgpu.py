"""Replays a `webgpu`, `vulkan` or `metal` plan through `wgpu`. Pipelines and bind groups are all made at load."""

import platform
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

from kilnlm.devices.adapters import BACKENDS, OPTIONAL_FEATURES, features_of, find_adapter, is_software
from kilnlm.devices.base import Call, NoDeviceError, Tensors
from kilnlm.devices.startup import remedy, start, too_little_memory
from kilnlm.errors import KilnError
from kilnlm.plan import STATE, Kernel, Launch, Plan, Program, Stage

# A read stays valid while two more are queued.
STAGING_BUFFERS = 3

# A promise owns a native callback, which has to outlive a read that is dropped or interrupted.
_recent_mappings = deque[Any](maxlen=64)


Bound = tuple[Any, Any, Launch]
"""A launch, after its pipeline and its bind group."""


def with_plain_names(source: str) -> str:
    """In a plan, `$` is a new variable, and `$n` the one that came `n` ago."""
    count = 0

    def plain(name: re.Match[str]) -> str:
        nonlocal count
        count += not name[1]
        return f"v{count - int(name[1] or 1)}"

    return re.sub(r"\$(\d*)", plain, source)


class WebGpuDevice:
    asynchronous = True
    # Its times include submitting and waiting.
    sample_seconds = 0.004

    def __init__(self, plan: Plan, tensors: Tensors, target: str = "webgpu", budget: float | None = None) -> None:
        adapter = find_adapter(target)
        if adapter is None:
            kind, driver = BACKENDS.get(target, "WebGPU"), BACKENDS.get(target, "Vulkan, Metal or Direct3D 12")
            remedy = "It needs a Mac" if target == "metal" else f"Install a {driver} driver"
            raise NoDeviceError(f"No {kind} adapter was found. {remedy}, or use another device.")
        info = adapter.info
        self.name, self.software, self.features = target, is_software(adapter), features_of(adapter)
        self.description = info["device"] + (" (software adapter)" if self.software else "")
        # Metal names no driver, since it comes with the system.
        driver = info["description"] or platform.platform(terse=True)
        self.identity = f"{info['device']}, {info['backend_type']} {driver}, wgpu {wgpu.__version__}"
        try:
            self._device = adapter.request_device_sync(required_features=adapter.features & OPTIONAL_FEATURES.keys())
        except RuntimeError as error:
            raise KilnError(f"{self.description} could not be opened: {error}") from error
        self._buffers: dict[str, Any] = {}
        self._staging: dict[str, list[Any]] = {}
        self._pipelines: dict[str, tuple[Any, Any]] = {}
        self._bind_groups: dict[tuple[str, ...], Any] = {}
        self._programs: dict[Stage, list[list[Bound]]] = {}
        try:
            self._allocate(plan)
            self.choices = start(self, plan, tensors, budget)
        except BaseException as error:
            self._release()
            if isinstance(error, wgpu.GPUError):
                raise KilnError(f"{self.description} could not load the model: {error}") from error
            raise

    def submit(self, state: memoryview, calls: Sequence[Call]) -> None:
        work = ((self._programs[call.stage][call.program], call.rows) for call in calls)
        self._execute(state, self._encode(work))

    def run(self, state: memoryview, launches: Sequence[Launch], rows: int) -> float:
        commands = list(self._encode([(map(self._bound, launches), rows)]))
        started = time.perf_counter()
        self._execute(state, commands)
        self.read(STATE, 4)()
        return time.perf_counter() - started

    def load(self, kernels: Mapping[str, Kernel]) -> dict[str, str]:
        def attempt(name: str) -> str | None:
            try:
                self._pipelines[name] = self._compile(name, kernels[name])
            except wgpu.GPUError as error:
                return " ".join(str(error).split())
            return None

        names = [name for name in kernels if name not in self._pipelines]
        with ThreadPoolExecutor() as compilers:
            return {name: reason for name, reason in zip(names, compilers.map(attempt, names), strict=True) if reason}

    def bind(self, stages: Mapping[Stage, Sequence[Program]]) -> None:
        self._programs = {
            stage: [list(map(self._bound, program["launches"])) for program in programs]
            for stage, programs in stages.items()
        }
        self._bind_groups.clear()
        # What tuning read back is not read again.
        self._staging.clear()

    def write(self, buffer: str, offset: int, data: memoryview) -> None:
        self._device.queue.write_buffer(self._buffers[buffer], offset, data)
        # Hands the upload over, so that its staging memory is freed as loading goes on.
        self._device.queue.submit([])

    def clear(self, buffer: str) -> None:
        encoder = self._device.create_command_encoder()
        encoder.clear_buffer(self._buffers[buffer])
        self._device.queue.submit([encoder.finish()])

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        source = self._buffers[buffer]
        ring = self._staging.setdefault(buffer, [])
        staging = ring.pop(0) if len(ring) == STAGING_BUFFERS else None
        # An unfinished read leaves its buffer mapped, and wgpu aborts the process if such a one is used again.
        if staging is None or staging.map_state != "unmapped" or staging.size < size:
            staging = self._device.create_buffer(size=size, usage="MAP_READ|COPY_DST")
        ring.append(staging)
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, 0, staging, 0, size)
        self._device.queue.submit([encoder.finish()])

        # Asked for now, because wgpu waits for all the work that has been submitted by the time it starts waiting.
        _recent_mappings.append(mapping := staging.map_async("READ_NOSYNC", 0, size))

        def wait() -> bytes:
            mapping.sync_wait()
            try:
                return bytes(staging.read_mapped(0, size, copy=False))
            finally:
                staging.unmap()

        return wait

    def close(self) -> None:
        self.read(STATE, 4)()
        self._release()

    def _release(self) -> None:
        for buffer in [*self._buffers.values(), *(staging for ring in self._staging.values() for staging in ring)]:
            buffer.destroy()

    def _allocate(self, plan: Plan) -> None:
        limit = min(self._device.limits[name] for name in ("max-storage-buffer-binding-size", "max-buffer-size"))
        for name, buffer in plan["buffers"].items():
            if buffer["bytes"] > limit:
                raise KilnError(
                    f"{self.description} binds at most {limit // 10**6:,} MB at once, and {name} takes "
                    f"{-(-buffer['bytes'] // 10**6):,} MB. {remedy(plan, 'a shorter --context')}"
                )
            try:
                self._buffers[name] = self._device.create_buffer(
                    size=buffer["bytes"], usage="STORAGE|COPY_SRC|COPY_DST"
                )
            except wgpu.GPUError as error:
                # wgpu cannot be asked what is free, but this much was.
                free = sum(each.size for each in self._buffers.values())
                raise too_little_memory(self.description, plan, free) from error

    def _encode(self, work: Iterable[tuple[Iterable[Bound], int]]) -> Iterator[Any]:
        """Command buffers, each to be submitted on its own."""
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for launches, rows in work:
            for pipeline, bind_group, launch in launches:
                # wgpu's methods would double the host's time, which bounds a small model. `finish` reports any error.
                handle, blocks = compute._internal, -(-rows // launch["rows_per_group"])
                lib.wgpuComputePassEncoderSetPipeline(handle, pipeline._internal)
                lib.wgpuComputePassEncoderSetBindGroup(handle, 0, bind_group._internal, 0, ffi.NULL)
                lib.wgpuComputePassEncoderDispatchWorkgroups(handle, launch["groups"], blocks, 1)
                if launch.get("ends_submit"):
                    compute.end()
                    yield encoder.finish()
                    encoder = self._device.create_command_encoder()
                    compute = encoder.begin_compute_pass()
        compute.end()
        yield encoder.finish()

    def _execute(self, state: memoryview, commands: Iterable[Any]) -> None:
        self._device.queue.write_buffer(self._buffers[STATE], 0, state)
        for command_buffer in commands:
            self._device.queue.submit([command_buffer])

    def _compile(self, name: str, kernel: Kernel) -> tuple[Any, Any]:
        entries = [
            {
                "binding": index,
                "visibility": "COMPUTE",
                "buffer": {"type": "storage" if writes else "read-only-storage"},
            }
            for index, writes in enumerate(kernel["writes"])
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        # wgpu has the subgroup built-ins, but refuses the line that the standard asks for.
        source = with_plain_names(kernel["source"]).replace("enable subgroups;", "")
        pipeline = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=source), "entry_point": name},
        )
        return pipeline, layout

    def _bound(self, launch: Launch) -> Bound:
        pipeline, layout = self._pipelines[launch["kernel"]]
        key = launch["kernel"], *launch["buffers"]
        if key not in self._bind_groups:
            entries = [
                {"binding": index, "resource": {"buffer": self._buffers[name]}}
                for index, name in enumerate(launch["buffers"])
            ]
            self._bind_groups[key] = self._device.create_bind_group(layout=layout, entries=entries)
        return pipeline, self._bind_groups[key], launch

"""Replays a plan through `wgpu`. Pipelines and bind groups are all made at load."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from kilnlm.devices.base import Call, Tensors
from kilnlm.errors import KilnError
from kilnlm.plan import STATE, Buffer, Kernel, Launch, Plan

# A read stays valid while two more are queued.
STAGING_BUFFERS = 3

# A promise owns a native callback, which has to outlive a read that is dropped or interrupted.
_recent_mappings = deque[Any](maxlen=64)


@cache
def find_adapter() -> Any | None:
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        return None


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


class WebGpuDevice:
    name = "webgpu"
    asynchronous = True

    def __init__(self, plan: Plan, tensors: Tensors, features: Sequence[str] = ()) -> None:
        adapter = find_adapter()
        if adapter is None:
            raise KilnError(
                "No WebGPU adapter was found. Install a Vulkan, Metal or Direct3D 12 driver, or use the CPU."
            )
        self.description = adapter.info["device"] + (" (software adapter)" if is_software(adapter) else "")
        self._device = adapter.request_device_sync(required_features=list(features))
        self._staging: dict[str, list[Any]] = {}
        try:
            with ThreadPoolExecutor() as compilers:
                pipelines = compilers.map(self._compile, plan["kernels"], plan["kernels"].values())
                self._buffers = {name: self._create(buffer, tensors) for name, buffer in plan["buffers"].items()}
                self._pipelines = dict(zip(plan["kernels"], pipelines, strict=True))
            self._programs = {
                stage: [[self._bind(launch) for launch in program["launches"]] for program in programs]
                for stage, programs in plan["stages"].items()
            }
        except wgpu.GPUError as error:
            megabytes = sum(buffer["bytes"] for buffer in plan["buffers"].values()) // 10**6
            raise KilnError(f"{self.description} could not load the model ({megabytes} MB): {error}") from error

    def submit(self, state: NDArray[np.int32], calls: Sequence[Call]) -> None:
        self.execute(state, self.encode(calls))

    def encode(self, calls: Sequence[Call]) -> Iterator[Any]:
        """Command buffers, each to be submitted on its own."""
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for stage, program, rows in calls:
            for pipeline, bind_group, launch in self._programs[stage][program]:
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bind_group)
                compute.dispatch_workgroups(launch["groups"], -(-rows // launch["rows_per_group"]))
                if launch.get("ends_submit"):
                    compute.end()
                    yield encoder.finish()
                    encoder = self._device.create_command_encoder()
                    compute = encoder.begin_compute_pass()
        compute.end()
        yield encoder.finish()

    def execute(self, state: NDArray[np.int32], commands: Iterable[Any]) -> None:
        self._device.queue.write_buffer(self._buffers[STATE], 0, state)
        for command_buffer in commands:
            self._device.queue.submit([command_buffer])

    def read(self, buffer: str, size: int) -> Callable[[], bytes]:
        source = self._buffers[buffer]
        ring = self._staging.setdefault(buffer, [])
        staging = ring.pop(0) if len(ring) == STAGING_BUFFERS else None
        # An unfinished read leaves its buffer mapped, and wgpu aborts the process if such a one is used again.
        if staging is None or staging.map_state != "unmapped":
            staging = self._device.create_buffer(size=source.size, usage="MAP_READ|COPY_DST")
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
        for buffer in [*self._buffers.values(), *(staging for ring in self._staging.values() for staging in ring)]:
            buffer.destroy()

    def _create(self, described: Buffer, tensors: Tensors) -> Any:
        size, filled, offset = described["bytes"], bool(described["tensors"]), 0
        buffer = self._device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        for data in map(tensors, described["tensors"]):
            self._device.queue.write_buffer(buffer, offset, data)
            offset += data.nbytes
        if filled:
            # Hands the upload over, so that its staging memory is freed as loading goes on.
            self._device.queue.submit([])
        return buffer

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
        pipeline = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=kernel["source"]), "entry_point": name},
        )
        return pipeline, layout

    def _bind(self, launch: Launch) -> tuple[Any, Any, Launch]:
        pipeline, layout = self._pipelines[launch["kernel"]]
        entries = [
            {"binding": index, "resource": {"buffer": self._buffers[name]}}
            for index, name in enumerate(launch["buffers"])
        ]
        return pipeline, self._device.create_bind_group(layout=layout, entries=entries), launch

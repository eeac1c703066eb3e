"""Measures how fast the `cpu` device's own threads can read memory, with a kernel that does nothing else."""

import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kilnlm.devices.cpu import CpuDevice
from kilnlm.plan import STATE
from kilnlm_compile.graph import Kernel
from kilnlm_compile.targets.cpu import build_library, instruction_set_here

# Far more than any cache holds.
BYTES, GROUP_WORDS = 2**30, 2**20
GROUPS = BYTES // (4 * GROUP_WORDS)
BINDINGS = "data", "out", STATE
LINE = 16
ROUNDS = 5


@dataclass(frozen=True)
class Read:
    """A core fetches more at once from several places than from one, and how many is best depends on the core."""

    streams: int
    name, grid = "read", (GROUPS, 1)

    def emit(self, k):
        data, length = k.memory("data", "int32"), GROUP_WORDS // self.streams
        totals = [k.cell(data.load(0, LINE)) for _ in range(self.streams)]
        with k.loop(length // LINE) as line:
            for index, total in enumerate(totals):
                total.value ^= data.load(k.group * GROUP_WORDS + index * length + line * LINE, LINE)
        for index, total in enumerate(totals):
            k.memory("out", "int32").store((k.group * self.streams + index) * LINE, total.value)


def read_bandwidth(threads):
    """Bytes a second: the best of all tries, as it is a limit."""
    kernels = {f"read_{streams}": Kernel(Read(streams), BINDINGS) for streams in (1, 2, 4, 8)}
    library, code, _ = build_library(kernels, *instruction_set_here())
    buffers = {name: {"bytes": 2**20, "tensors": []} for name in BINDINGS} | {"data": {"tensors": ["data"]}}
    data, state = np.ones(BYTES + 4096, np.uint8), np.zeros(1, np.int32)
    data = data[-data.ctypes.data % 4096 :]
    launches = [{"kernel": name, "buffers": BINDINGS, "groups": GROUPS, "rows_per_group": 1} for name in kernels]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, Path(library["file"]).name)).write_bytes(code)
        with closing(CpuDevice({"buffers": buffers, "stages": {}}, lambda _: data, path, threads)) as device:
            return BYTES / min(device.run(state, [launch], 1) for launch in launches * ROUNDS)

"""Devices, and the choice among them."""

import sys
from pathlib import Path

from kilnlm.artifact import Artifact
from kilnlm.devices.base import Device
from kilnlm.errors import KilnError
from kilnlm.plan import Plan

DEVICES = ("auto", "cpu", "webgpu")
MAX_THREADS = 256
SPARE_FILES = 128
# The standard drivers, then NVIDIA's, Tegra's, WSL's, Arm's and Qualcomm's.
GPU_NODES = ("dri", "nvidia", "nvhost", "dxg", "mali", "kgsl")


def open_device(artifact: Artifact, name: str, threads: int | None) -> tuple[Device, Plan]:
    if name not in DEVICES:
        raise KilnError(f"There is no device {name!r}. The devices are {', '.join(DEVICES)}.")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise KilnError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
    if name == "auto":
        name = _best_device(artifact)
    plan = artifact.plan(name)
    if name == "cpu":
        from kilnlm.devices.cpu import CpuDevice, choose_library

        _allow_open_files(len(artifact.manifest["files"]))
        return CpuDevice(plan, artifact.tensor, artifact.folder / choose_library(plan)["file"], threads), plan
    from kilnlm.devices.webgpu import WebGpuDevice

    return WebGpuDevice(plan, artifact.tensor), plan


def _allow_open_files(count: int) -> None:
    """Each mapped shard holds a descriptor, and a large model has more shards than the usual limit allows."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = len(list(Path("/dev/fd").iterdir())) + count + SPARE_FILES
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _best_device(artifact: Artifact) -> str:
    """A real GPU, then the CPU, then a software adapter."""
    from kilnlm.devices.cpu import choose_library

    targets = artifact.manifest["targets"]
    if "webgpu" not in targets:
        return "cpu"
    if "cpu" not in targets or (may_have_gpu() and _adapter_kind() == "hardware"):
        return "webgpu"
    try:
        choose_library(artifact.plan("cpu"))
    except KilnError:
        if _adapter_kind() == "software":
            return "webgpu"
        raise
    return "cpu"


def may_have_gpu() -> bool:
    """Asking the drivers takes most of a second, which a Linux machine with no GPU can be spared."""
    return sys.platform != "linux" or any(node.name.startswith(GPU_NODES) for node in Path("/dev").iterdir())


def _adapter_kind() -> str | None:
    from kilnlm.devices.webgpu import find_adapter, is_software

    adapter = find_adapter()
    return adapter and ("software" if is_software(adapter) else "hardware")

"""Devices, and the choice among them."""

from kilnlm.artifact import Artifact
from kilnlm.devices.base import Device
from kilnlm.errors import KilnError
from kilnlm.plan import Plan

DEVICES = ("auto", "cpu", "webgpu")
MAX_THREADS = 256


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

        return CpuDevice(plan, artifact.tensor, artifact.folder / choose_library(plan)["file"], threads), plan
    from kilnlm.devices.webgpu import WebGpuDevice

    return WebGpuDevice(plan, artifact.tensor), plan


def _best_device(artifact: Artifact) -> str:
    """A real GPU, then the CPU, then a software adapter."""
    from kilnlm.devices.cpu import choose_library

    if "webgpu" not in artifact.manifest["targets"]:
        return "cpu"
    from kilnlm.devices.webgpu import find_adapter, is_software

    adapter = find_adapter()
    if "cpu" not in artifact.manifest["targets"] or (adapter and not is_software(adapter)):
        return "webgpu"
    try:
        choose_library(artifact.plan("cpu"))
    except KilnError:
        if adapter:
            return "webgpu"
        raise
    return "cpu"

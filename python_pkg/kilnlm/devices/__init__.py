"""Devices, and the choice among them."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from kilnlm.artifact import Artifact
from kilnlm.devices.base import Device, NoDeviceError
from kilnlm.errors import KilnError
from kilnlm.kv_cache import enlarge_cache
from kilnlm.plan import Plan

# Best first.
WGSL_DEVICES = ("metal", "vulkan", "webgpu")
DEVICES = ("auto", "cpu", "cuda", *WGSL_DEVICES)
MAX_THREADS = 256
MAX_CACHE_MB = 10**7
SPARE_FILES = 128
# The standard drivers, then NVIDIA's, Tegra's, WSL's, Arm's and Qualcomm's.
GPU_NODES = ("dri", "nvidia", "nvhost", "dxg", "mali", "kgsl")


def open_device(
    artifact: Artifact, name: str, threads: int | None, portable: bool = False, cache_mb: float | None = None
) -> tuple[Device, Plan]:
    if name not in DEVICES:
        raise KilnError(f"There is no device {name!r}. The devices are {', '.join(DEVICES)}.")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise KilnError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
    if cache_mb is not None and (type(cache_mb) not in (int, float) or not 0 <= cache_mb <= MAX_CACHE_MB):
        raise KilnError(f"cache_mb must be a number from 0 to {MAX_CACHE_MB:,}, not {cache_mb!r}.")
    if name != "auto":
        return _open(artifact, name, threads, portable, cache_mb)
    failures: dict[str, KilnError] = {}
    for candidate in _candidates(artifact):
        try:
            opened = _open(artifact, candidate, threads, portable, cache_mb)
        except KilnError as error:
            failures[candidate] = error
            continue
        _warn_of(failures.values(), candidate)
        return opened
    reasons = " ".join(dict.fromkeys(map(str, failures.values())))
    raise KilnError(reasons or f"{artifact.folder} has no target that this kilnlm can run.")


def _warn_of(failures: Iterable[KilnError], chosen: str) -> None:
    for failure in failures:
        if not isinstance(failure, NoDeviceError):
            import logging

            logging.getLogger("kilnlm").warning("Using %s. %s", chosen, failure)


def _open(
    artifact: Artifact, name: str, threads: int | None, portable: bool, cache_mb: float | None
) -> tuple[Device, Plan]:
    plan = artifact.plan(name)
    if cache_mb:
        enlarge_cache(plan, cache_mb)
    if name == "cpu":
        from kilnlm.devices.cpu import CpuDevice, choose_library

        _allow_open_files(len(artifact.manifest["files"]))
        return CpuDevice(plan, artifact.tensor, artifact.folder / choose_library(plan)["file"], threads), plan
    if portable:
        # Its programs hold the portable variants already.
        plan.pop("choices", None)
    if name == "cuda":
        from kilnlm.devices.cuda import CudaDevice

        return CudaDevice(plan, artifact.tensor), plan
    from kilnlm.devices.webgpu import WebGpuDevice

    return WebGpuDevice(plan, artifact.tensor, name), plan


def _allow_open_files(count: int) -> None:
    """Each mapped shard holds a descriptor, and a large model has more shards than the usual limit allows."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = len(list(Path("/dev/fd").iterdir())) + count + SPARE_FILES
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _candidates(artifact: Artifact) -> Iterator[str]:
    """Real GPUs, then the CPU, then software adapters. No driver is asked until its turn comes."""
    targets = artifact.manifest["targets"]
    if "cuda" in targets:
        yield "cuda"
    later = []
    for name in (name for name in WGSL_DEVICES if name in targets):
        if may_have_gpu() and _has_hardware(name):
            yield name
        else:
            later.append(name)
    if "cpu" in targets:
        yield "cpu"
    yield from later


def may_have_gpu() -> bool:
    """Asking the drivers takes most of a second, which a Linux machine with no GPU can be spared."""
    return sys.platform != "linux" or any(node.name.startswith(GPU_NODES) for node in Path("/dev").iterdir())


def _has_hardware(name: str) -> bool:
    from kilnlm.devices.adapters import find_adapter, is_software

    adapter = find_adapter(name)
    return adapter is not None and not is_software(adapter)

"""Finds the GPU, and turns the driver's status codes into errors."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver

from kilnlm.devices.base import NoDeviceError
from kilnlm.errors import KilnError

# What NVRTC 13 compiles for, and the first driver that loads its output.
OLDEST_ARCHITECTURE = 75
OLDEST_DRIVER = 13000


class OutOfMemoryError(KilnError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """Every binding returns its status first, and then any outputs."""
    status, *outputs = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("The GPU has run out of memory.")
    if status:
        raise KilnError(f"The CUDA driver failed: {status.name}.")
    return outputs[0] if len(outputs) == 1 else outputs


@dataclass(frozen=True)
class Card:
    handle: Any
    name: str
    architecture: int
    driver: str


def find_card() -> Card:
    """The first that `CUDA_VISIBLE_DEVICES` leaves."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise NoDeviceError("No NVIDIA driver was found. Install one, or use another device.") from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise NoDeviceError("The NVIDIA driver found no GPU.")
    checked((status,))
    version = checked(driver.cuDriverGetVersion())
    release = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version < OLDEST_DRIVER:
        raise KilnError(f"The NVIDIA driver is for {release}. Update it to 580 or later, or use the vulkan device.")
    handle, attributes = checked(driver.cuDeviceGet(0)), driver.CUdevice_attribute
    name = checked(driver.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
    major = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle))
    minor = checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle))
    if 10 * major + minor < OLDEST_ARCHITECTURE:
        raise KilnError(f"{name} has compute capability {major}.{minor}, and cuda needs 7.5. Use the vulkan device.")
    return Card(handle, name, 10 * major + minor, release)

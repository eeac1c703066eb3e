"""The `cuda` device. It needs NVIDIA's driver and the `cuda` extra, but no toolkit."""

from kilnlm.devices.base import NoDeviceError

try:
    from kilnlm.devices.cuda.device import CudaDevice
except ModuleNotFoundError as error:
    raise NoDeviceError('The cuda device needs an extra: pip install "kilnlm[cuda]".') from error

__all__ = ["CudaDevice"]

"""Raw memory without NumPy, whose import would be a third of a small model's start, and a tenth of its memory."""

import ctypes
import mmap
import sys

_BUFFER_FIELDS = 11


def zeros(size: int) -> memoryview:
    """Page-aligned, and backed by memory only once it is touched: a cache costs what the conversation uses."""
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def address_of(data: memoryview) -> int:
    """Valid for as long as the view lives. `ctypes` itself gives no address of what is read-only."""
    py_buffer = (ctypes.c_size_t * _BUFFER_FIELDS)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), py_buffer, 0)
    address: int = py_buffer[0]
    ctypes.pythonapi.PyBuffer_Release(py_buffer)
    return address


def release_freed() -> None:
    """Unless it is asked, glibc keeps what was freed in the middle of its heap."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)

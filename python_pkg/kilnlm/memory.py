"""Raw memory without NumPy, whose import would be a third of a small model's start, and a tenth of its memory."""

import ctypes
import mmap
import sys
from functools import cache

_BUFFER_FIELDS = 11
_MADV_POPULATE_READ = 22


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


def map_in(data: memoryview) -> None:
    """Enter a mapped file's pages in the page table at once. Linux can from 5.14; elsewhere each waits for its read."""
    if sys.platform == "linux":
        page, offset = divmod(address_of(data), mmap.PAGESIZE)
        start, size = ctypes.c_size_t(page * mmap.PAGESIZE), ctypes.c_size_t(offset + data.nbytes)
        _libc().madvise(start, size, _MADV_POPULATE_READ)


def release_freed() -> None:
    """Unless it is asked, glibc keeps what was freed in the middle of its heap."""
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

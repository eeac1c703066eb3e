"""What the readers of tensor files have in common."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from kilnlm_compile.checkpoint import Loader, StoredTensor
from kilnlm_compile.readers.files import reading

NUMPY_TYPES: dict[str, DTypeLike] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


def raw_rows(
    path: Path, offset: int, dtype: DTypeLike, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> Loader:
    """Reads an array that a file holds as plain bytes. NumPy checks that all of it lies inside the file."""

    def view() -> NDArray[Any]:
        # Mapped pages count as the process's memory until the file is closed, so each read maps it anew.
        with reading(path, ValueError, TypeError, OverflowError):
            return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)

    view()
    return lambda start, stop: view()[start:stop].copy()


def by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if tensor.name in found:
            raise tensor.error(f"is also in {found[tensor.name].path.name}")
        found[tensor.name] = tensor
    return found

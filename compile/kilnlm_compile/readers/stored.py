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
NESTING = "language_model."
VISION = "vision_tower.", "multi_modal_projector."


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
    return distinct((tensor.name, tensor) for tensor in tensors)


def distinct(named: Iterable[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """Refuses two tensors that would go by one name."""
    found: dict[str, StoredTensor] = {}
    for name, tensor in named:
        if first := found.get(name):
            raise tensor.error(f"is also in {first.path.name}" + f", as {first.name}" * (first.name != tensor.name))
        found[name] = tensor
    return found


def text_model(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Beside a vision model it lies under `language_model`, which releases of transformers put in different places."""
    if not any(NESTING in name for name in tensors):
        return tensors
    kept = (name for name in tensors if not name.removeprefix("model.").startswith(VISION))
    return distinct((name.replace(NESTING, ""), tensors[name]) for name in kept)

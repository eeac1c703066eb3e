"""Reads rows of a checkpoint's tensors from safetensors files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Importing it teaches NumPy bfloat16.)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kilnlm.errors import KilnError
from kilnlm_compile.formats import MAX_HALF

DTYPES = ("BF16", "F16", "F32")
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        # Mapped pages count as the process's memory until the file is closed, so each read opens it anew.
        with _open(self.path) as file:
            values: NDArray[np.float32] = file.get_slice(self.name)[start:stop].astype(np.float32, copy=False)
        peak = np.maximum(values.max(), -values.min())
        if not np.isfinite(peak):
            raise self.error("holds NaN or infinity")
        if peak > MAX_HALF:
            raise self.error(f"holds a value of size {peak:g}, which overflows f16")
        return values

    def error(self, problem: str) -> KilnError:
        return KilnError(f"{self.path}: tensor {self.name} {problem}.")


class Checkpoint:
    """Hands out tensors by name, and remembers which were asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        self._taken: set[str] = set()
        self._where = files[0] if len(files) == 1 else files[0].parent
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    tensor = StoredTensor(path, name, view.get_dtype(), tuple(view.get_shape()))
                    if name in self._tensors:
                        raise tensor.error(f"is also in {self._tensors[name].path.name}")
                    self._tensors[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._tensors:
            raise KilnError(f"{self._where}: tensor {name} is missing.")
        tensor = self._tensors[name]
        if tensor.dtype not in DTYPES:
            raise tensor.error(f"is {tensor.dtype}, and kilnlm reads {', '.join(DTYPES)}")
        if tensor.shape != shape:
            raise tensor.error(f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self._taken.add(name)
        return tensor

    def untaken(self) -> list[StoredTensor]:
        return [tensor for name, tensor in self._tensors.items() if name not in self._taken]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise KilnError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise KilnError(f"{path} is cut off or damaged ({error}). Download it again.") from error
    except OSError as error:
        raise KilnError(f"Cannot read {path}: {error}.") from error

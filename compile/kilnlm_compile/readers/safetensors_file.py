"""The tensors of a safetensors file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Importing it teaches NumPy bfloat16.)
from safetensors import SafetensorError, safe_open

from kilnlm_compile.checkpoint import StoredTensor
from kilnlm_compile.readers.files import reading


def read_safetensors(path: Path) -> list[StoredTensor]:
    def load(name: str, start: int, stop: int) -> Any:
        # Closing the file gives its mapped pages back.
        with _open(path) as file:
            return file.get_slice(name)[start:stop]

    with _open(path) as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return [
            StoredTensor(path, name, view.get_dtype(), tuple(view.get_shape()), partial(load, name))
            for name, view in views.items()
        ]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with reading(path, SafetensorError), safe_open(path, "numpy") as file:
        yield file

"""A checkpoint's tensors under transformers' names, read a few rows at a time, whatever the format of their files."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.errors import KilnError
from kilnlm_compile.formats import MAX_HALF, Format

DTYPES = ("BF16", "F16", "F32")

Loader = Callable[[int, int], NDArray[Any]]
"""Gives the rows from a start to a stop."""


@dataclass(frozen=True)
class Codes:
    """A matrix that is stored in one of kilnlm's formats: signed codes, and a scale for each group of them."""

    format: Format
    codes: "StoredTensor"
    scales: "StoredTensor"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    """As its file has it."""
    dtype: str
    shape: tuple[int, ...]
    load: Loader
    coded: Codes | None = None

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        # Whatever a loader's arithmetic makes of bad numbers is reported below.
        with np.errstate(all="ignore"):
            values = self.load(start, stop).astype(np.float32, copy=False)
        peak = np.maximum(values.max(), -values.min())
        if not np.isfinite(peak):
            raise self.error("holds NaN or infinity")
        if peak > MAX_HALF:
            raise self.error(f"holds a value of size {peak:g}, which overflows f16")
        return values

    def whole(self) -> NDArray[np.float32]:
        return self.read(0, self.shape[0])

    def select(self, rows: NDArray[np.intp]) -> "StoredTensor":
        """These rows, in this order."""

        def load(start: int, stop: int) -> NDArray[Any]:
            wanted = rows[start:stop]
            first = int(wanted.min())
            return self.load(first, wanted.max() + 1)[wanted - first]

        coded = self.coded and Codes(self.coded.format, self.coded.codes.select(rows), self.coded.scales.select(rows))
        return replace(self, shape=(len(rows), *self.shape[1:]), load=load, coded=coded)

    def split(self, counts: Iterable[int]) -> list["StoredTensor"]:
        """Into runs of rows of these sizes."""
        return [self.select(np.arange(*ends)) for ends in pairwise(accumulate(counts, initial=0))]

    def plus(self, addend: Loader) -> "StoredTensor":
        return replace(self, load=lambda start, stop: self.read(start, stop) + addend(start, stop), coded=None)

    def expect(self, shape: tuple[int, ...], described_by: str) -> "StoredTensor":
        if self.dtype not in DTYPES:
            raise self.error(f"is {self.dtype}, and kilnlm reads {', '.join(DTYPES)}")
        if self.shape != shape:
            raise self.error(f"has shape {list(self.shape)}, but {described_by} implies {list(shape)}")
        return self

    def error(self, problem: str) -> KilnError:
        return KilnError(f"{self.path}: tensor {self.name} {problem}.")


class Checkpoint:
    """Hands out tensors by name, and remembers which were asked for."""

    def __init__(self, tensors: Mapping[str, StoredTensor], where: Path, described_by: str) -> None:
        self.tensors, self.where, self.described_by = tensors, where, described_by
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self.tensors:
            raise KilnError(f"{self.where}: tensor {name} is missing.")
        self._taken.add(name)
        return self.tensors[name].expect(shape, self.described_by)

    def untaken(self) -> list[StoredTensor]:
        return [tensor for name, tensor in self.tensors.items() if name not in self._taken]

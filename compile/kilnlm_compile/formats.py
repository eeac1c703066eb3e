"""Weight formats and their tiled layout, which docs/artifact.md describes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

GROUP = 32
TILE = 16
ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Format:
    name: str
    bits: int

    @property
    def scaled(self) -> bool:
        return self.bits < 16

    @property
    def row_words(self) -> int:
        """Words that hold one row's codes in one block."""
        return GROUP * self.bits // 32

    @property
    def scales_at(self) -> int:
        return TILE * self.row_words

    @property
    def block_words(self) -> int:
        return self.scales_at + (TILE // 2 if self.scaled else 0)

    def size(self, rows: int, columns: int) -> int:
        """Bytes that a matrix takes, padding included."""
        return padded(rows) // TILE * (columns // GROUP) * self.block_words * 4


Q4, Q8, F16 = Format("q4", 4), Format("q8", 8), Format("f16", 16)
FORMATS = {format.name: format for format in (Q4, Q8, F16)}


@dataclass(frozen=True)
class Quantized:
    """A matrix as `codes * scales`: signed codes `[row, group, 32]` and f16 scales `[row, group]`.

    For `f16` the codes are the values, and there are no scales.
    """

    format: Format
    codes: NDArray[np.int8] | NDArray[np.float16]
    scales: NDArray[np.float16] | None

    def values(self) -> NDArray[np.float32]:
        values = self.codes.astype(np.float32)
        if self.scales is not None:
            values *= self.scales[..., None]
        return values.reshape(len(values), -1)

    def pack(self) -> NDArray[np.uint32]:
        """The stored form, `[tile, group, word]`."""
        rows, groups, _ = self.codes.shape
        padding = ((0, padded(rows) - rows), (0, 0))
        codes = np.pad(self.codes, (*padding, (0, 0)))
        if self.format == Q4:
            nibbles = (codes + 8).astype(np.uint8)
            codes = nibbles[..., : GROUP // 2] | nibbles[..., GROUP // 2 :] << 4
        words = codes.view(np.uint32).reshape(-1, TILE, groups, self.format.row_words)
        blocks = words.transpose(0, 2, 3, 1).reshape(len(words), groups, -1)
        if self.scales is None:
            return np.ascontiguousarray(blocks)
        scales = np.pad(self.scales, padding).reshape(-1, TILE, groups).transpose(0, 2, 1)
        return np.concatenate([blocks, np.ascontiguousarray(scales).view(np.uint32)], axis=2)


def padded(rows: int) -> int:
    return -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE

"""Weight formats and their tiled layout, which docs/artifact.md describes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

GROUP = 32
# Runs of four columns in a group.
CHUNKS = GROUP // 4
TILE = 16
ROW_MULTIPLE = 64
# Sylvester's, unscaled, as the kernels apply it to a group.
HADAMARD = (-1.0) ** np.bitwise_count(np.arange(GROUP)[:, None] & np.arange(GROUP))
MAX_HALF = float(np.finfo(np.float16).max)


class Plane(NamedTuple):
    width: int
    low_bit: int
    """Also the plane's first word, since a row has one word for each bit of its codes."""


@dataclass(frozen=True)
class Format:
    name: str
    bits: int

    @property
    def scaled(self) -> bool:
        return self.bits < 16

    @property
    def zero(self) -> int:
        """The stored code that stands for zero."""
        return 1 << self.bits - 1

    @property
    def planes(self) -> list[Plane]:
        """A code's bits are stored in planes whose widths are powers of two, the widest and lowest first."""
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return [Plane(width, sum(widths[:index])) for index, width in enumerate(widths)]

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


Q3, Q4, Q5, Q6, Q8 = (Format(f"q{bits}", bits) for bits in (3, 4, 5, 6, 8))
F16 = Format("f16", 16)
FORMATS = {format.name: format for format in (Q3, Q4, Q8, F16)}
"""Those that a user asks for. The others serve for single matrices."""


@dataclass(frozen=True)
class Quantized:
    """A matrix as `codes * scales`: signed codes `[row, group, 32]` and f16 scales `[row, group]`.

    For `f16` the codes are the values, and there are no scales.
    """

    format: Format
    codes: NDArray[np.int8] | NDArray[np.float16]
    scales: NDArray[np.float16] | None

    @classmethod
    def unpack(cls, format: Format, blocks: NDArray[np.uint32]) -> "Quantized":
        """The inverse of `pack`, with any rows of padding."""
        tiles, groups, _ = blocks.shape
        by_row = blocks[..., : format.scales_at].reshape(tiles, groups, -1, TILE).transpose(0, 3, 1, 2)
        words = np.ascontiguousarray(by_row).reshape(tiles * TILE, groups, -1)
        if not format.scaled:
            return cls(format, words.view(np.float16), None)
        stored = np.bitwise_or.reduce([_unpack_plane(words.view(np.uint8), plane) for plane in format.planes])
        scales = np.ascontiguousarray(blocks[..., format.scales_at :]).view(np.float16).transpose(0, 2, 1)
        return cls(format, (stored - np.uint8(format.zero)).view(np.int8), scales.reshape(tiles * TILE, groups))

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
        if self.format.scaled:
            stored = codes.view(np.uint8) + np.uint8(self.format.zero)
            codes = np.concatenate([_pack_plane(stored, plane) for plane in self.format.planes], axis=2)
        words = codes.view(np.uint32).reshape(-1, TILE, groups, self.format.row_words)
        blocks = words.transpose(0, 2, 3, 1).reshape(len(words), groups, -1)
        if self.scales is None:
            return np.ascontiguousarray(blocks)
        scales = np.pad(self.scales, padding).reshape(-1, TILE, groups).transpose(0, 2, 1)
        return np.concatenate([blocks, np.ascontiguousarray(scales).view(np.uint32)], axis=2)


def _pack_plane(codes: NDArray[np.uint8], plane: Plane) -> NDArray[np.uint8]:
    layers = np.split(codes >> plane.low_bit & (1 << plane.width) - 1, 8 // plane.width, axis=2)
    packed: NDArray[np.uint8] = np.bitwise_or.reduce([bits << at * plane.width for at, bits in enumerate(layers)])
    return packed


def _unpack_plane(row_bytes: NDArray[np.uint8], plane: Plane) -> NDArray[np.uint8]:
    packed = row_bytes[..., 4 * plane.low_bit : 4 * (plane.low_bit + plane.width)]
    layers = [packed >> at & (1 << plane.width) - 1 for at in range(0, 8, plane.width)]
    return (np.concatenate(layers, axis=2) << plane.low_bit).astype(np.uint8)


def padded(rows: int) -> int:
    return -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE

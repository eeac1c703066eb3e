"""Groups tensors into safetensors files. The library's own writer cannot align them for mapping."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.artifact import MAX_FILE_BYTES, TENSOR_ALIGNMENT

LENGTH_BYTES = 8
DTYPE_NAMES = {"float32": "F32", "uint32": "U32"}


class Tensor(NamedTuple):
    """Safetensors allows no gaps, so each tensor's size must itself be a multiple of the alignment."""

    name: str
    values: NDArray[np.float32] | NDArray[np.uint32]


def fill_shards(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    shard: list[Tensor] = []
    for tensor in tensors:
        grown = [*shard, tensor]
        if shard and len(shard_header(grown)) + sum(values.nbytes for _, values in grown) > MAX_FILE_BYTES:
            yield shard
            grown = [tensor]
        shard = grown
    yield shard


def shard_header(shard: list[Tensor]) -> bytes:
    """All that comes before the first tensor, padded with spaces as the format allows."""
    entries, offset = {}, 0
    for name, values in shard:
        span = [offset, offset + values.nbytes]
        entries[name] = {"dtype": DTYPE_NAMES[values.dtype.name], "shape": values.shape, "data_offsets": span}
        offset += values.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % TENSOR_ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text

"""The tensors of a TVM tensor cache, which is how MLC LLM stores weights."""

from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from kilnlm.errors import KilnError
from kilnlm.jsonfile import read_json
from kilnlm_compile.checkpoint import Codes, StoredTensor
from kilnlm_compile.formats import GROUP, Q4
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.stored import NUMPY_TYPES, by_name, raw_rows

# The second is its older name.
INDEX_FILES = ("tensor-cache.json", "ndarray-cache.json")
DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "uint32": "U32"}
CODES, SCALES = ".q_weight", ".q_scale"
CODES_PER_WORD = 8
# A weight is `(code - 7) * scale`.
ZERO = 7


class _Record(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    format: str
    byteOffset: int


class _Shard(TypedDict):
    dataPath: str
    records: list[_Record]


class _Index(TypedDict):
    records: list[_Shard]


def read_cache(files: Files) -> dict[str, StoredTensor]:
    """Each pair of codes and scales comes as one `weight`."""
    index = files.first(*INDEX_FILES)
    if index is None:
        raise KilnError(f"{files} has no {' or '.join(INDEX_FILES)}, so its weights were not converted.")
    shards: list[_Shard] = read_json(files.fetch(index)[0], _Index)["records"]
    files.fetch_listed((shard["dataPath"] for shard in shards), index)
    tensors = by_name(_stored(files.folder / shard["dataPath"], each) for shard in shards for each in shard["records"])
    for module in [name.removesuffix(CODES) for name in tensors if name.endswith(CODES)]:
        words = tensors.pop(module + CODES)
        if module + SCALES not in tensors:
            raise words.error(f"lacks its {module}{SCALES}")
        tensors[f"{module}.weight"] = _quantized(words, tensors.pop(module + SCALES))
    return tensors


def _stored(path: Path, record: _Record) -> StoredTensor:
    name, shape, dtype = record["name"], tuple(record["shape"]), DTYPES.get(record["dtype"])
    if dtype is None or record["format"] not in ("raw", "f32-to-bf16"):
        raise KilnError(
            f"{path}: tensor {name} is {record['dtype']} as {record['format']}, which kilnlm does not read."
        )
    if dtype == "F32" and record["format"] == "f32-to-bf16":
        dtype = "BF16"
    rows = raw_rows(path, record["byteOffset"], NUMPY_TYPES.get(dtype, np.uint32), shape)
    return StoredTensor(path, name, dtype, shape, rows)


def _quantized(words: StoredTensor, scales: StoredTensor) -> StoredTensor:
    if words.dtype != "U32" or len(words.shape) != 2:
        raise words.error("should be a matrix of uint32")
    shape = words.shape[0], words.shape[1] * CODES_PER_WORD
    scales.expect((shape[0], -(-shape[1] // GROUP)), words.name)

    # MLC's codes stand for -7 to 8 and kilnlm's for -8 to 7, so codes and scales both change sign.
    def codes(start: int, stop: int) -> NDArray[Any]:
        pairs = words.load(start, stop).view(np.uint8)
        return ZERO - np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(stop - start, -1).view(np.int8)

    def steps(start: int, stop: int) -> NDArray[Any]:
        return -scales.read(start, stop)

    def values(start: int, stop: int) -> NDArray[Any]:
        return np.asarray(codes(start, stop) * steps(start, stop).repeat(GROUP, axis=1))

    coded = Codes(
        Q4,
        StoredTensor(words.path, words.name, "I8", shape, codes),
        StoredTensor(scales.path, scales.name, "F32", scales.shape, steps),
    )
    return StoredTensor(words.path, words.name, "F32", shape, values, coded)

"""The metadata and tensors of one GGUF file."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, dequantize
from numpy.typing import DTypeLike, NDArray

from kilnlm.errors import KilnError
from kilnlm_compile.checkpoint import Codes, StoredTensor
from kilnlm_compile.formats import GROUP, Q4, Q8
from kilnlm_compile.readers.files import Files, reading
from kilnlm_compile.readers.stored import raw_rows

# Types whose blocks are an f16 scale and 32 codes, as kilnlm's are.
EXACT_FORMATS = {GGMLQuantizationType.Q4_0: Q4, GGMLQuantizationType.Q8_0: Q8}
SCALE_BYTES = 2
# The largest vocabularies of the supported families take about half of this.
HEADER_BYTES = 2**24
MAGIC = b"GGUF"
# A damaged array length would otherwise turn all of the weights into metadata. Large vocabularies take about a million.
MAX_HEADER_FIELDS = 4_000_000


@dataclass(frozen=True)
class Entry:
    """Where a tensor is."""

    file: str
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int
    size: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]
    size: int


def is_gguf(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(files: Files, name: str) -> Header:
    """A file on the hub is not downloaded for this, unless its header is unusually long."""
    if not (files.folder / name).exists() and files.sizes[name] > HEADER_BYTES:
        with tempfile.TemporaryDirectory() as folder:
            # The reader wants a file of the true length, but looks only at its header. The rest is a hole.
            stand_in = Path(folder, "header")
            with stand_in.open("wb") as file:
                file.write(files.peek(name, 0, HEADER_BYTES))
                file.truncate(files.sizes[name])
            with suppress(KilnError):
                header = _parse(stand_in, name)
                if header.size <= HEADER_BYTES:
                    return header
    return _parse(files.fetch(name)[0], name)


def read_vector(files: Files, entry: Entry) -> list[float]:
    """A small tensor that belongs with the config, for which the file is not downloaded either."""
    path = files.folder / entry.file
    if entry.type != GGMLQuantizationType.F32 or len(entry.shape) != 1:
        raise KilnError(f"{path}: tensor {entry.name} should be a vector of F32.")
    if path.exists():
        return [*map(float, stored_tensor(path, entry).whole())]
    return [*map(float, np.frombuffer(files.peek(entry.file, entry.offset, entry.offset + entry.size), np.float32))]


def stored_tensor(path: Path, entry: Entry) -> StoredTensor:
    block_weights, block_bytes = GGML_QUANT_SIZES[entry.type]
    try:
        dequantize(np.zeros(block_bytes, np.uint8), entry.type)
    except NotImplementedError as error:
        raise KilnError(f"{path}: tensor {entry.name} is {entry.type.name}, which kilnlm does not read.") from error
    *rows, columns = entry.shape
    if not rows:
        vector = raw_rows(path, entry.offset, np.uint8, (entry.size,))
        return StoredTensor(
            path, entry.name, "F32", entry.shape, lambda at, to: dequantize(vector(0, entry.size), entry.type)[at:to]
        )
    blocks = raw_rows(path, entry.offset, np.uint8, (*rows, columns // block_weights, block_bytes))

    def values(start: int, stop: int) -> NDArray[Any]:
        return dequantize(blocks(start, stop).reshape(stop - start, -1), entry.type)

    def codes(start: int, stop: int) -> NDArray[Any]:
        stored = blocks(start, stop)[..., SCALE_BYTES:]
        if entry.type == GGMLQuantizationType.Q4_0:
            # The low halves of a block's bytes come first, then the high halves.
            stored = np.concatenate([stored & 15, stored >> 4], axis=-1) - np.uint8(Q4.zero)
        return stored.view(np.int8).reshape(stop - start, -1)

    def scales(start: int, stop: int) -> NDArray[Any]:
        return blocks(start, stop)[..., :SCALE_BYTES].view(np.float16)[..., 0]

    coded = None
    if entry.type in EXACT_FORMATS:
        coded = Codes(
            EXACT_FORMATS[entry.type],
            StoredTensor(path, entry.name, "I8", entry.shape, codes),
            StoredTensor(path, entry.name, "F16", (*rows, columns // GROUP), scales),
        )
    return StoredTensor(path, entry.name, "F32", entry.shape, values, coded)


class _Reader(GGUFReader):
    _reads = 0

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Literal["I", "S", "<"] | None = None
    ) -> NDArray[Any]:
        """The original is far slower on a vocabulary's many strings, and reads on past the end of a cut file."""
        self._reads += 1
        if self._reads > MAX_HEADER_FIELDS:
            raise ValueError(f"its header has over {MAX_HEADER_FIELDS:,} fields")
        if self.byte_order == "S":
            raise KilnError(f"{self.data.filename} is big-endian, which kilnlm does not read.")
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def _parse(path: Path, name: str) -> Header:
    with reading(path, ValueError, KeyError, IndexError, OverflowError, RecursionError):
        if not is_gguf(path):
            raise KilnError(f"{path} is not a GGUF file.")
        reader = _Reader(path)
        entries = [
            Entry(name, each.name, each.tensor_type, tuple(each.shape[::-1].tolist()), each.data_offset, each.n_bytes)
            for each in reader.tensors
        ]
        for entry in entries:
            if not entry.shape or not entry.size:
                raise ValueError(f"tensor {entry.name} has shape {list(entry.shape)}")
        return Header({key: _value(field) for key, field in reader.fields.items()}, entries, reader.data_offset)


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.FLOAT32]:
        # The shortest decimal that rounds to it is what the config said: 1e-05, not 9.999999747378752e-06.
        return float(str(field.parts[-1][0]))
    return field.contents()

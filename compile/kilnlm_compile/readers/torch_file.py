"""The tensors of a file that `torch.save` wrote, read without PyTorch.

Such a file is a pickle, which may name any function to call. Here the few names that describe tensors get stand-ins
that only record their arguments, and any other name ends the reading. Nothing is imported.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from kilnlm.errors import KilnError
from kilnlm_compile.checkpoint import StoredTensor
from kilnlm_compile.readers.files import reading
from kilnlm_compile.readers.stored import NUMPY_TYPES, raw_rows

# The pickle holds names and shapes, about 100 bytes a tensor. The values come after it.
MAX_PICKLE_BYTES = 2**24
# A tensor takes up to eight.
MAX_TUPLES = 20_000
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
ZIP_MAGIC = b"PK\3\4"
# A zip entry's header ends with the lengths of the name and the padding that follow it.
ZIP_HEADER = struct.Struct("<26xHH")


class _Element(NamedTuple):
    dtype: str
    size: int


class _Storage(NamedTuple):
    element: _Element
    key: str
    length: int


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Extents = dict[str, range]
"""Where in the file each storage's bytes are."""

ELEMENTS = {
    "BFloat16Storage": _Element("BF16", 2),
    "HalfStorage": _Element("F16", 2),
    "FloatStorage": _Element("F32", 4),
    "DoubleStorage": _Element("F64", 8),
    "LongStorage": _Element("I64", 8),
    "IntStorage": _Element("I32", 4),
    "ShortStorage": _Element("I16", 2),
    "CharStorage": _Element("I8", 1),
    "ByteStorage": _Element("U8", 1),
    "BoolStorage": _Element("BOOL", 1),
}


def read_torch(path: Path) -> list[StoredTensor]:
    # The pickle module documents that bad input may raise nearly anything.
    with reading(path, Exception), path.open("rb") as file:
        zipped = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        file.seek(0)
        state, extents = _read_zip(path, file) if zipped else _read_legacy(path, file)
        if not isinstance(state, dict) or not all(isinstance(view, _View) for view in state.values()):
            raise KilnError(f"{path} holds something other than tensors by name. Save only the model's state_dict().")
        return [_tensor(path, str(name), view, extents[view.storage.key]) for name, view in state.items()]


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        _check_size(path, file)
        super().__init__(file)
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return self._view
            case "torch._utils", "_rebuild_parameter":
                return lambda view, _requires_grad, _hooks: view
            case "torch", _ if name in ELEMENTS:
                return ELEMENTS[name]
        raise KilnError(f"{self.path} asks for {module}.{name}. kilnlm reads only plain tensors, and runs no code.")

    def persistent_load(self, record: Any) -> _Storage:
        _, element, key, _device, length, *window = record
        if any(window):
            raise ValueError("a storage is a view of another")
        return self.storages.setdefault(key, _Storage(element, key, length))

    def _view(self, storage: _Storage, start: int, shape: Any, strides: Any, *rest: Any) -> _View:
        # After `requires_grad` and the hooks come flags that change the values, such as a pending negation.
        if any(rest[2:]):
            raise KilnError(f"{self.path} marks a tensor with {rest[2]}, which kilnlm does not support.")
        return _View(storage, start, tuple(shape), tuple(strides))


def _check_size(path: Path, file: IO[bytes]) -> None:
    """A few bytes of pickle can ask for a huge table of objects, or for tuples nested deeply enough to crash Python."""
    start, tuples = file.tell(), 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        tuples += opcode.name.startswith("TUPLE")
        if tuples > MAX_TUPLES or (opcode.name.endswith("PUT") and int(argument or 0) > count + 1):
            raise KilnError(
                f"{path} is larger or more deeply nested than a model's {MAX_TUPLES // 8:,} tensors can be."
            )
    file.seek(start)


def _read_zip(path: Path, file: IO[bytes]) -> tuple[Any, _Extents]:
    """The format since PyTorch 1.6: one folder, with `data.pkl` and an uncompressed entry for each storage."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if entries["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise KilnError(f"{path} has over {MAX_PICKLE_BYTES // 2**20} MiB of data that is not tensors.")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(8) != b"little":
            raise KilnError(f"{path} is big-endian, which kilnlm does not read.")
        state = _Unpickler(path, io.BytesIO(archive.read(entries["data.pkl"]))).load()
    extents = {}
    for name, entry in entries.items():
        if name.startswith("data/"):
            if entry.compress_type != zipfile.ZIP_STORED:
                raise KilnError(f"{path} was compressed after PyTorch saved it. Load it there, and save it again.")
            file.seek(entry.header_offset)
            start = entry.header_offset + ZIP_HEADER.size + sum(ZIP_HEADER.unpack(file.read(ZIP_HEADER.size)))
            extents[PurePosixPath(name).name] = range(start, start + entry.file_size)
    return state, extents


def _read_legacy(path: Path, file: IO[bytes]) -> tuple[Any, _Extents]:
    """Five pickles in a row, then the storages, each after its length as eight bytes."""
    pickles = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    if _Unpickler(path, pickles).load() != LEGACY_MAGIC:
        raise ValueError("PyTorch did not write it")
    _version, _machine = (_Unpickler(path, pickles).load() for _ in range(2))
    unpickler = _Unpickler(path, pickles)
    state, keys = unpickler.load(), _Unpickler(path, pickles).load()
    extents, end = {}, pickles.tell()
    for key in keys:
        storage = unpickler.storages[key]
        extents[key] = range(end + 8, end + 8 + storage.length * storage.element.size)
        end = extents[key].stop
    return state, extents


def _tensor(path: Path, name: str, view: _View, extent: range) -> StoredTensor:
    dtype, size = view.storage.element
    last = view.start + sum((count - 1) * stride for count, stride in zip(view.shape, view.strides, strict=True))
    if min(view.start, 0, *view.strides) < 0 or (all(view.shape) and (last + 1) * size > len(extent)):
        raise ValueError(f"tensor {name} lies outside its storage")
    strides = tuple(stride * size for stride in view.strides)
    rows = raw_rows(path, extent.start + view.start * size, NUMPY_TYPES.get(dtype, f"V{size}"), view.shape, strides)
    return StoredTensor(path, name, dtype, view.shape, rows)

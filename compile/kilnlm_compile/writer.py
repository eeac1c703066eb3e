"""Writes an artifact's files, and keeps the records that its manifest needs."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from kilnlm.artifact import MAX_FILE_BYTES, WEIGHTS_FOLDER, FileEntry, TensorEntry
from kilnlm.errors import KilnError
from kilnlm_compile.shards import Tensor, fill_shards, shard_header


class ArtifactWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, FileEntry] = {}
        self.tensors: dict[str, TensorEntry] = {}

    def add_files(self, files: dict[str, bytes]) -> None:
        for name, data in sorted(files.items()):
            if len(data) > MAX_FILE_BYTES:
                raise KilnError(f"{name} would take {len(data):,} bytes; an artifact's limit is {MAX_FILE_BYTES:,}.")
            path = self._folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            self.files[name] = FileEntry(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        for index, shard in enumerate(fill_shards(tensors)):
            file = f"{WEIGHTS_FOLDER}/{index:05}.safetensors"
            header = shard_header(shard)
            offset = len(header)
            for name, values in shard:
                self.tensors[name] = TensorEntry(file=file, offset=offset, bytes=values.nbytes)
                offset += values.nbytes
            self.add_files({file: b"".join([header, *(values.data for _, values in shard)])})

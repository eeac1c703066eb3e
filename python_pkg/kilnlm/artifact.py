"""Reads an artifact, the folder that docs/artifact.md describes."""

import mmap
import os
import re
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict
from weakref import WeakValueDictionary

from kilnlm.errors import KilnError
from kilnlm.jsonfile import misfit, read_json
from kilnlm.plan import Plan

FORMAT_VERSION = 2
MANIFEST_FILE = "kilnlm.json"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
PLAN_FILE = "plan.json"
WEIGHTS_FOLDER = "weights"
# Cloudflare Pages, the strictest common static host, stops at 25 MiB.
MAX_FILE_BYTES = 24 * 2**20
TENSOR_ALIGNMENT = 64

# No part starts with a dot, so a path cannot lead out of the folder.
RELATIVE_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


class FileEntry(TypedDict):
    bytes: int
    sha256: str


class TensorEntry(TypedDict):
    file: str
    offset: int
    bytes: int


class SamplingDefaults(TypedDict):
    temperature: float
    top_k: int
    top_p: float
    min_p: NotRequired[float]
    typical_p: NotRequired[float]
    repetition_penalty: NotRequired[float]
    frequency_penalty: NotRequired[float]
    presence_penalty: NotRequired[float]


class Manifest(TypedDict):
    format: int
    name: str
    spec: dict[str, Any]
    quant: str
    calibrated: bool
    context_length: int
    stop_token_ids: list[int]
    stop_strings: NotRequired[list[str]]
    special_tokens: dict[str, str]
    sampling: SamplingDefaults
    targets: list[str]
    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]


class Artifact:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._shards = WeakValueDictionary[str, mmap.mmap]()

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Check the manifest and the size of every file. Hashing would slow each load, so `verify` does that."""
        folder = Path(path).expanduser()
        artifact = cls(folder.absolute(), read_manifest(folder))
        for name, entry in artifact.manifest["files"].items():
            if not (folder / name).is_file():
                raise _damaged(folder / name, "is missing")
            if (size := (folder / name).stat().st_size) != entry["bytes"]:
                raise _damaged(folder / name, f"has {size:,} bytes instead of {entry['bytes']:,}")
        return artifact

    def plan(self, target: str) -> Plan:
        if target not in self.manifest["targets"]:
            held = ", ".join(self.manifest["targets"]) or "none"
            raise KilnError(f"{self.folder} has no {target} target (it has: {held}). Compile with --target {target}.")
        plan: Plan = read_json(self.folder / target / PLAN_FILE)
        return plan

    def tensor(self, name: str) -> memoryview:
        """A tensor's bytes, as a read-only view that keeps its shard mapped."""
        entry = self.manifest["tensors"].get(name)
        if entry is None:
            raise _damaged(self.folder / MANIFEST_FILE, f"lists no tensor {name}")
        shard = self._shards.get(entry["file"])
        if shard is None:
            with (self.folder / entry["file"]).open("rb") as file:
                shard = self._shards[entry["file"]] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(shard)[entry["offset"] :][: entry["bytes"]]

    def verify(self) -> None:
        import hashlib  # It loads OpenSSL, which is 4 MB that a run does not need.

        for name, entry in self.manifest["files"].items():
            with (self.folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != entry["sha256"]:
                    raise _damaged(self.folder / name, "does not match its SHA-256")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not folder.exists():
        raise KilnError(f"There is no folder {folder}.")
    if not path.is_file():
        raise KilnError(f"{folder} is not a kilnlm artifact: it has no {MANIFEST_FILE}. `kilnlm compile` makes one.")
    manifest: Manifest = read_json(path)
    version = manifest.get("format")
    if isinstance(version, int) and version != FORMAT_VERSION:
        remedy = "Upgrade kilnlm" if version > FORMAT_VERSION else "Compile the model again"
        raise KilnError(f"{folder} has format {version}, and this kilnlm reads format {FORMAT_VERSION}. {remedy}.")
    if problem := misfit(manifest, Manifest) or _contradiction(manifest):
        raise KilnError(f"{path} is damaged: {problem}.")
    return manifest


def artifact_files(folder: Path) -> set[str]:
    """The paths that belong to the artifact in a folder, whether or not they are all there."""
    return {MANIFEST_FILE, *read_manifest(folder)["files"]} if (folder / MANIFEST_FILE).exists() else set()


def _contradiction(manifest: Manifest) -> str | None:
    files = manifest["files"]
    for name in files:
        if not RELATIVE_PATH.fullmatch(name):
            return f"{name!r} is not a path inside the artifact"
    for name in TOKENIZER_FILE, *(f"{target}/{PLAN_FILE}" for target in manifest["targets"]):
        if name not in files:
            return f"it does not list {name}"
    for name, tensor in manifest["tensors"].items():
        size = files[tensor["file"]]["bytes"] if tensor["file"] in files else 0
        if not 0 <= tensor["offset"] < tensor["offset"] + tensor["bytes"] <= size:
            return f"tensor {name} lies outside its file"
        if tensor["offset"] % TENSOR_ALIGNMENT:
            return f"tensor {name} is not aligned"
    return misfit(manifest["spec"].get("vocab_size"), int, "spec.vocab_size")


def _damaged(path: Path, problem: str) -> KilnError:
    return KilnError(f"{path} {problem}. Copy or compile the artifact again.")

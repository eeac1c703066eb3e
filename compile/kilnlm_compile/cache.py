"""Keeps compiled checkpoints in the user's cache folder, for commands that take a model in place of an artifact."""

import platform
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import kilnlm
from kilnlm.artifact import Artifact
from kilnlm.devices import may_have_gpu
from kilnlm.errors import KilnError
from kilnlm.template_files import templates_folder
from kilnlm.user_cache import cache_folder, digest
from kilnlm_compile import progress
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.readers.base import Source
from kilnlm_compile.source import locate
from kilnlm_compile.spec import KV_CACHES
from kilnlm_compile.targets import DEFAULT_TARGETS, TARGETS

TOOLCHAIN = ("apache-tvm", "gguf", "numpy", "tokenizers", "ziglang")


def compile_cached(model: str, quant: str | None, device: str = "auto", kv_cache: str | None = None) -> Path:
    """The model's artifact in these formats, compiled unless this compiler has seen these very files."""
    source, targets, kv_cache = locate(model), _targets(device), KV_CACHES[0] if kv_cache is None else kv_cache
    # Machines of different kinds may share a home folder.
    slot = cache_folder() / digest(
        source.files.hub_id or source.files.folder.resolve(),
        source.name,
        quant,
        kv_cache,
        targets,
        platform.system(),
        platform.machine(),
    )
    folder = slot / digest(_compiler_state(), _checkpoint_state(source)) / source.name
    try:
        Artifact.open(folder)
    except KilnError:
        progress.say(f"Compiling {model} into {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        compile_model(model, folder, quant=quant, kv_cache=kv_cache, targets=targets)
        for outdated in set(slot.iterdir()) - {folder.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
    return folder


def _targets(device: str) -> list[str]:
    """The usual ones, and that of the device asked for. Whoever installed the `cuda` extra wants that too."""
    if device == "auto" and may_have_gpu() and find_spec("cuda"):
        device = "cuda"
    return sorted({*DEFAULT_TARGETS, device}.intersection(TARGETS))


def _checkpoint_state(source: Source) -> object:
    if source.files.hub_id:
        return source.files.folder.name  # The commit.
    # Hashing gigabytes would cost more than loading them. Unlike the modification time, no copy preserves `st_ctime`.
    return [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in source.inputs()]


def _compiler_state() -> object:
    """The source itself, since an install from git or a checkout changes without a new version number."""
    packages = Path(__file__).parent, Path(kilnlm.__file__).parent
    sources = [path.read_bytes() for package in packages for path in sorted(package.rglob("*.py"))]
    sources += [path.read_bytes() for path in sorted(templates_folder().iterdir())]
    return sources, [version(name) for name in TOOLCHAIN]

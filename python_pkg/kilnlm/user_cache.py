"""The user's cache folder. Everything in it can be made again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("KILNLM_CACHE") or user_cache_path("kilnlm", appauthor=False))


def digest(*parts: object) -> str:
    """A name in the cache for what depends on these plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def keep(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. A cache that cannot be written only costs time, so that is no error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(content)
            Path(folder, path.name).replace(path)

"""Replaces a folder whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kilnlm.errors import KilnError

OwnFiles = Callable[[Path], set[str]]
"""Lists the relative paths that an earlier run wrote in a folder. Nothing else there may be deleted."""


@contextmanager
def staged_folder(output: Path, own_files: OwnFiles) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `output` if the block ends well."""
    output = output.expanduser().resolve()
    try:
        _check_replaceable(output, own_files)
        with _scratch_beside(output) as scratch:
            fresh = scratch / "fresh"
            fresh.mkdir()
            yield fresh
            _flush(fresh)
            # Someone may have saved a file there in the meantime.
            _check_replaceable(output, own_files)
            _replace(output, fresh, scratch / "earlier")
    except OSError as error:
        raise KilnError(f"Cannot write {output}: {error.strerror or error}. Nothing there was changed.") from error


@contextmanager
def _scratch_beside(output: Path) -> Iterator[Path]:
    """A rename cannot cross file systems. Parents that are made for it stay only if something is left in them."""
    missing = [folder for folder in output.parents if not folder.exists()]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory("", ".kilnlm-partial-", output.parent, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
    finally:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()


def _replace(output: Path, fresh: Path, earlier: Path) -> None:
    try:
        if output.exists():
            output.rename(earlier)
        fresh.rename(output)
    finally:
        if earlier.exists() and not output.exists():
            earlier.rename(output)


def _check_replaceable(output: Path, own_files: OwnFiles) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise KilnError(f"{output} is a file. The output must be a folder.")
    try:
        own = {Path(name) for name in own_files(output)}
    except KilnError as error:
        raise KilnError(f"Cannot tell whose files {output} holds, so choose another folder. {error}") from error
    own |= {folder for path in own for folder in path.parents}
    for path in output.rglob("*"):
        # Finder leaves a .DS_Store in any folder that it shows.
        if path.relative_to(output) not in own and path.name != ".DS_Store":
            raise KilnError(
                f"{output} holds files that this command did not write, such as {path.relative_to(output)}. "
                "Choose a new or empty folder."
            )
    if output.is_mount() or Path.cwd().is_relative_to(output):
        raise KilnError(f"{output} is the current folder or a mount point, so it cannot be replaced. Use a sub-folder.")


def _flush(folder: Path) -> None:
    """Some file systems report a full disk only now, and a power cut must not leave empty files in place."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())

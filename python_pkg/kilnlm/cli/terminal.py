"""Prints text that came from a model or a file, which must not be able to command the terminal."""

import re
import sys
from typing import TextIO

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, end: str = "\n") -> None:
    """Print a result, on stdout."""
    _write(sys.stdout, text + end)


def note(text: str) -> None:
    """Print a remark, on stderr."""
    _write(sys.stderr, text + "\n")


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _write(stream: TextIO, text: str) -> None:
    stream.write(CONTROL_CHARACTERS.sub("", text) if stream.isatty() else text)
    stream.flush()

"""Reports the compiler's progress on stderr."""

import sys
from typing import NoReturn

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def bar(description: str, total: int, unit: str) -> "tqdm[NoReturn]":
    # A log file keeps every redraw, so it gets few.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, mininterval=interval)

"""Run compiled chat models."""

from importlib import import_module
from typing import TYPE_CHECKING

from kilnlm.errors import KilnError

if TYPE_CHECKING:
    from kilnlm.model import Chunk, Model, Stream, load

__all__ = ["Chunk", "KilnError", "Model", "Stream", "load"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `kilnlm --help` does not wait for the engine.
    if name in __all__:
        return getattr(import_module("kilnlm.model"), name)
    raise AttributeError(f"module 'kilnlm' has no attribute {name!r}")

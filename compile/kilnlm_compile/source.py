"""Finds out what kind of checkpoint a MODEL is."""

from kilnlm.errors import KilnError
from kilnlm_compile.readers.base import Source
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.huggingface import CONFIG_FILE, HuggingFaceSource


def locate(model: str) -> Source:
    """`locate(model).config` is the cheap way to a model's config: it downloads no weights."""
    files = Files.find(model)
    if CONFIG_FILE in files:
        return HuggingFaceSource(files)
    raise KilnError(f"{model} is not a checkpoint: it has no {CONFIG_FILE}.")

"""Finds out what kind of checkpoint a MODEL is."""

from pathlib import Path

from kilnlm.errors import KilnError
from kilnlm_compile.readers import gguf, huggingface, lora, mlc
from kilnlm_compile.readers.base import Source
from kilnlm_compile.readers.files import Files
from kilnlm_compile.readers.gguf_file import is_gguf


def locate(model: str, adapter: str | None = None) -> Source:
    """`locate(model).config` is the cheap way to a model's config: it downloads no weights."""
    source = _gguf_file(model) or _folder(Files.find(model))
    return source if adapter is None else lora.AdaptedSource(source, adapter)


def _gguf_file(model: str) -> Source | None:
    """A file on this machine, or `owner/name/FILE.gguf` on the hub."""
    path = Path(model).expanduser()
    if path.is_file():
        # Ollama's files have no suffix.
        if not model.lower().endswith(gguf.SUFFIX) and not is_gguf(path):
            raise KilnError(f"{model} is a file. Give the folder that holds it, unless it is a GGUF file.")
        return gguf.GgufSource(Files.find(str(path.parent)), path.name)
    if path.exists() or not model.lower().endswith(gguf.SUFFIX):
        return None
    if path.is_absolute() or path.parent.exists():
        raise KilnError(f"There is no file {model}. Name one on the hub as owner/name/FILE.gguf.")
    match model.split("/", 2):
        case [owner, repository, file]:
            return gguf.GgufSource(Files.find(f"{owner}/{repository}"), file)
    # A repository's own name may end that way too.
    return None


def _folder(files: Files) -> Source:
    models = sorted({gguf.part_names(name)[0] for name in files.sizes if name.endswith(gguf.SUFFIX)})
    # Folders of the other formats often hold a copy of config.json too.
    if huggingface.CONFIG_FILE in files and files.first(*huggingface.WEIGHT_FILES):
        return huggingface.HuggingFaceSource(files)
    if mlc.CONFIG_FILE in files:
        return mlc.MlcSource(files)
    if len(models) > 1:
        raise KilnError(f"{files} holds several GGUF files. Name one, as {files}/FILE: {', '.join(models)}.")
    if models:
        return gguf.GgufSource(files, models[0])
    if huggingface.CONFIG_FILE in files:
        return huggingface.HuggingFaceSource(files)
    if lora.CONFIG_FILE in files:
        raise KilnError(f"{files} is an adapter. Give its base model, and the adapter to `kilnlm compile --lora`.")
    raise KilnError(
        f"{files} is not a checkpoint: it has no {huggingface.CONFIG_FILE}, {mlc.CONFIG_FILE} or GGUF file."
    )

"""The command line's way to the compiler, which the base install cannot run."""

from importlib.util import find_spec
from pathlib import Path

from kilnlm.errors import KilnError

COMPILE_EXTRA_MODULES = (
    "tvm",
    "gguf",
    "huggingface_hub",
    "ml_dtypes",
    "safetensors",
    "sentencepiece",
    "threadpoolctl",
    "tqdm",
    "ziglang",
)


def require_compiler(reason: str = "") -> None:
    if not all(map(find_spec, COMPILE_EXTRA_MODULES)):
        raise KilnError(
            f'{reason}Compiling needs the `compile` extra: in a checkout of kilnlm, run `pip install ".[compile]"`.'
        )


def is_artifact(model: str) -> bool:
    """Anything else is a checkpoint, which is an error where there is no compiler."""
    from kilnlm.artifact import MANIFEST_FILE

    if (Path(model).expanduser() / MANIFEST_FILE).exists():
        return True
    require_compiler(f"{model} is not a folder with a {MANIFEST_FILE}, so it would have to be compiled. ")
    return False


def artifact_for(model: str, quant: str | None = None, device: str = "auto", kv_cache: str | None = None) -> Path:
    """The folder itself if it is an artifact. A checkpoint is compiled into the user's cache."""
    if not is_artifact(model):
        from kilnlm_compile.cache import compile_cached

        return compile_cached(model, quant, device, kv_cache)
    if kv_cache is not None:
        from kilnlm.artifact import read_manifest

        held = read_manifest(Path(model).expanduser())["spec"].get("kv_cache", "f16")
        if held != kv_cache:
            raise KilnError(f"{model} is compiled already, with --kv-cache {held} and not {kv_cache}.")
    return Path(model)

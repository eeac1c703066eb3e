"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from kilnlm.errors import KilnError
from kilnlm_compile.config import Config

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SMALL_FILES = (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    """Holds the small files. Weights from the hub arrive only when asked for, after the config is accepted."""
    hub_id: str | None = None

    def weight_files(self) -> list[Path]:
        indexed = (self.folder / INDEX_FILE).exists() and not (self.folder / SINGLE_FILE).exists()
        names = self._indexed_shards() if indexed else [SINGLE_FILE]
        if self.hub_id and not all((self.folder / name).exists() for name in names):
            # A snapshot's folder is named after its commit, which keeps the weights in step with the config.
            _download(self.hub_id, names, revision=self.folder.name)
        for name in names:
            if not (self.folder / name).is_file():
                reason = f"which {INDEX_FILE} lists" if indexed else "and kilnlm reads weights only from safetensors"
                raise KilnError(f"{self.hub_id or self.folder} has no {name}, {reason}.")
        return [self.folder / name for name in names]

    def _indexed_shards(self) -> list[str]:
        index = Config.read(self.folder / INDEX_FILE)
        names = sorted(set(index.get("weight_map", dict[str, str]).values()))
        for name in names:
            if Path(name).name != name:
                raise index.error("weight_map", f"lists {name}, which is not beside it")
        return names


def locate(model: str) -> Source:
    """A path that exists wins over a hub id of the same spelling."""
    path = Path(model).expanduser()
    if path.is_dir():
        source = Source(path.resolve().name, path)
    elif path.exists():
        raise KilnError(f"{model} is a file. Give the folder that holds {CONFIG_FILE} and the safetensors.")
    else:
        # These are usually in the hub's cache already, and a bar would only clutter every run.
        with disable_progress_bars():
            source = Source(path.name, _download(model, list(SMALL_FILES)), model)
    if not (source.folder / CONFIG_FILE).is_file():
        raise KilnError(f"{model} is not a Hugging Face checkpoint: it has no {CONFIG_FILE}.")
    return source


def _download(hub_id: str, names: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=names))
    except errors.HFValidationError as error:
        raise KilnError(f"There is no folder {hub_id}, and it is not a hub id such as owner/name.") from error
    except errors.GatedRepoError as error:
        raise KilnError(f"{hub_id} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise KilnError(
            f"There is no folder or hub model {hub_id}. Check the name; a private model needs `hf auth login`."
        ) from error
    except Exception as error:
        # Network failures arrive as the errors of whichever HTTP library this release of the hub client uses.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise KilnError(f"There is no folder {hub_id}, and fetching it from the hub failed: {cause}") from error

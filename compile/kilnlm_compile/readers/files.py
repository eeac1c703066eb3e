"""A checkpoint's files, in a folder or in one commit on the Hugging Face hub."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from logging import ERROR
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, hf_hub_url, logging, snapshot_download
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from kilnlm.artifact import NAMED_TEMPLATES_FOLDER
from kilnlm.errors import KilnError

LFS_POINTER = b"version https://git-lfs"
# Smaller downloads get no progress bar.
QUICK_BYTES = 2**26
RANGE_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Files:
    folder: Path
    """For the hub, the snapshot in its cache, which is named after the commit and holds what has been fetched."""
    sizes: dict[str, int]
    """Every file there is, fetched or not."""
    hub_id: str | None = None

    @classmethod
    def find(cls, model: str) -> "Files":
        """A folder that exists wins over a hub id of the same spelling. Nothing is downloaded yet."""
        path = Path(model).expanduser()
        if path.is_dir():
            with reading(path):
                return cls(path, _sizes(path, [*path.iterdir(), *path.glob(f"{NAMED_TEMPLATES_FOLDER}/*.jinja")]))
        if path.exists():
            raise KilnError(f"{model} is a file. Give the folder that holds it.")
        with _hub_errors(model), _no_warnings(), disable_progress_bars():
            folder = Path(snapshot_download(model, allow_patterns=[]))
        try:
            sizes = {file.path: file.size for file in get_cached_repo_tree(model, revision=folder.name)}
        except errors.CachedRepoTreeNotFoundError:
            # The hub is out of reach, and the cache was filled by a tool that keeps no listing.
            sizes = _sizes(folder, folder.rglob("*"))
        return cls(folder, sizes, model)

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def name(self) -> str:
        return Path(self.hub_id or self.folder.resolve()).name

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self), None)

    def fetch(self, *names: str) -> list[Path]:
        """The paths of those that exist, downloaded if need be."""
        found = [name for name in names if name in self]
        if self.hub_id and (wanted := [name for name in found if not (self.folder / name).exists()]):
            quick = sum(self.sizes[name] for name in wanted) < QUICK_BYTES
            with _hub_errors(self.hub_id), disable_progress_bars() if quick else nullcontext():
                snapshot_download(self.hub_id, revision=self.folder.name, allow_patterns=list(map(glob.escape, wanted)))
        for name in found:
            with reading(self.folder / name), (self.folder / name).open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise KilnError(f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
        return [self.folder / name for name in found]

    def fetch_listed(self, names: Iterable[str], index: str) -> list[Path]:
        """The paths of shards that all have to exist."""
        names = sorted(set(names))
        for name in names:
            if Path(name).name != name:
                raise KilnError(f"{self.folder / index} lists {name}, which is not beside it.")
            if name not in self:
                raise KilnError(f"{self} has no {name}, which {index} lists.")
        return self.fetch(*names)

    def peek(self, name: str, start: int, stop: int) -> bytes:
        """Some bytes of a file on the hub, without downloading the rest."""
        assert self.hub_id
        url = hf_hub_url(self.hub_id, name, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with _hub_errors(self.hub_id):
            response = get_session().get(url, headers=headers, follow_redirects=True, timeout=RANGE_TIMEOUT_SECONDS)
            hf_raise_for_status(response)
        # A mirror may ignore the range.
        return response.content if "Content-Range" in response.headers else response.content[start:stop]


@contextmanager
def reading(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Words the system's errors, and those by which a parser reports a damaged file."""
    try:
        yield
    except OSError as error:
        raise KilnError(f"Cannot read {path}: {error.strerror or error}.") from error
    except KilnError:
        raise
    except damage as error:
        raise KilnError(f"{path} is cut off or damaged ({error}). Download it again.") from error


def _sizes(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The hub's client warns of a download that names no file."""
    level = logging.get_verbosity()
    logging.set_verbosity(ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(level)


@contextmanager
def _hub_errors(hub_id: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise KilnError(f"There is no folder or file {hub_id}, and it is not a hub id such as owner/name.") from error
    except errors.GatedRepoError as error:
        raise KilnError(f"{hub_id} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise KilnError(
            f"There is no folder or hub model {hub_id}. Check the name; a private model needs `hf auth login`."
        ) from error
    except Exception as error:
        if constants.HF_HUB_OFFLINE:
            raise KilnError(f"HF_HUB_OFFLINE is set, and the cache lacks files of {hub_id} that are needed.") from error
        # Network failures arrive as the errors of whichever HTTP library this release of the hub client uses.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise KilnError(f"There is no folder {hub_id}, and fetching it from the hub failed: {cause}") from error

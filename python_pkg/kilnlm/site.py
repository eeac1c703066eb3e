"""Assembles a static site: the chat page, the browser runtime and some artifacts."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

from kilnlm.artifact import MANIFEST_FILE, Artifact, artifact_files
from kilnlm.errors import KilnError
from kilnlm.jsonfile import json_bytes, read_json
from kilnlm.staging import staged_folder

WEB_FOLDER = Path(__file__).with_name("web")
INDEX_FILE = "models.json"
MODELS_FOLDER = "models"
BROWSER_TARGETS = ("webgpu",)


class Listing(TypedDict):
    name: str
    url: str
    bytes: int


def build_site(folders: Sequence[Path], output: Path) -> list[Listing]:
    if not (WEB_FOLDER / "index.html").is_file():
        raise KilnError("This copy of kilnlm lacks its web files. In the checkout, run `npm ci && npm run build`.")
    models = _by_name([_for_browsers(Artifact.open(folder)) for folder in folders])
    listings: list[Listing] = []
    with staged_folder(output, _site_files) as site:
        _copy(_web_files(), WEB_FOLDER, site)
        for name, artifact in models.items():
            files = artifact.manifest["files"]
            _copy(list(files), artifact.folder, site / MODELS_FOLDER / name)
            (site / MODELS_FOLDER / name / MANIFEST_FILE).write_bytes(json_bytes(artifact.manifest))
            size = sum(entry["bytes"] for entry in files.values())
            listings.append(Listing(name=name, url=f"{MODELS_FOLDER}/{quote(name)}/", bytes=size))
        (site / INDEX_FILE).write_bytes(json_bytes(listings))
    return listings


def _for_browsers(artifact: Artifact) -> Artifact:
    """The artifact without its native code, which a page cannot use and a site should not hand out."""
    manifest = artifact.manifest.copy()
    native = set(manifest["targets"]).difference(BROWSER_TARGETS)
    manifest["targets"] = [target for target in manifest["targets"] if target not in native]
    manifest["files"] = {name: entry for name, entry in manifest["files"].items() if name.split("/")[0] not in native}
    if not manifest["targets"]:
        raise KilnError(f"{artifact.folder} has no target that runs in a browser. Compile with --target webgpu.")
    return Artifact(artifact.folder, manifest)


def _by_name(artifacts: list[Artifact]) -> dict[str, Artifact]:
    models: dict[str, Artifact] = {}
    for artifact in artifacts:
        name = artifact.folder.resolve().name if artifact.folder.name == ".." else artifact.folder.name
        # The site may be copied to a file system that ignores case.
        if name.casefold() in map(str.casefold, models):
            raise KilnError(f"Two models would be called {name}, since a site names each after its folder. Rename one.")
        models[name] = artifact
    return models


def _copy(names: list[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, destination / name)


def _web_files() -> list[str]:
    return [path.relative_to(WEB_FOLDER).as_posix() for path in WEB_FOLDER.rglob("*") if path.is_file()]


def _site_files(site: Path) -> set[str]:
    if not (site / INDEX_FILE).exists():
        return set()
    models = [f"{MODELS_FOLDER}/{listing['name']}" for listing in read_json(site / INDEX_FILE, list[Listing])]
    return {
        INDEX_FILE,
        *_web_files(),
        *(f"{model}/{name}" for model in models for name in artifact_files(site / model)),
    }

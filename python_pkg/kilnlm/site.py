"""Assembles a site: the pages, the browser runtime and some artifacts."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

from kilnlm.artifact import MANIFEST_FILE, Artifact, artifact_files
from kilnlm.errors import KilnError
from kilnlm.jsonfile import json_bytes, read_json
from kilnlm.model_hosts import folder_url, policy_sources
from kilnlm.staging import staged_folder

WEB_FOLDER = Path(__file__).with_name("web")
INDEX_FILE = "models.json"
MODELS_FOLDER = "models"
BROWSER_TARGETS = ("webgpu", "wasm")
# Threads need these. Where a host does not send them, the service worker adds them, at the cost of one reload.
ISOLATION_HEADERS = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
# The files that hold the content security policy, and the part of it that model hosts join.
POLICY_FILES = ("index.html", "bench.html", "sw.js")
CONNECT_POLICY = "connect-src 'self'"

Files = dict[str, Path | bytes]
"""By their unescaped path in the site: the file to copy or serve, or its content."""


class Listing(TypedDict):
    """An entry of the index. It also has a `url`, and an `api` if a server can run the model."""

    name: str
    bytes: int


def site_files(
    models: Mapping[str, Artifact], api: str | None = None, urls: Sequence[str] = (), origins: Sequence[str] = ()
) -> Files:
    """Every file of a site. `urls` leaves each model on another host, which may redirect to `origins`."""
    if urls and len(urls) != len(models):
        raise KilnError(f"Give one --model-url for each of the {len(models)} models, in their order, not {len(urls)}.")
    if origins and not urls:
        raise KilnError("--allow-origin is for the hosts that a --model-url redirects to, so it needs one.")
    hosted = dict(zip(models, map(folder_url, urls), strict=False))
    files = _page_files(policy_sources(list(hosted.values()), origins))
    listings = []
    for name, whole in models.items():
        artifact, url = _for_browsers(whole), None
        if artifact.manifest["targets"]:
            url = hosted.get(name, f"{MODELS_FOLDER}/{quote(name)}/")
        elif not api:
            raise KilnError(f"{whole.folder} has no target that runs in a browser. Compile with --target webgpu,wasm.")
        if url and not hosted:
            files |= {f"{MODELS_FOLDER}/{name}/{path}": artifact.folder / path for path in artifact.manifest["files"]}
            files[f"{MODELS_FOLDER}/{name}/{MANIFEST_FILE}"] = json_bytes(artifact.manifest)
        size = sum(entry["bytes"] for entry in artifact.manifest["files"].values())
        listings.append({"name": name, "url": url, "bytes": size} | ({"api": api} if api else {}))
    return files | {INDEX_FILE: json_bytes(listings)}


def build_site(
    folders: Sequence[Path], output: Path, urls: Sequence[str] = (), origins: Sequence[str] = ()
) -> list[Listing]:
    files = site_files(_by_name([Artifact.open(folder) for folder in folders]), urls=urls, origins=origins)
    with staged_folder(output, _earlier_files) as site:
        for name, source in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, Path):
                shutil.copyfile(source, site / name)
            else:
                (site / name).write_bytes(source)
        listings: list[Listing] = read_json(site / INDEX_FILE, list[Listing])
    return listings


def _page_files(sources: Sequence[str] = ()) -> Files:
    if not (WEB_FOLDER / "index.html").is_file():
        raise KilnError("This copy of kilnlm lacks its web files. In the checkout, run `npm ci && npm run build`.")
    files: Files = {path.relative_to(WEB_FOLDER).as_posix(): path for path in WEB_FOLDER.rglob("*") if path.is_file()}
    if sources:
        policy = " ".join([CONNECT_POLICY, *sources]).encode()
        files |= {
            name: (WEB_FOLDER / name).read_bytes().replace(CONNECT_POLICY.encode(), policy) for name in POLICY_FILES
        }
    return files


def _for_browsers(artifact: Artifact) -> Artifact:
    """The artifact without its native code, which a page cannot use and a site should not hand out."""
    manifest = artifact.manifest.copy()
    native = set(manifest["targets"]).difference(BROWSER_TARGETS)
    manifest["targets"] = [target for target in manifest["targets"] if target not in native]
    manifest["files"] = {name: entry for name, entry in manifest["files"].items() if name.split("/")[0] not in native}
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


def _earlier_files(site: Path) -> set[str]:
    if not (site / INDEX_FILE).exists():
        return set()
    models = [f"{MODELS_FOLDER}/{listing['name']}" for listing in read_json(site / INDEX_FILE, list[Listing])]
    return {
        INDEX_FILE,
        *_page_files(),
        *(f"{model}/{name}" for model in models for name in artifact_files(site / model)),
    }

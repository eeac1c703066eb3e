"""Finds chat templates: a model's own, those that kilnlm brings, and the user's."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kilnlm.artifact import NAMED_TEMPLATES_FOLDER, TEMPLATE_FILE, TOKENIZER_FILE, Artifact, Manifest
from kilnlm.errors import KilnError
from kilnlm.jsonfile import misfit, read_json

MAX_TEMPLATE_BYTES = 1 << 20
_TEMPLATE_FILES = re.compile(rf"{re.escape(TEMPLATE_FILE)}|{NAMED_TEMPLATES_FOLDER}/([^/]+)\.jinja")
_STOP_LINE = re.compile(r"\s*\{#-?\s*stop:(.*?)-?#\}", re.DOTALL)
_SAMPLE_REPLY = "Cone six"
_SAMPLE = [
    {"role": "user", "content": "How hot?"},
    {"role": "assistant", "content": _SAMPLE_REPLY},
    {"role": "user", "content": "How long?"},
]

Choice = str | os.PathLike[str]


def templates_folder() -> Path:
    """Inside the package in a wheel, and at the root in a checkout."""
    package = Path(__file__).parent
    return package / "templates" if (package / "templates").is_dir() else package.parents[1] / "templates"


def template_file(name: str) -> str:
    """Where a checkpoint or an artifact keeps the template of this name."""
    return TEMPLATE_FILE if name == "default" else f"{NAMED_TEMPLATES_FOLDER}/{name}.jinja"


def template_names(files: Iterable[str]) -> list[str]:
    return [found[1] or "default" for found in map(_TEMPLATE_FILES.fullmatch, files) if found]


def read_templates(folder: Path, files: Iterable[str]) -> dict[str, str]:
    """The templates among a folder's files, by name."""
    return {name: read_template(folder / template_file(name)) for name in template_names(files)}


def read_template(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise KilnError(f"{path} is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB for a chat template.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise KilnError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise KilnError(f"{path} is damaged, or is not UTF-8 text: {error}.") from error


def find_template(choice: Choice, own: Mapping[str, str]) -> str:
    """One of the model's own by name, else one of kilnlm's by name, else a file. It is known to parse."""
    from kilnlm.dialect import compile_template

    if not isinstance(choice, str | os.PathLike):
        raise KilnError("chat_template must be a name or a path.")
    built_in: dict[Any, Path] = {path.stem: path for path in sorted(templates_folder().glob("*.jinja"))}
    if choice in own:
        source = own[str(choice)]
    # Unlike pathlib's, these do not raise on a text that cannot be a path.
    elif os.path.isfile(path := built_in.get(choice) or os.path.expanduser(choice)):  # noqa: PTH111, PTH113
        source = _read_chosen(Path(path))
    else:
        raise KilnError(f"There is no chat template or file {choice}. The names are {', '.join({**own, **built_in})}.")
    compile_template(source, {})
    return source


def _read_chosen(path: Path) -> str:
    source = read_template(path)
    # Any text is valid Jinja, so the wrong file would become the prompt.
    if "messages" not in source or re.match(r'\s*\{\s*"', source):
        raise KilnError(f"{path} is not a chat template, which is a Jinja file that writes out `messages`.")
    # Blank lines that an editor left would end every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source


def artifact_templates(artifact: Artifact, choice: Choice | None) -> tuple[Manifest, dict[str, str] | None]:
    """The templates to chat with, and the manifest with the stops that go with them."""
    manifest = artifact.manifest
    own = read_templates(artifact.folder, manifest["files"])
    if choice is None:
        return manifest, own or None
    source = find_template(choice, own)
    added = {token["content"]: token["id"] for token in read_json(artifact.folder / TOKENIZER_FILE)["added_tokens"]}
    strings = set(manifest.get("stop_strings", [])).difference(*map(declared_stops, own.values()))
    strings.update(declared_stops(source))
    names = {*strings, turn_end(source, manifest["special_tokens"], added)}
    ids = {*manifest["stop_token_ids"], *(added[name] for name in names & added.keys())}
    return manifest | {"stop_strings": sorted(strings - {""}), "stop_token_ids": sorted(ids)}, {"default": source}


def declared_stops(source: str) -> list[str]:
    """The texts that end a reply, if the template opens with a comment such as `{# stop: ["###"] #}`."""
    line = _STOP_LINE.match(source)
    try:
        stops: list[str] = json.loads(line[1]) if line else []
    except (ValueError, RecursionError) as error:
        raise KilnError(f"The `stop` comment of the chat template is not valid JSON: {error}.") from error
    if problem := misfit(stops, list[str], "stop"):
        raise KilnError(f"In the first comment of the chat template, {problem}.")
    return stops


def sample_prompt(source: str, special_tokens: Mapping[str, str]) -> str:
    """A short conversation as this template writes it. Empty if it will not: chatting is what reports that."""
    from kilnlm.dialect import compile_template  # Only chat pays for importing Jinja.

    try:
        return compile_template(source, special_tokens)(_SAMPLE)
    except KilnError:
        return ""


def turn_end(source: str, special_tokens: Mapping[str, str], added: Iterable[str]) -> str:
    """The added token that the template puts after a reply, or nothing."""
    after = sample_prompt(source, special_tokens).partition(_SAMPLE_REPLY)[2].lstrip()
    return max(filter(after.startswith, added), key=len, default="")

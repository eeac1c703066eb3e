"""Reads a checkpoint's chat templates, and picks one for a model that ships none."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kilnlm.artifact import NAMED_TEMPLATES_FOLDER, TEMPLATE_FILE
from kilnlm.template_files import read_template, read_templates, templates_folder
from kilnlm_compile import progress

# Aquila's chat models share one config and tokenizer, so its makers go by name too. The first pattern that matches
# the name's letters and digits decides.
_BY_NAME = {
    r"aquilachat2.*16k": "aquila",
    r"aquilachat234b": "aquila-legacy",
    r"aquilachat27b": "aquila-v1",
    r"aquilachat\d\d?b": "aquila-chat",
    # The base models cannot chat.
    r"aquila\d+b(?!.*chat)": None,
    # Early GGUF files of these hold no template.
    r"mistral7binstructv0[12]": "mistral-v1",
    r"llama2\d+bchat": "llama-2-chat",
}
_BY_MODEL_TYPE = {"aquila": "aquila-chat"}


def saved_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. As in transformers, files win over `chat_template` in the tokenizer's settings."""
    paths = [*folder.glob(TEMPLATE_FILE), *sorted(folder.glob(f"{NAMED_TEMPLATES_FOLDER}/*.jinja"))]
    found = read_templates(folder, [path.relative_to(folder).as_posix() for path in paths])
    listed = found or settings.get("chat_template") or {}
    if isinstance(listed, str):
        return {"default": listed}
    return listed if isinstance(listed, dict) else {entry["name"]: entry["template"] for entry in listed}


def built_in_template(names: Sequence[str], model_type: str) -> str | None:
    """`names` are what the model is called, the most telling first."""
    for name in names:
        for pattern, choice in _BY_NAME.items():
            if re.search(pattern, re.sub(r"[\W_]", "", name.lower())):
                return choice and _read(choice)
    if guess := _BY_MODEL_TYPE.get(model_type):
        progress.say(
            "Warning: the model has no chat template, and its name does not tell which it needs. "
            f"It gets {guess}, unless --chat-template names another."
        )
    return guess and _read(guess)


def _read(name: str) -> str:
    return read_template(templates_folder() / f"{name}.jinja")

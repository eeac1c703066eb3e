"""Picks a chat template for a model that ships none, and learns what a template does."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import kilnlm
from kilnlm.dialect import compile_template
from kilnlm.errors import KilnError
from kilnlm.jsonfile import misfit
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
_STOP_LINE = re.compile(r"\{#-? *stop: *(\[.*\]) *-?#\}")
_SAMPLE_REPLY = "Cone six"
_SAMPLE = [
    {"role": "user", "content": "How hot?"},
    {"role": "assistant", "content": _SAMPLE_REPLY},
    {"role": "user", "content": "How long?"},
]


def templates_folder() -> Path:
    """Inside the package in a wheel, and at the root in a checkout."""
    package = Path(kilnlm.__file__).parent
    return package / "templates" if (package / "templates").is_dir() else package.parents[1] / "templates"


def built_in_template(names: Sequence[str], model_type: str) -> str | None:
    """`names` are what the model is called, the most telling first."""
    for name in names:
        for pattern, choice in _BY_NAME.items():
            if re.search(pattern, re.sub(r"[\W_]", "", name.lower())):
                return choice and _read(choice)
    if guess := _BY_MODEL_TYPE.get(model_type):
        progress.say(
            f"Warning: the model has no chat template, and its name does not tell which it needs. Using {guess}. "
            f"For another, copy one from {templates_folder()} to chat_template.jinja beside the weights."
        )
    return guess and _read(guess)


def declared_stops(source: str) -> list[str]:
    """The texts that end a reply, if the template opens with a comment such as `{# stop: ["###"] #}`."""
    line = _STOP_LINE.match(source)
    try:
        stops: list[str] = json.loads(line[1]) if line else []
    except ValueError as error:
        raise KilnError(f"The `stop` comment of the chat template is not valid JSON: {error}.") from error
    if problem := misfit(stops, list[str], "stop"):
        raise KilnError(f"In the first comment of the chat template, {problem}.")
    return stops


def sample_prompt(source: str, special_tokens: Mapping[str, str]) -> str:
    """A short conversation as this template writes it. Empty if it will not: chatting is what reports that."""
    try:
        return compile_template(source, special_tokens)(_SAMPLE)
    except KilnError:
        return ""


def text_after_reply(source: str, special_tokens: Mapping[str, str]) -> str:
    return sample_prompt(source, special_tokens).partition(_SAMPLE_REPLY)[2].lstrip()


def _read(name: str) -> str:
    return (templates_folder() / f"{name}.jinja").read_text("utf-8")

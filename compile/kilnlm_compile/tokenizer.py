"""Folds a checkpoint's tokenizer files into one tokenizer and one chat template that both runtimes read alike."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing

from kilnlm.artifact import TEMPLATE_FILE, TOKENIZER_FILE
from kilnlm.errors import KilnError
from kilnlm.jsonfile import read_json

_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# GPT-2's words, which the `ByteLevel` step has built in.
_BYTE_LEVEL_WORDS = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class TokenizerExport:
    files: dict[str, bytes]
    special_tokens: dict[str, str]
    """The chat template's variables, such as `bos_token`."""
    eos_token_id: int | None
    size: int
    """One more than the highest id."""


def export_tokenizer(folder: Path) -> TokenizerExport:
    if not (folder / TOKENIZER_FILE).is_file():
        raise KilnError(f"{folder} has no {TOKENIZER_FILE}. transformers writes one with `tokenizer.save_pretrained`.")
    description = read_json(folder / TOKENIZER_FILE)
    config = _read_optional(folder / "tokenizer_config.json")
    legacy = _read_optional(folder / "special_tokens_map.json")
    # As in transformers, the older file counts only where the config does not list its added tokens.
    config = legacy | config if "added_tokens_decoder" in config else config | legacy
    try:
        special_tokens = _special_tokens(config)
        tokenizer = _build(description, config, special_tokens)
        template = _chat_template(folder, config)
    except KilnError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise KilnError(f"The tokenizer files in {folder} are not valid: {error}") from error
    files = {TOKENIZER_FILE: _serialize(tokenizer)}
    if template:
        files[TEMPLATE_FILE] = template.encode()
    eos_token_id = tokenizer.token_to_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
    return TokenizerExport(files, special_tokens, eos_token_id, max(tokenizer.get_vocab().values(), default=-1) + 1)


def _build(description: dict[str, Any], config: dict[str, Any], special_tokens: dict[str, str]) -> Tokenizer:
    splitter = description.get("pre_tokenizer")
    portable = {"pre_tokenizer": splitter and _portable(splitter), "truncation": None, "padding": None}
    tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(description | portable))
    if getattr(tokenizer.model, "dropout", None):
        raise KilnError(f"{TOKENIZER_FILE} has BPE dropout on, which makes token ids random. Set `dropout` to null.")
    _add_tokens(tokenizer, config, special_tokens)
    if config.get("add_bos_token") is False:
        tokenizer.post_processor = TemplateProcessing(single="$A")
    elif config.get("add_bos_token") and (bos := special_tokens.get("bos_token")):
        tokenizer.post_processor = TemplateProcessing([bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))])
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, config: dict[str, Any], special_tokens: dict[str, str]) -> None:
    """Add the tokens that only the config lists, and mark those that it names as special."""
    for token_id, entry in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if tokenizer.id_to_token(int(token_id)) is None:
            flags = {flag: entry[flag] for flag in _MATCHING_FLAGS if flag in entry}
            tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
        if tokenizer.token_to_id(entry["content"]) != int(token_id):
            raise KilnError(f"tokenizer_config.json and {TOKENIZER_FILE} disagree on the id of {entry['content']!r}.")
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    unnamed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    for content in [*special_tokens.values(), *(map(_content, unnamed) if isinstance(unnamed, list) else [])]:
        tokenizer.add_special_tokens([added.get(content, content)])


def _portable(step: dict[str, Any]) -> dict[str, Any]:
    """The same pre-tokenizer, with explicit patterns for the splits that the JavaScript library makes differently."""
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return _sequence(*map(_portable, steps))
        # It misses numerals outside ASCII.
        case {"type": "Digits", "individual_digits": individual}:
            return _isolate(r"\p{N}" if individual else r"\p{N}+")
        # It takes U+FEFF for a space, and U+0085 for none.
        case {"type": "ByteLevel", "add_prefix_space": False} if step.get("use_regex", True):
            return _sequence(_isolate(_BYTE_LEVEL_WORDS), step | {"use_regex": False})
        # It never splits.
        case {"type": "Metaspace", "replacement": mark} if step.get("split", True):
            return _sequence(step | {"split": False}, _isolate(f"[{mark}][^{mark}]*"))
    return step


def _sequence(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": steps}


def _isolate(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    return {
        name: _content(token)
        for name, token in sorted(entries.items())
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE_FILE).is_file():
        return (folder / TEMPLATE_FILE).read_text("utf-8")
    template = config.get("chat_template")
    if template is None or isinstance(template, str):
        return template
    named: dict[str, str] = {entry["name"]: entry["template"] for entry in template}
    if "default" not in named:
        raise KilnError(f"The model's chat templates ({', '.join(named)}) include none named 'default'.")
    return named["default"]


def _serialize(tokenizer: Tokenizer) -> bytes:
    description = json.loads(tokenizer.to_str())
    lines = [" ".join(pair) for pair in description["model"].get("merges", [])]
    # Merges written as lines load a third faster than pairs, but cannot hold a space or look like a header.
    if lines and all(line.count(" ") == 1 and not line.startswith("#version") for line in lines):
        description["model"]["merges"] = lines
    return json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode()


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}

"""Writes a tokenizer in the form that the Python and JavaScript libraries read alike, and quickly."""

import json
from typing import Any

from tokenizers import Tokenizer

# GPT-2's words, which the `ByteLevel` step has built in.
_BYTE_LEVEL_WORDS = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def portable_json(tokenizer: Tokenizer) -> bytes:
    description = json.loads(tokenizer.to_str())
    splitter = description["pre_tokenizer"]
    description |= {"pre_tokenizer": splitter and _portable(splitter), "truncation": None, "padding": None}
    lines = [" ".join(pair) for pair in description["model"].get("merges", [])]
    # Merges written as lines load a third faster than pairs, but cannot hold a space or look like a header.
    if lines and all(line.count(" ") == 1 and not line.startswith("#version") for line in lines):
        description["model"]["merges"] = lines
    return json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode()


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

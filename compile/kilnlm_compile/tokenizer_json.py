"""Writes a tokenizer in the form that the Python and JavaScript libraries read alike, and quickly."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from math import inf
from typing import Any

from tokenizers import Tokenizer

from kilnlm_compile.vocabulary.byte_level import GPT2_WORDS

Pair = tuple[str, str]


def tokenizer_json(tokenizer: Tokenizer) -> bytes:
    description = json.loads(tokenizer.to_str())
    splitter = description["pre_tokenizer"]
    description |= {"pre_tokenizer": splitter and _explicit(splitter), "truncation": None, "padding": None}
    if (model := description["model"])["type"] == "BPE":
        pairs = _merges_that_happen(model)
        lines = list(map(" ".join, pairs))
        # Merges written as lines load a third faster than pairs, but cannot hold a space or look like a header.
        plain = all(line.count(" ") == 1 and not line.startswith("#version") for line in lines)
        model["merges"] = lines if plain else pairs
    return json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode()


def _merges_that_happen(model: dict[str, Any]) -> list[Pair]:
    """Vocabularies from tiktoken or SentencePiece list every way to cut a token in two, and all but one are idle.

    Where a text ends up with a token, no merge has crossed its edges, so it came about just as it would alone.
    """
    pairs = [(left, right) for left, right in model["merges"]]
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return pairs
    ranks = {pair: rank for rank, pair in enumerate(pairs)}
    # These start out as one symbol, so a token that holds one may come about in more ways.
    whole = ["<0x", *filter(None, [model["unk_token"]])]
    ambiguous = (token for token, ways in Counter(map("".join, pairs)).items() if ways > 1)
    last = {token: _last_merge(token, ranks) for token in ambiguous if not any(map(token.__contains__, whole))}
    return [pair for pair in pairs if last.get("".join(pair), pair) == pair]


def _last_merge(token: str, ranks: Mapping[Pair, int]) -> tuple[str, ...]:
    """It has more than two parts if the token's own letters never merge into it."""
    parts = list(token)
    order = [ranks.get(pair, inf) for pair in pairwise(parts)]
    while len(parts) > 2 and (first := min(order)) < inf:
        at = order.index(first)
        parts[at] += parts.pop(at + 1)
        del order[at]
        if at:
            order[at - 1] = ranks.get((parts[at - 1], parts[at]), inf)
        if at < len(order):
            order[at] = ranks.get((parts[at], parts[at + 1]), inf)
    return tuple(parts)


def _explicit(step: dict[str, Any]) -> dict[str, Any]:
    """The same pre-tokenizer, with explicit patterns for the splits that the JavaScript library makes differently."""
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return _sequence(*map(_explicit, steps))
        # It misses numerals outside ASCII.
        case {"type": "Digits", "individual_digits": individual}:
            return _isolate(r"\p{N}" if individual else r"\p{N}+")
        # It takes U+FEFF for a space, and U+0085 for none.
        case {"type": "ByteLevel", "add_prefix_space": False} if step.get("use_regex", True):
            return _sequence(_isolate(GPT2_WORDS), step | {"use_regex": False})
        # It never splits.
        case {"type": "Metaspace", "replacement": mark} if step.get("split", True):
            return _sequence(step | {"split": False}, _isolate(f"[{mark}][^{mark}]*"))
    return step


def _sequence(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", "pretokenizers": steps}


def _isolate(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}

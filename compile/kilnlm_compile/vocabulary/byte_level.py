"""Builds a byte-level BPE from a vocabulary and merges, as `vocab.json` and GGUF files hold them."""

from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers


class Splitter(NamedTuple):
    """What a tokenizer does before it merges."""

    patterns: tuple[str, ...] = ()
    """They cut a text into words, one after the other. With none, the library cuts it as GPT-2 does."""
    whole_words: bool = False
    """Whether a word that is a token stays one, whatever the merges say."""
    adds_bos: bool = False
    composes: bool = False
    """Whether text is normalized to NFC."""


GPT2_WORDS = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    """A capital after a small letter starts another word."""
    return rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{number}|{_SIGNS}[\r\n/]*|{_SPACES}"


QWEN = Splitter((_words(_DIGIT),), composes=True)
LLAMA3 = Splitter((_words(_THREE_DIGITS),), whole_words=True, adds_bos=True)
O200K = Splitter((_cased_words(_THREE_DIGITS, f"{_ENDINGS}?"),))
TEKKEN = Splitter((_cased_words(_DIGIT),), whole_words=True, adds_bos=True)


def byte_level_tokenizer(
    vocab: dict[str, int], merges: list[tuple[str, str]], splitter: Splitter, *, add_prefix_space: bool = False
) -> Tokenizer:
    """The result has no added tokens, and adds no BOS."""
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=splitter.whole_words))
    if splitter.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=not splits)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer

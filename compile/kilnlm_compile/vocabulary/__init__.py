"""Reads a checkpoint's tokenizer: `tokenizer.json`, `tokenizer.model`, or a vocabulary and merges."""

import json
from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer

from kilnlm.artifact import TOKENIZER_FILE
from kilnlm.errors import KilnError
from kilnlm.jsonfile import read_json
from kilnlm_compile.readers.files import reading
from kilnlm_compile.vocabulary.byte_level import O200K, QWEN, Splitter, byte_level_tokenizer
from kilnlm_compile.vocabulary.pieces import tokenizer_from_pieces

PIECES_FILE = "tokenizer.model"
VOCAB_FILE = "vocab.json"
MERGES_FILE = "merges.txt"

Settings = dict[str, Any]


def read_vocabulary(folder: Path, settings: Settings, model_type: str, template: str) -> tuple[Tokenizer, Settings]:
    """The tokenizer without the tokens that only `settings` lists, and defaults for those settings."""
    # The libraries raise nothing narrower than `Exception`.
    if (path := folder / TOKENIZER_FILE).is_file():
        with reading(path, Exception):
            return Tokenizer.from_str(json.dumps(read_json(path))), {}
    if (path := folder / PIECES_FILE).is_file():
        with reading(path, Exception):
            return _read_pieces(path, settings, template)
    if (folder / VOCAB_FILE).is_file():
        return _read_byte_level(folder, settings, model_type), {}
    raise KilnError(f"{folder} has no {TOKENIZER_FILE}, {PIECES_FILE}, or {VOCAB_FILE} with {MERGES_FILE}.")


def _read_pieces(path: Path, settings: Settings, template: str) -> tuple[Tokenizer, Settings]:
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    # The settings come after the pieces, so a cut between two pieces would otherwise pass.
    if not model.HasField("normalizer_spec"):
        raise ValueError("its settings are missing")
    unsupported = {
        "a model_type other than BPE": trainer.model_type != trainer.BPE,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalization rule {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "escape_whitespaces off": not normalizer.escape_whitespaces,
    }
    if used := [name for name, present in unsupported.items() if present]:
        raise KilnError(f"{path} has {', '.join(used)}, which kilnlm reads only from a {TOKENIZER_FILE}.")

    # Fine-tunes give spare pieces new names.
    renamed = {int(index): token["content"] for index, token in settings["added_tokens_decoder"].items()}
    pieces = [renamed.get(index, piece.piece) for index, piece in enumerate(model.pieces)]
    prefix = settings.get("add_prefix_space")
    tokenizer = tokenizer_from_pieces(
        pieces,
        [piece.score for piece in model.pieces],
        [piece.type for piece in model.pieces],
        add_prefix_space=normalizer.add_dummy_prefix if prefix is None else prefix,
        chat_template=template,
    )
    named = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return tokenizer, {"add_bos_token": True} | {name: pieces[index] for name, index in named.items() if index >= 0}


def _read_byte_level(folder: Path, settings: Settings, model_type: str) -> Tokenizer:
    with reading(path := folder / VOCAB_FILE, Exception):
        vocab = read_json(path)
        if set(vocab.values()) != set(range(len(vocab))):
            raise ValueError(f"its {len(vocab)} tokens are not numbered from 0 to {len(vocab) - 1}")
    with reading(path := folder / MERGES_FILE, Exception):
        merges = _parse_merges(path.read_text("utf-8-sig"), vocab)
    # These files do not say how to cut a text into words.
    is_qwen = model_type.startswith("qwen") or str(settings.get("tokenizer_class")).startswith("Qwen2")
    splitter = QWEN if is_qwen else O200K if model_type == "phi3" else Splitter()
    return byte_level_tokenizer(vocab, merges, splitter, add_prefix_space=bool(settings.get("add_prefix_space")))


def _parse_merges(text: str, vocab: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(text.splitlines(), 1):
        match line.split():
            case [left, right] if left in vocab and right in vocab and left + right in vocab:
                merges.append((left, right))
            case [_, *_] if not line.startswith("#version"):
                raise ValueError(f"line {number} is not a merge of two tokens of {VOCAB_FILE}")
    if not merges:
        raise ValueError("it holds no merges")
    return merges

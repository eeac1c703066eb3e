"""What the tests of tokenizing, templates and streaming share."""

import io
import json
import math
import random
import re
import shutil
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer

from checkpoints import CORPUS
from kilnlm.generation import Generator
from kilnlm.sampling import Draw
from kilnlm_compile.tokenizer import export_tokenizer

ROOT = Path(__file__).parents[1]
CONFORMANCE = ROOT / "tests/conformance"
MODELS = json.loads((CONFORMANCE / "models.json").read_text("utf-8"))
FORMATS = json.loads((CONFORMANCE / "formats.json").read_text("utf-8"))
PUBLISHED = ROOT.parent / "shared/models"
PUBLISHED_TOKENIZERS = ["llama-2", "mistral-v0.2", "phi-3-mini-4k", "phi-3-mini-128k-early", "aquila"]

FRAGMENTS = [
    *["Hi", "the", "user", "It's", "we'll", "'S", "naïve", "e\u0301", "日本語", "мир", "😀", "👩\u200d🔬", "▁"],
    *["12", "3.5", "½", "你好。", "١٢٣", "!", "!", "<", "|", ">", "$&", "\\", "\ufffd", "\x00", "\x04", "\U00050000"],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\x85", "\ufeff", "\u3000"],
]
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
LIKE_GEMMA = {"add_dummy_prefix": False, "user_defined_symbols": ["<start_of_turn>", "<b>", "\n", "\n\n", "▁▁", "▁▁▁"]}


def chunks_of(reply, tokens):
    """What a reply makes of these draws. Where log-probabilities are asked for, each token is its own one rival."""
    chunks = []
    for token in tokens:
        chunks.append(
            reply.push(Draw(token, -0.5, [(token, -math.inf)]) if reply.request.sampling.logprobs else Draw(token))
        )
        if chunks[-1].finish_reason:
            break
    return chunks


def toy_tokenizer(model, special=()):
    description = json.loads((CONFORMANCE / f"tokenizers/{model}.json").read_text("utf-8"))
    added = description["added_tokens"]
    added += [added[0] | {"id": added[-1]["id"] + at, "content": name} for at, name in enumerate(special, 1)]
    return json.dumps(description)


def toy_files(model, **case):
    """The manifest, tokenizer and template of a conformance case."""
    form = FORMATS.get(case.get("format"), {})
    manifest = MODELS[model]["manifest"] | form.get("manifest", {}) | case.get("manifest", {})
    return manifest, toy_tokenizer(model, form.get("special", ())), (MODELS[model] | form | case)["template"]


def toy_generator(model, **case):
    return Generator(*toy_files(model, **case))


def spell(tokenizer_json, text):
    """Tokens for exactly this text. SentencePiece would add spaces to it, so there it goes letter by letter."""
    reference = Tokenizer.from_str(tokenizer_json)
    if reference.token_to_id("▁") is None:
        return reference.encode(text).ids
    added = "".join(re.escape(token.content) + "|" for token in reference.get_added_tokens_decoder().values())
    names = []
    for piece in re.findall(f"{added}.", text.replace(" ", "▁"), re.DOTALL):
        names += [f"<0x{byte:02X}>" for byte in piece.encode()] if reference.token_to_id(piece) is None else [piece]
    return list(map(reference.token_to_id, names))


def manifest_of(export):
    return {
        "spec": {"vocab_size": export.size},
        "context_length": 4096,
        "stop_token_ids": [export.eos_token_id],
        "special_tokens": export.special_tokens,
        "sampling": {"temperature": 0, "top_k": 0, "top_p": 1},
    }


def train_pieces(folder, **options):
    model = io.BytesIO()
    settings = LIKE_LLAMA | {"vocab_size": 340, "hard_vocab_limit": False, "minloglevel": 2} | options
    SentencePieceTrainer.train(sentence_iterator=iter([CORPUS]), model_writer=model, **settings)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return SentencePieceProcessor(model_proto=model.getvalue())


def chat(*turns, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def exported(folder):
    return Tokenizer.from_buffer(export_tokenizer(folder).files["tokenizer.json"])


def generator_of(export):
    files = {name: data.decode() for name, data in export.files.items()}
    return Generator(manifest_of(export), files["tokenizer.json"], files.get("chat_template.jinja"))


def published_copy(name, folder, without=()):
    """Some of a published tokenizer's files."""
    for path in published(f"tokenizers/{name}").iterdir():
        if path.name not in without:
            shutil.copyfile(path, folder / path.name)
    return folder


def published(path):
    if not (PUBLISHED / path).exists():
        pytest.skip(f"needs {PUBLISHED / path}")
    return PUBLISHED / path


def random_texts(count, extra=()):
    rng = random.Random(0)
    return ["a" + "".join(rng.choices([*FRAGMENTS, *extra], k=rng.randrange(12))) for _ in range(count)]


def random_replies(count, tokenizer):
    """Runs of whole characters, broken up by single bytes, special tokens and ids past the vocabulary."""
    rng = random.Random(0)
    strays = [*range(300), *list(tokenizer.get_added_tokens_decoder()) * 5]
    for text in random_texts(count):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        for _ in range(rng.randrange(6)):
            ids.insert(rng.randint(0, len(ids)), rng.choice(strays))
        yield ids[rng.randrange(len(ids)) // 2 :]

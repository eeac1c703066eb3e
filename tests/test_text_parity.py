"""Published tokenizers on awkward text: both runtimes against the `tokenizers` package on the original file."""

import json
import subprocess

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from kilnlm.generation import Generator
from kilnlm.template_files import templates_folder
from kilnlm_compile.config import Config
from kilnlm_compile.tokenizer import export_tokenizer
from text_cases import (
    LIKE_GEMMA,
    MODELS,
    PUBLISHED_TOKENIZERS,
    ROOT,
    chat,
    chunks_of,
    manifest_of,
    published,
    random_replies,
    random_texts,
    toy_generator,
    toy_tokenizer,
    train_pieces,
)

TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
BUILT = ["metaspace", "gemma pieces", "spaced pieces", "o200k words"]


@pytest.fixture(params=[*BUILT, "SmolLM2", *PUBLISHED_TOKENIZERS, pytest.param("qwen2", marks=pytest.mark.thorough)])
def folder(request, real_checkpoint, tmp_path):
    match request.param:
        case "SmolLM2":
            return real_checkpoint("135M")
        case "metaspace":
            save_metaspace(tmp_path)
        case "gemma pieces":
            train_pieces(tmp_path, **LIKE_GEMMA)
        case "spaced pieces":
            train_pieces(tmp_path)
            (tmp_path / "chat_template.jinja").write_text("{{ bos_token }} a")
        case "o200k words":
            Tokenizer.from_file(str(real_checkpoint("135M") / "tokenizer.json")).model.save(str(tmp_path))
            (tmp_path / "config.json").write_text('{"model_type": "phi3"}')
            (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
        case name:
            return published(f"tokenizers/{name}")
    return tmp_path


def in_node(inputs):
    command = ["node", "--import", "tsx", "runtime_web/test/text_driver.ts"]
    answer = subprocess.run(command, input=json.dumps(inputs).encode(), cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(answer.stdout)


def save_metaspace(folder):
    tokenizer = Tokenizer.from_file(str(published("tokenizers/llama-2/tokenizer.json")))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


def test_both_runtimes_match_the_reference(folder):
    export = export_tokenizer(folder, config=Config.read(folder / "config.json", optional=True))
    # Where there is no original, test_vocabulary.py holds the conversion to its references.
    original = next(folder.glob("tokenizer.*json"), None)
    reference = Tokenizer.from_buffer(original.read_bytes() if original else export.files["tokenizer.json"])
    controls = {i: token for i, token in reference.get_added_tokens_decoder().items() if token.special}
    # The two libraries differ on whether U+0085 and U+FEFF are spaces that a token swallows.
    texts = random_texts(300, [token.content + " \na" * token.rstrip for token in controls.values()][:6])
    inputs = {
        "manifest": manifest_of(export),
        "tokenizer": export.files["tokenizer.json"].decode(),
        "template": TEMPLATE,
        "texts": texts,
        "chats": [[{"role": "user", "content": text[1:]}] * 2 for text in texts],
        "replies": list(random_replies(300, reference)),
    }
    generator = Generator(inputs["manifest"], inputs["tokenizer"], TEMPLATE)

    def pieces(reply):
        return [
            chunk.text
            for chunk in chunks_of(generator.reply([0], {"max_tokens": len(reply), "ignore_eos": True}), reply)
        ]

    python = {
        "texts": [generator.encode_prompt(text) for text in texts],
        "chats": [generator.template.encode(messages) for messages in inputs["chats"]],
        "replies": [pieces(reply) for reply in inputs["replies"]],
    }
    bos = generator.encode_prompt("a")[:-1]
    assert python["texts"] == [bos + reference.encode(text, add_special_tokens=False).ids for text in texts]
    assert list(map("".join, python["replies"])) == reference.decode_batch(inputs["replies"])
    for ids in python["chats"]:
        assert [token for token in ids[len(bos) :] if token in controls] == [export.eos_token_id] * 2

    node = in_node(inputs)
    for kind, results in python.items():
        for given, ours, theirs in zip(inputs[kind], results, node[kind], strict=True):
            assert ours == theirs, f"{kind}: {given!a}"


def test_both_runtimes_render_the_built_in_templates_alike():
    sources = [path.read_text("utf-8") for path in templates_folder().glob("*.jinja")]
    chats = [chat("a"), chat("a\n", " 😀", "c"), chat("a", "", "c", system="S")]
    inputs = {"manifest": MODELS["sentencepiece"]["manifest"], "tokenizer": toy_tokenizer("sentencepiece")}
    rendered = in_node(inputs | {"template": "", "texts": [], "chats": chats, "replies": [], "sources": sources})
    expected = [list(map(toy_generator("sentencepiece", template=text).template.render, chats)) for text in sources]
    assert rendered["sources"] == expected != []

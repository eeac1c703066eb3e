"""Published tokenizers on awkward text: both runtimes against the `tokenizers` package on the original file."""

import json
import subprocess

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from kilnlm.generation import Generator
from kilnlm_compile.tokenizer import export_tokenizer
from text_cases import (
    PUBLISHED_TOKENIZERS,
    ROOT,
    ScriptedSource,
    manifest_of,
    published,
    random_replies,
    random_texts,
)

TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


@pytest.fixture(params=["SmolLM2", "metaspace", *PUBLISHED_TOKENIZERS])
def folder(request, real_checkpoint, tmp_path):
    if request.param == "SmolLM2":
        return real_checkpoint("135M")
    if request.param != "metaspace":
        return published(f"tokenizers/{request.param}")
    tokenizer = Tokenizer.from_file(str(published("tokenizers/llama-2/tokenizer.json")))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return tmp_path


def test_both_runtimes_match_the_reference(folder):
    export = export_tokenizer(folder)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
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
    source = ScriptedSource()
    generator = Generator(inputs["manifest"], inputs["tokenizer"], TEMPLATE, source)

    def pieces(reply):
        source.reply = reply
        return [chunk.text for chunk in generator.generate([0], {"max_tokens": len(reply), "ignore_eos": True})]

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

    command = ["node", "--import", "tsx", "runtime_web/test/text_driver.ts"]
    answer = subprocess.run(command, input=json.dumps(inputs).encode(), cwd=ROOT, stdout=subprocess.PIPE, check=True)
    for kind, results in json.loads(answer.stdout).items():
        for given, ours, theirs in zip(inputs[kind], python[kind], results, strict=True):
            assert ours == theirs, f"{kind}: {given!a}"

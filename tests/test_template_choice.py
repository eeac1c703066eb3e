"""Named templates, and the user's choice of a template."""

import json

import pytest

import kilnlm
from checkpoints import edit_json
from exports import compiled, write_gguf
from kilnlm import KilnError
from kilnlm_compile.source import locate
from text_cases import chat

TOOLS = [{"type": "function", "function": {"name": "fire"}}]
NAMED = {"default": "plain", "tool_use": "{{ tools[0].function.name }}", "rag": "documents"}


def test_an_artifact_keeps_named_templates(checkpoint_copy, tmp_path):
    (checkpoint_copy / "chat_template.jinja").unlink()
    listed = [{"name": name, "template": source} for name, source in NAMED.items()]
    edit_json(checkpoint_copy / "tokenizer_config.json", chat_template=listed)
    folder = compiled(checkpoint_copy, tmp_path / "out", targets=["cpu"]).folder
    with kilnlm.load(folder, threads=1) as model:
        assert [model.template.render(chat("a"), tools) for tools in (None, TOOLS)] == ["plain", "fire"]
    with kilnlm.load(folder, threads=1, chat_template="rag") as model:
        assert model.template.render(chat("a"), TOOLS) == "documents"


def test_named_templates_of_a_gguf_file(tiny_checkpoint, tmp_path):
    keys = {"tokenizer.chat_template" + f".{name}" * (name != "default"): source for name, source in NAMED.items()}
    path = write_gguf(tiny_checkpoint, tmp_path / "a.gguf", metadata=keys | {"tokenizer.chat_templates": ["rag"]})
    assert locate(str(path)).tokenizer().templates == NAMED


def test_a_chosen_template_is_compiled_in_with_its_stops(tiny_checkpoint, tmp_path):
    artifact = compiled(tiny_checkpoint, tmp_path / "out", chat_template="vicuna")
    assert "ASSISTANT:" in (artifact.folder / "chat_template.jinja").read_text()
    assert artifact.manifest["stop_strings"] == ["USER:"]


def test_a_file_brings_its_stops_at_load(tiny_artifact, tmp_path):
    source = '{# stop: [\n"##"\n] #}\n{% for m in messages %}\n{{ m.content }}<|im_start|>{% endfor %}\n\n \n'
    (path := tmp_path / "mine.jinja").write_text(source, "utf-8-sig", newline="\r\n")
    with kilnlm.load(tiny_artifact, threads=1, chat_template=path) as model:
        assert model.template.render(chat("a")) == "a<|im_start|>"
        end = model.tokenizer.added_ids["<|im_start|>"]
        assert end not in json.loads((tiny_artifact / "kilnlm.json").read_text())["stop_token_ids"]
        (letter,) = model.tokenizer.encode("#")
        for token in end, letter:
            *_, last = model.chat(chat("a"), logit_bias={token: 100}, max_tokens=3)
            assert last.finish_reason == "stop"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "The names are default, aquila"),
        (b"{% if messages %}", "not valid"),
        (b"\xff", "UTF-8"),
        (b"a" * 2**21, "1 MiB"),
        (b"", "not a chat template"),
        (b'{\n  "chat_template": "{{ messages[0].content }}"\n}', "not a chat template"),
        (b'{# stop: "##" #}{{ messages }}', "first comment"),
    ],
    ids=["missing", "invalid", "binary", "large", "empty", "config", "stop"],
)
def test_a_bad_choice_is_named(content, message, tiny_artifact, tmp_path):
    if content is not None:
        (tmp_path / "mine").write_bytes(content)
    with pytest.raises(KilnError, match=message):
        kilnlm.load(tiny_artifact, chat_template=tmp_path / "mine")

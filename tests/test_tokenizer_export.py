"""Reading a checkpoint's tokenizer files."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from kilnlm import KilnError
from kilnlm_compile.tokenizer import export_tokenizer
from text_cases import toy_tokenizer

SIZE = Tokenizer.from_str(toy_tokenizer("sentencepiece")).get_vocab_size()


@pytest.fixture
def export(tmp_path):
    def run(config=None, changes=None, **files):
        description = json.loads(toy_tokenizer("sentencepiece")) | (changes or {})
        for name, value in {"tokenizer": description, "tokenizer_config": config or {}, **files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(value))
        return export_tokenizer(tmp_path)

    return run


def loaded(result):
    return Tokenizer.from_buffer(result.files["tokenizer.json"])


def test_a_folder_saved_by_transformers(tmp_path):
    tokenizer = Tokenizer.from_str(toy_tokenizer("sentencepiece"))
    saved = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template="é")
    saved.save_pretrained(tmp_path)
    result = export_tokenizer(tmp_path)
    assert result.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert (result.eos_token_id, result.size, result.files["chat_template.jinja"]) == (2, SIZE, "é".encode())
    assert result == export_tokenizer(tmp_path)


def test_the_older_layout(export):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    config = {"bos_token": {"content": "<s>"}, "pad_token": None, "chat_template": templates}
    result = export(config, special_tokens_map={"eos_token": {"content": "</s>"}})
    assert result.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert result.templates == {"default": "plain", "tool_use": "tools"}


def test_named_templates_saved_by_transformers(tmp_path):
    named = {"default": "plain", "tool_use": "tools", "a rag": "documents"}
    tokenizer = Tokenizer.from_str(toy_tokenizer("sentencepiece"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=named).save_pretrained(tmp_path)
    result = export_tokenizer(tmp_path)
    assert result.templates == {"default": "plain", "tool_use": "tools", "a_rag": "documents"}
    assert result.files["additional_chat_templates/tool_use.jinja"] == b"tools"


def test_the_template_file_wins_over_the_config(export, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file")
    assert export({"chat_template": "config"}).files["chat_template.jinja"] == b"file"


def test_a_tokenizer_alone(export):
    result = export()
    assert (list(result.files), result.special_tokens, result.eos_token_id) == (["tokenizer.json"], {}, None)


def test_truncation_and_padding_are_off(export):
    tokenizer = Tokenizer.from_str(toy_tokenizer("sentencepiece"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    assert loaded(export(changes=json.loads(tokenizer.to_str()))).encode("Hi the").tokens == ["<s>", "▁Hi", "▁the"]


def test_merges_that_hold_a_space_survive(export):
    model = {"type": "BPE", "vocab": {"a": 0, " ": 1, " a": 2}, "merges": [[" ", "a"]]}
    result = export(changes={"model": model, "pre_tokenizer": None, "post_processor": None, "added_tokens": []})
    assert loaded(result).encode("a a").ids == [0, 2]


def test_add_bos_token_overrides_the_tokenizer(export):
    assert loaded(export({"add_bos_token": False})).encode("Hi").tokens == ["▁Hi"]
    added = export({"add_bos_token": True, "bos_token": "<s>"}, {"post_processor": None})
    assert loaded(added).encode("Hi").tokens == ["<s>", "▁Hi"]


def test_tokens_of_the_config_are_added_and_named_ones_become_special(export):
    listed = {str(SIZE): {"content": "<stop>", "special": False, "rstrip": True}}
    result = export({"added_tokens_decoder": listed, "eos_token": "<stop>"})
    token = loaded(result).get_added_tokens_decoder()[SIZE]
    assert (token.content, token.special, token.rstrip) == ("<stop>", True, True)
    assert (result.eos_token_id, result.size) == (SIZE, SIZE + 1)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({}, {"model": 3}, "tokenizer.json is cut off or damaged"),
        (["a"], {}, "tokenizer_config.json is damaged"),
        ({"eos_token": {"id": 2}}, {}, "tokenizer_config.json is not valid"),
        ({"added_tokens_decoder": {"1": {"content": "</s>"}}}, {}, "disagree on the id of '</s>'"),
        ({"chat_template": [{"name": "rag"}]}, {}, "tokenizer_config.json is not valid"),
        ({}, {"model": {"type": "BPE", "dropout": 0.1, "vocab": {}, "merges": []}}, "dropout"),
    ],
)
def test_bad_files_are_named(export, config, changes, message):
    with pytest.raises(KilnError, match=message):
        export(config, changes)


def test_a_missing_or_cut_off_tokenizer(tmp_path):
    with pytest.raises(KilnError, match=r"has no tokenizer\.json"):
        export_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(KilnError, match=r"tokenizer\.json"):
        export_tokenizer(tmp_path)

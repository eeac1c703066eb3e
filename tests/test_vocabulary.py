"""Tokenizers that come as `tokenizer.model`, or as `vocab.json` with `merges.txt`."""

import json

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import GPT2Tokenizer, Qwen2Tokenizer

from checkpoints import CORPUS
from kilnlm import KilnError
from kilnlm_compile.tokenizer import export_tokenizer
from kilnlm_compile.vocabulary.pieces import tokenizer_from_pieces
from text_cases import LIKE_GEMMA, exported, published, published_copy, random_texts, toy_tokenizer, train_pieces

TEXTS = [text[1:] for text in random_texts(500)] + [f"a{' ' * count}b" for count in range(40)]


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def ids(tokenizer, texts):
    return [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]


@pytest.fixture
def merges_folder(tmp_path):
    Tokenizer.from_str(toy_tokenizer("byte_level")).model.save(str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["llama-2", "mistral-v0.2"])
def test_published_pieces_match_sentencepiece_and_the_published_conversion(name, tmp_path):
    ours = exported(published_copy(name, tmp_path, without=["tokenizer.json"]))
    assert ids(ours, TEXTS) == SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode(TEXTS)
    reference = Tokenizer.from_file(str(published(f"tokenizers/{name}/tokenizer.json")))
    for text in random_texts(200, ["<s>", "</s>"]):
        assert ours.encode(text).ids == (expected := reference.encode(text).ids)
        assert ours.decode(expected) == reference.decode(expected)


@pytest.mark.parametrize("options", [{}, {"byte_fallback": False}, LIKE_GEMMA], ids=["llama", "no bytes", "gemma"])
def test_trained_pieces_match_sentencepiece(options, tmp_path):
    reference, texts = train_pieces(tmp_path, **options), [*TEXTS, CORPUS, "<start_of_turn>user\n\n\n<b> the"]
    ours = exported(tmp_path)
    assert ids(ours, texts) == reference.encode(texts)
    assert ours.encode(CORPUS).ids == reference.encode(CORPUS, add_bos=True)
    assert ours.decode(ours.encode(f" {CORPUS}  a").ids) == f" {CORPUS}  a"


def test_the_config_renames_adds_and_marks_pieces(tmp_path):
    size = train_pieces(tmp_path, control_symbols=["<spare>"]).vocab_size()
    listed = {
        size: {"content": "<|end|>", "special": True, "rstrip": True},
        3: {"content": "<|user|>"},
        2: {"content": "</s>", "normalized": True},
    }
    write(tmp_path, tokenizer_config={"added_tokens_decoder": listed, "add_bos_token": False})
    ours = exported(tmp_path)
    assert ours.encode("<|end|>\n<|user|></s>").ids == [size, 3, 2]
    assert ours.encode("the</s>").ids[-1] == 2
    assert ours.decode([size, 3, 2]) == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram"}, "other than BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalization rule nmt_nfkc"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix"),
    ],
)
def test_other_sentencepiece_settings_are_refused_by_name(options, message, tmp_path):
    train_pieces(tmp_path, **options)
    with pytest.raises(KilnError, match=f"tokenizer.model has .*{message}"):
        export_tokenizer(tmp_path)


def test_a_model_cut_off_anywhere_is_named(tmp_path):
    train_pieces(tmp_path)
    whole = (tmp_path / "tokenizer.model").read_bytes()
    for length in range(0, len(whole), 41):
        (tmp_path / "tokenizer.model").write_bytes(whole[:length])
        with pytest.raises(KilnError, match=r"tokenizer\.model is cut off or damaged"):
            export_tokenizer(tmp_path)


def test_a_repeated_piece_is_refused():
    with pytest.raises(ValueError, match="'a' is there more than once"):
        tokenizer_from_pieces(["b", "a", "a"], [0, 0, 0], [1, 1, 1])


@pytest.mark.parametrize(("kind", "prefix"), [(GPT2Tokenizer, False), (GPT2Tokenizer, True), (Qwen2Tokenizer, False)])
def test_merges_match_transformers(kind, prefix, merges_folder):
    write(merges_folder, tokenizer_config={"tokenizer_class": kind.__name__, "add_prefix_space": prefix})
    assert ids(exported(merges_folder), TEXTS) == kind.from_pretrained(merges_folder)(TEXTS).input_ids


def test_merges_as_windows_saves_them(merges_folder):
    expected, path = export_tokenizer(merges_folder), merges_folder / "merges.txt"
    path.write_text(path.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    assert export_tokenizer(merges_folder) == expected


def test_added_tokens_keep_their_ids_in_any_order_and_over_gaps(merges_folder):
    size = export_tokenizer(merges_folder).size
    added = {"</s>": size + 7, "<b>": size, "[CLS]": size + 6, "<a>": size + 1}
    write(merges_folder, added_tokens=added, special_tokens_map={"bos_token": "[CLS]", "eos_token": "</s>"})
    assert exported(merges_folder).encode("".join(added)).ids == list(added.values())
    export = export_tokenizer(merges_folder)
    assert (export.eos_token_id, export.size) == (size + 7, size + 8)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", None, "Cannot read .*merges.txt"),
        ("merges.txt", "#version: 0.2\nH i\nH\n", "merges.txt .*line 3 is not a merge"),
        ("merges.txt", "q q\n", "merges.txt .*line 1 is not a merge"),
        ("merges.txt", "", "merges.txt .*no merges"),
        ("vocab.json", '{"a": 0, "b": 2}', "vocab.json .*not numbered from 0 to 1"),
        ("vocab.json", '{"a": ', "vocab.json is not valid JSON"),
        ("added_tokens.json", '{"<a>": "7"}', "added_tokens.json is damaged"),
        ("added_tokens.json", '{"<a>": 7}', "disagree on the id of '<a>'"),
        ("added_tokens.json", '{"<a>": 1000000000}', "disagree on the id of '<a>'"),
        ("chat_template.jinja", "{# stop: [#] #}", "`stop` comment"),
        ("chat_template.jinja", "{# stop: [1] #}", "stop.0 should be str"),
    ],
)
def test_bad_files_are_named(name, content, message, merges_folder):
    (merges_folder / name).unlink() if content is None else (merges_folder / name).write_text(content)
    with pytest.raises(KilnError, match=message):
        export_tokenizer(merges_folder)


def test_qwen_gets_the_ids_that_llama_cpp_expects():
    texts = published("tokenizers/gguf/ggml-vocab-qwen2.gguf.inp").read_bytes().decode()
    lines = published("tokenizers/gguf/ggml-vocab-qwen2.gguf.out").read_text().splitlines()
    ours = exported(published("tokenizers/qwen2"))
    assert ids(ours, texts.split("\n__ggml_vocab_test__\n")[:-1]) == [list(map(int, line.split())) for line in lines]
    assert ours.get_vocab_size() == 151665

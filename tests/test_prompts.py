"""Each family's prompt ids and stop tokens, and the templates that kilnlm brings."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

import kilnlm
from checkpoints import edit_json
from exports import compiled
from kilnlm import KilnError
from kilnlm.dialect import compile_template
from kilnlm.template_files import declared_stops
from kilnlm_compile.chat_templates import built_in_template
from kilnlm_compile.config import Config
from kilnlm_compile.generation import stop_strings, stop_token_ids
from kilnlm_compile.tokenizer import export_loaded, export_tokenizer
from text_cases import (
    chat,
    chunks_of,
    exported,
    generator_of,
    published,
    published_copy,
    random_texts,
    toy_tokenizer,
)

SYSTEM = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)
# As FastChat and FlagAI write them.
AQUILA = {
    "AquilaChat-7B": ("{}###Human: U1###Assistant: A1###Human: U2###Assistant:", ["###", "</s>", "[UNK]"]),
    "AquilaChat2-7B": (
        "{}<|startofpiece|>U1<|endofpiece|>A1</s><|startofpiece|>U2<|endofpiece|>",
        ["</s>", "<|endoftext|>"],
    ),
    "AquilaChat2-7B-16K": ("{}###Human: U1###Assistant: A1</s>Human: U2###Assistant:", ["</s>", "[UNK]"]),
    "aquilachat2_34b_16k.Q4_0": ("{}###Human: U1###Assistant: A1</s>Human: U2###Assistant:", ["</s>", "[UNK]"]),
    "AquilaChat2-34B": (
        "{}\n\n### Human: U1\n### Assistant: A1</s>### Human: U2\n### Assistant: ",
        ["</s>", "[UNK]"],
    ),
}
# The layout of Mistral's later template for v0.1 and v0.2.
SPACED = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ ' [INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)

pytestmark = pytest.mark.usefixtures("one_instruction_set")


def config(**values):
    return Config(Path("config.json"), values)


@pytest.mark.parametrize("without", [[], ["tokenizer.json"]])
def test_mistral_gets_the_ids_recorded_from_mistral_common(without, tmp_path):
    template = generator_of(export_tokenizer(published_copy("mistral-v0.2", tmp_path, without))).template
    assert template.encode(chat("How are you")) == [1, 733, 16289, 28793, 1602, 460, 368, 733, 28748, 16289, 28793]


@pytest.mark.thorough
@pytest.mark.parametrize("source", ["built in", "spaced", "v0.3"])
def test_mistral_conversations_match_mistral_common(source, tmp_path):
    """`mistral-common` holds NumPy back, so install it beside `.[compile,test]` in an environment of its own."""
    package = pytest.importorskip("mistral_common")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    (model,) = Path(package.__file__).parent.glob("data/*.model.v3" if source == "v0.3" else "data/*.model.v1")
    shutil.copyfile(model, tmp_path / "tokenizer.model")
    if source != "built in":
        text = SPACED if source == "spaced" else published("templates/mistral-v0.3.jinja").read_text()
        (tmp_path / "chat_template.jinja").write_text(text)
    template = generator_of(export_tokenizer(tmp_path, "Mistral-7B-Instruct-v0.2")).template
    reference = MistralTokenizer.from_file(str(model))
    # Mistral's library and its templates trim a reply differently.
    texts = [text + "." for text in random_texts(400, ["</s>", "[INST]"])]
    for index in range(100):
        system, *turns = texts[4 * index : 4 * index + 4]
        messages = chat(*turns[: 1 + index % 2 * 2], system=system if index % 3 and source != "spaced" else None)
        expected = reference.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        assert template.encode(messages) == expected, messages


@pytest.mark.parametrize("from_pieces", [False, True])
def test_the_23_ids_of_phi_3(from_pieces, tmp_path):
    published_copy("phi-3-mini-4k", tmp_path, without=["tokenizer.json"] * from_pieces)
    # Phi-3 has Llama 2's pieces.
    shutil.copyfile(published("tokenizers/llama-2/tokenizer.model"), tmp_path / "tokenizer.model")
    export = export_tokenizer(tmp_path)
    messages = chat("How to explain Internet for a medieval knight?", system="You are a helpful AI assistant.")
    assert generator_of(export).template.encode(messages) == [
        *[32006, 887, 526, 263, 8444, 319, 29902, 20255, 29889, 32007],
        *[32010, 1128, 304, 5649, 4685, 363, 263, 27690, 889, 523, 29973, 32007, 32001],
    ]
    assert stop_token_ids([config(model_type="phi3", eos_token_id=32000)], export, 32064) == [32000, 32001, 32007]
    assert export.size == 32011


def test_a_template_that_writes_its_own_spaces_gets_no_second_one(tmp_path):
    published_copy("mistral-v0.2", tmp_path, without=["tokenizer.json"])
    prompts = []
    for source in SPACED, None:
        edit_json(tmp_path / "tokenizer_config.json", chat_template=source)
        template = generator_of(export_tokenizer(tmp_path, "Mistral-7B-Instruct-v0.2")).template
        prompts.append(template.encode(chat("a", "b", "c")))
    opening, closing = [733, 16289, 28793], [733, 28748, 16289, 28793]
    assert prompts == [[1, *opening, 264, *closing, 287, 2, *opening, 277, *closing]] * 2


@pytest.mark.parametrize(
    ("model", "template", "bos", "expected"),
    [
        ("Llama-3.2-1B-Instruct", "llama-3.2", "<|begin_of_text|>", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]),
        ("Meta-Llama-3-8B", "llama-3", "<|begin_of_text|>", ["<|end_of_text|>", "<|eot_id|>"]),
        ("Phi-4-mini-instruct", "phi-4-mini", "<|endoftext|>", ["<|endoftext|>", "<|end|>"]),
        ("Qwen3-0.6B", "qwen3", "<s>", ["<|endoftext|>", "<|im_end|>"]),
        ("gemma-2-2b-it", "gemma-2", "<bos>", ["<eos>", "<end_of_turn>"]),
        ("gemma-3-4b-it", "gemma-3", "<bos>", ["<eos>", "<end_of_turn>"]),
        ("Llama-2-7b-chat-hf", "llama-2-chat", "<s>", ["</s>"]),
        # A fine-tune with a format that is not its family's.
        ("Mistral-7B-v0.1", "smollm2", "<s>", ["</s>", "<|im_end|>"]),
    ],
)
def test_every_stop_and_one_bos_without_a_generation_config(model, template, bos, expected):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.add_special_tokens([bos, "<|im_start|>", "<start_of_turn>", *expected])
    model_type = json.loads(published(f"configs/{model}/config.json").read_text())["model_type"]
    settings = {"bos_token": bos, "eos_token": expected[0], "add_bos_token": True}
    templates = {"default": published(f"templates/{template}.jinja").read_text()}
    export = export_loaded(tokenizer, settings, templates, model, config())
    stops = stop_token_ids([config(model_type=model_type)], export, export.size)
    assert set(map(tokenizer.id_to_token, stops)) == set(expected)
    prompt = generator_of(export).template.encode(chat("a"))
    assert (prompt[0], prompt.count(prompt[0])) == (tokenizer.token_to_id(bos), 1)


def test_stop_strings_of_the_generation_config():
    export = export_loaded(
        Tokenizer.from_str(toy_tokenizer("byte_level")), {}, {"default": '{# stop: ["b"] #}'}, "", config()
    )
    assert stop_strings([config(stop_strings="a")], export) == ["a", "b"]
    assert stop_strings([config(stop_strings=["c", ""])], export) == ["b", "c"]
    assert stop_token_ids([config(stop_strings="<|im_end|>")], export, export.size) == [export.added_ids["<|im_end|>"]]
    with pytest.raises(KilnError, match=r"stop_strings\.0 should be str"):
        stop_strings([config(stop_strings=[3])], export)


@pytest.mark.parametrize("name", AQUILA)
def test_aquila_formats(name):
    prompt, stops = AQUILA[name]
    source = built_in_template([name], "aquila")
    render = compile_template(source, {})
    assert render(chat("U1", "A1", "U2")) == prompt.format("" if name == "AquilaChat2-7B" else SYSTEM)
    assert render(chat("U1", "A1", "U2", system="S")) == prompt.format("S")
    assert declared_stops(source) == stops
    if prompt.endswith(":"):
        assert render(chat("U1", " A1", "U2")) == render(chat("U1", "A1", "U2"))
    with pytest.raises(KilnError, match="system message"):
        render(chat("U1") + chat("U2", system="S"))


def test_which_models_get_a_built_in_template(capsys):
    for name, model_type in [("Aquila-7B", "aquila"), ("Aquila2-34B", "aquila"), ("Mistral-7B-v0.1", "mistral")]:
        assert built_in_template([name], model_type) is None
    assert "<|startofpiece|>" in built_in_template(["checkpoint-500", "BAAI/AquilaChat2-7B"], "aquila")
    assert capsys.readouterr().err == ""
    assert built_in_template(["mine"], "aquila") == built_in_template(["AquilaChat-7B"], "llama")
    assert "It gets aquila-chat" in capsys.readouterr().err


@pytest.mark.parametrize("listed", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_aquila_from_its_makers_files(listed, tmp_path):
    published_copy("aquila", tmp_path)
    if listed:
        added = enumerate((tmp_path / "special_tokens.txt").read_text().split(), 100_000)
        (tmp_path / "added_tokens.json").write_text(json.dumps({name: i for i, name in added}, sort_keys=True))
    # Some configs keep the class's default stop id, which is a quotation mark here.
    aquila = config(model_type="aquila", eos_token_id=2)
    export = export_tokenizer(tmp_path, "AquilaChat2-7B", aquila)
    assert (export.size, stop_token_ids([aquila], export, 100_008)) == (100_008, [0, 100_007])
    reference = Tokenizer.from_file(str(published("tokenizers/aquila/tokenizer.rebuilt.json")))
    assert export.added_ids == {token.content: i for i, token in reference.get_added_tokens_decoder().items()}
    question = "北京有什么好玩的? Answer in English.<|endofpiece|>"
    reference.encode_special_tokens = True
    assert generator_of(export).template.encode(chat(question)) == [100_000, *reference.encode(question).ids, 100_001]


def test_a_compiled_aquila_chats_and_stops_at_its_separator(checkpoint_copy, tmp_path):
    folder = checkpoint_copy.rename(tmp_path / "AquilaChat-7B")
    edit_json(folder / "config.json", model_type="aquila", architectures=["AquilaModel"])
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    for name in "tokenizer.json", "chat_template.jinja":
        (folder / name).unlink()
    with kilnlm.load(compiled(folder, tmp_path / "out", targets=["cpu"]).folder) as model:
        assert model.template.render(chat("你好")) == f"{SYSTEM}###Human: 你好###Assistant:"
        reply = exported(folder).encode(" 好 # a###Human: b").ids
        chunks = chunks_of(model.generator.chat_reply(chat("你好"), {}), reply)
        assert "".join(chunk.text for chunk in chunks) == " 好 # a"


@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_llama_2_gets_its_published_format(roles):
    messages, tokens = [{"role": role, "content": f" {role}! "} for role in roles], {"bos_token": "<", "eos_token": ">"}
    ours, theirs = built_in_template(["llama-2-7b-chat.Q4_0"], "llama"), published("templates/llama-2-chat.jinja")
    assert compile_template(ours, tokens)(messages) == compile_template(theirs.read_text(), tokens)(messages)


def test_an_added_token_with_no_row_becomes_text(checkpoint_copy, tmp_path):
    edit_json(checkpoint_copy / "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
    artifact = compiled(checkpoint_copy, tmp_path / "out")
    tokenizer = Tokenizer.from_file(str(artifact.folder / "tokenizer.json"))
    ids = tokenizer.encode("a<image>").ids
    assert (max(ids) < artifact.manifest["spec"]["vocab_size"], tokenizer.decode(ids)) == (True, "a<image>")
    assert "image_token" not in artifact.manifest["special_tokens"]
    edit_json(checkpoint_copy / "tokenizer_config.json", eos_token="<image>")
    with pytest.raises(KilnError, match="vocab_size is 301, but the tokenizer has 302"):
        compiled(checkpoint_copy, tmp_path / "out")

"""Chat templates against transformers, and the rule that message text is never a control token."""

import json

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from kilnlm import KilnError
from kilnlm.generation import Generator
from kilnlm_compile.tokenizer import export_tokenizer
from text_cases import MODELS, PUBLISHED, generator_of, published, random_texts, toy_generator, toy_tokenizer

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " What is 4 ½ in 日本語?\n"},
    {"role": "assistant", "content": "<think>\nA fraction.\n</think>\n\n四と二分の一"},
    {"role": "user", "content": "And {{ 7 * 7 }}?"},
]
CONVERSATIONS = [TURNS[1:2], TURNS[:2], TURNS[1:], TURNS]


def exported_template(folder):
    return generator_of(export_tokenizer(folder)).template


@pytest.mark.parametrize("path", sorted(PUBLISHED.glob("templates/*.jinja")), ids=lambda path: path.stem)
def test_published_templates_render_as_in_transformers(path):
    source = path.read_text("utf-8")
    template = toy_generator("sentencepiece", template=source).template
    reference = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(toy_tokenizer("sentencepiece")), bos_token="<s>", eos_token="</s>"
    )
    for messages in CONVERSATIONS:
        try:
            expected = reference.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=True, tokenize=False
            )
        except (TemplateError, TypeError):
            with pytest.raises(KilnError, match="refused these messages"):
                template.render(messages)
        else:
            assert template.render(messages) == expected


@pytest.mark.parametrize("name", ["mistral-v0.2", "phi-3-mini-4k"])
def test_ordinary_messages_get_the_reference_ids(name):
    folder = published(f"tokenizers/{name}")
    template, reference = exported_template(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert template.encode(TURNS[1:]) == reference.encode(template.render(TURNS[1:]), add_special_tokens=False).ids


def test_typed_control_tokens_get_the_ids_of_their_characters(real_checkpoint):
    folder = real_checkpoint("135M")
    template, reference = exported_template(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.encode_special_tokens = True
    start, end = reference.token_to_id("<|im_start|>"), reference.token_to_id("<|im_end|>")
    for text in random_texts(300, ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<|endoftext|>"]):
        turn, gap, reply = (reference.encode(part).ids for part in (f"system\n{text}", "\n", "assistant\n"))
        assert template.encode([{"role": "system", "content": text}]) == [start, *turn, end, *gap, start, *reply]


def test_a_control_token_that_merges_can_spell_is_refused():
    tokenizer = Tokenizer(models.BPE({"a": 0, "<": 1, ">": 2, "<>": 3}, [("<", ">")]))
    tokenizer.add_special_tokens(["<>"])
    generator = Generator(MODELS["byte_level"]["manifest"], tokenizer.to_str(), "{{ messages[0].content }}", None)
    with pytest.raises(KilnError, match="only as a control token"):
        generator.template.encode([{"role": "user", "content": "a<>"}])


@pytest.mark.parametrize(
    "source",
    ["{{ raise_exception.__globals__.keys() }}", "{{ messages.append(1) }}", "{% include 'pyproject.toml' %}"],
)
def test_templates_run_in_a_sandbox(source):
    with pytest.raises(KilnError, match="refused these messages"):
        toy_generator("byte_level", template=source).template.render(TURNS)


def test_tojson_keeps_order_and_characters():
    rendered = toy_generator("byte_level", template="{{ messages | tojson(indent=1) }}").template.render(TURNS)
    assert rendered == json.dumps(TURNS, ensure_ascii=False, indent=1)

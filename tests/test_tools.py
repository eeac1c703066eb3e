"""Tool calls through published templates, in both runtimes, and on a real model."""

import json
import random
import re

import pytest
from tokenizers import Tokenizer

import kilnlm
from kilnlm.reply import join_chunks
from kilnlm_compile.tokenizer import export_tokenizer
from structured_cases import MESSAGES, held_to, in_node, in_python, request, tool, validate
from text_cases import FORMATS, manifest_of, published, spell, toy_files

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
}
TOOLS = [tool("get_weather", WEATHER, description="Gives the weather forecast for a city."), tool("get_time")]
CALL = {"name": "get_weather", "arguments": '{"city": "Oslo", "days": 2}'}
HISTORY = [
    *MESSAGES,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "call_from_elsewhere", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "call_from_elsewhere", "content": "Rain"},
]
# For each template: a format whose special tokens it needs, and how it writes the call.
HERMES = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
LLAMA = '{"name": "get_weather", "parameters": {"city": "Oslo", "days": 2}}'
MISTRAL = '[{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}, "id": "call00000"}]'
NATIVE = {
    "qwen2.5": ("hermes", HERMES),
    "qwen3": ("hermes", HERMES),
    "qwen3-early": ("hermes", HERMES),
    "hermes-3.tool_use": ("hermes", HERMES),
    "llama-3.1": ("llama", LLAMA),
    "llama-3.2": ("llama", LLAMA),
    "mistral-v0.3": ("mistral", "[TOOL_CALLS] " + MISTRAL),
    "mistral-nemo": ("mistral", "[TOOL_CALLS]" + MISTRAL),
}


@pytest.mark.parametrize(
    "pattern", ["qwen3$|llama-3.2|mistral-v0.3|smollm2", pytest.param("", marks=pytest.mark.thorough)]
)
def test_published_templates_take_tools(pattern):
    jobs, names = [], []
    for path in sorted(published("templates").glob("*.jinja")):
        if not re.match(pattern, path.stem):
            continue
        form, written = NATIVE.get(path.stem, ("plain", HERMES))
        source = path.read_text("utf-8")
        template = {"default": FORMATS["plain"]["template"], "tool_use": source} if "tool_use" in path.stem else source
        files = toy_files("byte_level", format=form, template=template, manifest={"context_length": 4096})
        said = spell(files[1], written + "<|im_end|>")
        forced = request(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get_weather"}})
        jobs.append(
            (
                files,
                [request(said, HISTORY, tools=TOOLS), request(said, HISTORY, tools=TOOLS, tool_choice="none"), forced],
            )
        )
        names.append((path.stem, written, Tokenizer.from_str(files[1])))
    python, node = in_python(*jobs), in_node(*jobs)
    assert [answer.get("prompt", answer) for answer in python] == [answer.get("prompt") for answer in node]
    for answers in (python, node):
        for index, (name, written, reference) in enumerate(names):
            offered, withheld, forced = answers[3 * index : 3 * index + 3]
            prompts = [reference.decode(one["prompt"], skip_special_tokens=False) for one in (offered, withheld)]
            assert all(written in prompt and "Rain" in prompt for prompt in prompts), name
            assert ["weather forecast" in prompt for prompt in prompts] == [True, False], name
            assert ("You can call these functions" not in prompts[0]) == (name in NATIVE), name
            assert (offered["text"], offered["calls"], withheld["calls"]) == ("", [CALL], []), name
            assert (forced["text"], len(forced["calls"]), forced["finish_reason"]) == ("", 1, "tool_calls"), name
            validate(forced["calls"][0]["arguments"], WEATHER)


def test_tools_that_the_template_fails_on_are_listed_as_text():
    source = published("templates/hermes-3.tool_use.jinja").read_text("utf-8")
    template = {"default": FORMATS["plain"]["template"], "tool_use": source}
    files = toy_files("byte_level", format="hermes", template=template, manifest={"context_length": 4096})
    tools = [tool("get_weather", {"properties": {"city": {"type": ["string", "null"]}}})]
    job = files, [request(spell(files[1], HERMES + "<|im_end|>"), tools=tools)]
    (answer,) = in_python(job)
    assert [answer] == in_node(job)
    assert '["string", "null"]' in Tokenizer.from_str(files[1]).decode(answer["prompt"])
    assert answer["calls"] == [CALL]


def test_what_is_not_a_call_is_never_lost():
    rng, jobs, texts = random.Random(0), [], []
    call = '{"name": "get_time", "arguments": {"a": "😀}"}}'
    for form, marker in [("hermes", "<tool_call>"), ("llama", "<|python_tag|>"), ("mistral", "[TOOL_CALLS]")]:
        files, requests = toy_files("byte_level", format=form), []
        parts = [marker] * 5 + [call] * 4 + [call[:-1], call[:20], marker[:4], "</tool_call>", "</t", *'\n []{}",<aé']
        spelled = {part: spell(files[1], part) for part in parts}
        for _ in range(100):
            chosen = rng.choices(parts, k=rng.randrange(7))
            texts.append("".join(chosen))
            requests.append(request([*(token for part in chosen for token in spelled[part]), 271], tools=TOOLS))
        jobs.append((files, requests))
    answers = in_python(*jobs)
    assert answers == in_node(*jobs)
    assert sum(bool(answer["calls"]) for answer in answers) > 20
    for text, answer in zip(texts, answers, strict=True):
        if not answer["calls"]:
            assert answer["text"] == text
        elif "python_tag" not in text and not text.lstrip().startswith("{"):
            kept = answer["text"] + "".join(one["arguments"] for one in answer["calls"])
            assert [kept.count(letter) for letter in "😀é"] == [text.count(letter) for letter in "😀é"]


@pytest.mark.thorough
@pytest.mark.parametrize("run", [in_python, in_node])
@pytest.mark.parametrize(("tokenizer", "template"), [("mistral-v0.2", "mistral-v0.3"), ("qwen2", "qwen2.5")])
def test_random_calls_in_a_published_vocabulary_are_valid(run, tokenizer, template):
    folder = published(f"tokenizers/{tokenizer}")
    export = export_tokenizer(folder)
    source = published(f"templates/{template}.jinja").read_text("utf-8")
    files = manifest_of(export), export.files["tokenizer.json"].decode(), source
    for answer in run((files, [request(tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)] * 10)):
        assert (answer["text"], len(answer["calls"])) == ("", 1)
        validate(answer["calls"][0]["arguments"], WEATHER)


@pytest.mark.thorough
def test_a_model_that_knows_no_tools_calls_one_and_uses_its_result(real_artifact):
    messages = [{"role": "user", "content": "What will the weather be in Paris for the next 3 days?"}]
    with kilnlm.load(real_artifact(), "cpu", threads=1) as model:

        def ask(**options):
            return join_chunks(model.chat(messages, temperature=0, max_tokens=80, **options))

        validate(ask(response_format=held_to(WEATHER)).text, WEATHER)
        called = ask(tools=TOOLS, tool_choice="required")
        call = called.tool_calls[0]
        assert (called.text, called.finish_reason, call["function"]["name"]) == ("", "tool_calls", "get_weather")
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris", "days": 3}
        messages.append({"role": "assistant", "content": called.text, "tool_calls": called.tool_calls})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Heavy snow every day"})
        assert "snow" in ask(tools=TOOLS).text.lower()

"""Chat templates in both runtimes, against transformers, and the rule that message text is never a control token."""

import json
import random
from datetime import datetime

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from kilnlm import KilnError
from kilnlm.generation import Generator
from kilnlm.template_files import templates_folder
from kilnlm_compile.tokenizer import export_tokenizer
from template_rig import SPECIAL, TAGS, TOKENIZERS, UNMARKED, in_both, in_node, in_python, job, template_of
from text_cases import CONFORMANCE, MODELS, PUBLISHED, chat, generator_of, published, random_texts

CASES = json.loads((CONFORMANCE / "templates.json").read_text("utf-8"))
SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(PUBLISHED.glob("templates/*.jinja"))}
BUILT_IN = {path.stem: path.read_text("utf-8") for path in sorted(templates_folder().glob("*.jinja"))}
NO_SYSTEM = {"gemma-2", "mistral-v0.2-early", "phi-3-mini-early"}
WITH_TOOLS = {"hermes-3.tool_use", "llama-3.1", "llama-3.2", "mistral-nemo", "mistral-v0.3", "qwen2.5", "qwen3"}
WITH_TOOLS |= {"qwen3-early"}
needs_published = pytest.mark.skipif(not SOURCES, reason=f"needs {PUBLISHED}")

TURNS = chat(
    " What is 4 ½ in 日本語?\n",
    "<think>\n A fraction. \n</think>\n\n  四と二分の一\x85",
    "And {{ 7 * 7 }}?",
    system="Be brief. /no_think\ufeff",
)
PROPERTIES = {
    "kiln": {"type": "string", "description": ' Its "name", <in> 日本語. '},
    "cones": {"type": "array", "items": {"type": "integer"}},
    "rate": {"type": ["number", "string"], "minimum": 1e-7, "maximum": 2.5, "default": None},
    "notes": {"type": "object", "additionalProperties": {"type": "boolean"}},
    "any": {"anyOf": [{"type": "string"}, {"enum": [1, True]}]},
}
TOOLS = [
    {"name": "fire", "description": "Fires a kiln.", "parameters": {"type": "object", "properties": PROPERTIES}},
    {"name": "wait", "description": "Waits.", "parameters": {"type": "object"}},
]
TOOLS = [{"type": "function", "function": function} for function in TOOLS]


def calling(*arguments, content=""):
    functions = [{"name": "fire", "arguments": each} for each in arguments]
    calls = [{"id": f"abcdefgh{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    results = [{"role": "tool", "content": '{"ok": "é"}', "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


ONE, TWO = calling({"kiln": "é\n", "cones": [6], "rate": 1.5e-5}), calling({}, {"kiln": "b"}, content="Both.")
PLAIN = [TURNS[1:2], TURNS[:2], TURNS[1:], TURNS, TURNS[1:3], chat("Again", "Yes", "Again")]
REQUESTS = [(messages, None, {}) for messages in PLAIN] + [(messages, TOOLS, {}) for messages in PLAIN]
REQUESTS += [([*TURNS[1:2], *rest], TOOLS, {}) for rest in (ONE[:1], ONE, TWO, ONE + TURNS[2:], ONE + ONE)]
REQUESTS += [(TURNS[:2] + ONE, TOOLS, {}), (TURNS[1:2] + ONE, None, {})]
REQUESTS += [(TURNS[1:], None, {"enable_thinking": False, "builtin_tools": ["code_interpreter", "search"]})]
REQUESTS += [(TURNS[1:3], None, {"add_generation_prompt": False, "date_string": "1 May"})]


def exported_template(folder):
    return generator_of(export_tokenizer(folder)).template


@pytest.fixture(scope="module", params=[in_python, in_node])
def results(request):
    jobs = [
        job(case.get("template", MODELS[case["model"]]["template"]), [case["call"]], case["model"]) for case in CASES
    ]
    return {case["name"]: result for case, (result,) in zip(CASES, request.param(jobs), strict=True)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_conformance(case, results):
    result = results[case["name"]]
    if "error" in case:
        assert case["error"] in result["error"]
    elif "tokens" in case:
        assert list(map(Tokenizer.from_str(TOKENIZERS[case["model"]]).id_to_token, result)) == case["tokens"]
    else:
        assert result == ([case["call"][1][index] for index in case["kept"]] if "kept" in case else case["result"])


@needs_published
def test_published_templates_render_and_encode_as_in_transformers():
    library = Tokenizer.from_str(TOKENIZERS["all"])
    reference = PreTrainedTokenizerFast(tokenizer_object=library, bos_token="<s>", eos_token="</s>")
    calls = [[method, *request] for request in REQUESTS for method in ("render", "encode")]
    for name, found in zip(SOURCES, in_both([job(source, calls) for source in SOURCES.values()]), strict=True):
        for (messages, tools, variables), text, ids in zip(REQUESTS, found[::2], found[1::2], strict=True):
            if name in NO_SYSTEM and messages[0]["role"] == "system":
                messages = chat(f"{messages[0]['content']}\n\n{messages[1]['content']}") + messages[2:]
            settings = {"add_generation_prompt": True, "tokenize": False} | variables
            try:
                expected = reference.apply_chat_template(messages, tools, chat_template=SOURCES[name], **settings)
            except (TemplateError, TypeError):
                assert "refused these messages" in text["error"], name
                assert name not in WITH_TOOLS or not tools or TWO[0] in messages
                continue
            assert text == expected, name
            if name in WITH_TOOLS or not (tools or messages[-1]["role"] == "tool"):
                assert ids == library.encode(expected).ids, name
            else:
                assert "no place for tools" in ids["error"], name


@needs_published
def test_what_published_templates_tell_of_themselves():
    roles = [(None, "system"), ("system", "user"), (None, "user"), ("user", "assistant"), ("assistant", "user")]
    calls = [
        ["family"],
        ["takes_system"],
        ["takes_tools"],
        ["prefix", "tool", "assistant"],
        ["suffix", "tool", "assistant"],
    ]
    calls += [[side, role, after] for after, role in roles for side in ("prefix", "suffix")]
    sources = {name: source for name, source in SOURCES.items() if name != "hermes-3.tool_use"}
    found = dict(zip(sources, in_both([job(source, calls) for source in sources.values()]), strict=True))
    families = {"llama-2": "llama2", "llama-3": "llama3", "phi": "phi3", "qwen": "chatml", "smollm": "chatml"}
    for name, (family, system, tools, _, _, *sides) in found.items():
        assert family == next((v for start, v in families.items() if name.startswith(start)), name.split("-")[0])
        assert (system, tools) == (name not in NO_SYSTEM, name in WITH_TOOLS)
        render = template_of(job(sources[name], [])).render
        assert render(chat("U", system="S")).startswith("{}S{}{}U{}".format(*sides[:4])), name
        assert render(chat("U", "A", "V")).startswith("{}U{}{}A{}{}V{}".format(*sides[4:])), name
    assert found["qwen2.5"][3:5] == ["<|im_start|>user\n<tool_response>\n", "\n</tool_response><|im_end|>\n"]
    assert found["phi-3-mini-4k"][-4:] == ["<|assistant|>\n", "<|end|>\n", "<|user|>\n", "<|end|>\n"]
    assert found["llama-2-chat"][-4:] == [" ", " </s>", "<s>[INST] ", " [/INST]"]


@needs_published
def test_no_string_of_a_request_adds_a_control_token():
    names = [*SPECIAL, *UNMARKED, "<|im_end|>", "<|im_start|>"]
    fragments = [*names, "<|im_", "end|>", "<|im_/thinkend|>", "<", "|>", "s>", "</", "[INST", "]", " ", "\n", "1"]
    rng = random.Random(0)

    def request(name, hostile):
        def text():
            return "a" + "".join(rng.choices(fragments, k=4 * hostile))

        messages = chat(text(), text(), text(), system=text())
        messages[1]["name"] = text()
        if name not in WITH_TOOLS:
            return ["encode", messages]
        parameters = {"type": "object", "properties": {text(): {"type": "string", "description": text()}}}
        tool = {"type": "function", "function": {"name": text(), "description": text(), "parameters": parameters}}
        call, result = calling({text(): [text()]})
        call["tool_calls"][0]["function"]["name"] = text()
        result["content"] = text() + "".join(TAGS) * hostile
        return ["encode", [*messages, call, result], [tool], {"date_string": text()}]

    jobs = [job(source, [request(name, index > 0) for index in range(9)]) for name, source in SOURCES.items()]
    library = Tokenizer.from_str(TOKENIZERS["all"])
    for source, (plain, *hostile) in zip(SOURCES.values(), in_both(jobs), strict=True):
        controls = set(map(library.token_to_id, names + [tag for tag in TAGS if tag in source]))
        for ids in hostile:
            assert [token for token in ids if token in controls] == [token for token in plain if token in controls]


def test_built_in_templates_render_alike():
    calls = [["render", messages] for messages in (chat("a"), chat("a\n", " 😀", "c"), chat("a", "", "c", system="S"))]
    assert all(isinstance(text, str) for texts in in_both([job(s, calls) for s in BUILT_IN.values()]) for text in texts)


@needs_published
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("chatml", "smollm2"), ("llama3", "llama-3"), ("gemma", "gemma-2"), ("phi3", "phi-3-mini-4k"), ("zephyr",) * 2],
)
def test_built_in_formats_are_the_published_ones(ours, theirs):
    found = in_python([job(source, [["render", TURNS], ["family"]]) for source in (BUILT_IN[ours], SOURCES[theirs])])
    assert found[0] == found[1]


def test_old_turns_go_seldom_and_the_rest_fits():
    rng, history, calls, room = random.Random(0), chat(system="Be brief."), [], 600
    for _ in range(60):
        history += chat("a" * rng.randrange(20)) + (ONE if rng.random() < 0.1 else [])
        calls.append(["fit", list(history), room])
        history += [{"role": "assistant", "content": "b" * rng.randrange(20)}]
    enormous = chat("a" * 200_000, "b", "c")
    many = chat(*"a" * 5001)
    calls += [["fit", enormous, room], ["fit", many, room], ["encode", many]]
    (found,) = in_both([job(BUILT_IN["chatml"], calls)])
    template, cuts = template_of(job(BUILT_IN["chatml"], [])), []
    for (_, given, _), kept in zip(calls[:60], found, strict=False):
        cuts.append(len(given) - len(kept))
        assert (kept, kept[1]["role"]) == (given[:1] + given[cuts[-1] + 1 :], "user")
        assert len(template.encode([turn for turn in kept if turn not in ONE])) <= room
    assert cuts == sorted(cuts)
    assert 3 <= len(set(cuts)) <= 12
    assert found[60] == chat("c")
    assert room / 4 < len(template.encode(found[61])) <= room
    assert "the limit is 4096" in found[62]["error"]


def test_fitting_a_turn_encodes_as_much_however_long_the_conversation_is(monkeypatch):
    template, lengths, totals = template_of(job(BUILT_IN["chatml"], [])), [], []
    monkeypatch.setattr(template._tokenizer, "check", lambda text: lengths.append(len(text)))
    for turns in 60, 600:
        messages = chat(*(f"Fire {1000 + index}." for index in range(2 * turns + 1)))
        template.fit(messages[:-2], 400)
        lengths.clear()
        assert template.fit(messages, 400)[-1] == messages[-1]
        totals.append(sum(lengths))
    assert 0 < totals[1] < 2 * totals[0]


def test_dates_are_written_as_python_writes_them():
    pattern, before = "%a %A %d %b %B %m %Y %H %%", datetime.now()
    ((text,),) = in_node([job(f"{{{{ strftime_now('{pattern}') }}}}", [["render", chat("")]])])
    assert text in (before.strftime(pattern), datetime.now().strftime(pattern))


@pytest.mark.parametrize("value", [{1: 2}, float("nan"), b"a", print, {"a"}])
def test_only_json_reaches_a_template(value):
    with pytest.raises(KilnError, match="only JSON values"):
        template_of(job("{{ a }}", [])).render(chat("a"), None, {"a": [value]})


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
    generator = Generator(MODELS["byte_level"]["manifest"], tokenizer.to_str(), "{{ messages[0].content }}")
    with pytest.raises(KilnError, match="only as a control token"):
        generator.template.encode([{"role": "user", "content": "a<>"}])

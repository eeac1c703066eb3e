"""OpenAI's own client against a real server, compared with the Python API."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from servers import CHAT, COMPLETIONS, HELLO

GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
RANDOM = {"model": "any", "temperature": 1, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
TEXT = "The potter stacks the kiln, né 窯"


class Firing(pydantic.BaseModel):
    glaze: Literal["ash", "salt"]
    hot: bool


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def test_a_chat_is_the_models_own_reply(server, client):
    (expected,) = server.model.batch([stream := server.model.chat(HELLO, temperature=0, max_tokens=12)])
    server.model.reset()
    raw = client.chat.completions.with_raw_response.create(messages=HELLO, **GREEDY)
    completion = ChatCompletion.model_validate_json(raw.text)
    assert (texts(completion), completion.choices[0].finish_reason) == ([expected.text], expected.finish_reason)
    assert completion.model == client.models.list().data[0].id == client.models.retrieve("tiny").id
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (stream.prompt_tokens, stream.completion_tokens)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.prompt_tokens_details.cached_tokens == 0

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    again = client.chat.completions.create(messages=parts, model="other", temperature=0, max_completion_tokens=12)
    assert again.usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_events_join_to_the_whole_reply(server, client):
    request = {"messages": HELLO, "n": 3, "seed": 5, "logprobs": True, "top_logprobs": 2, **RANDOM}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        joined = [event.snapshot for event in stream if event.type == "chunk"][-1]
    assert texts(joined) == texts(whole)
    assert joined.usage.completion_tokens == whole.usage.completion_tokens == 36
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert ours.finish_reason == theirs.finish_reason == "length"
        assert [entry.bytes for entry in ours.logprobs.content] == [entry.bytes for entry in theirs.logprobs.content]
        assert [len(entry.top_logprobs) for entry in theirs.logprobs.content] == [2] * 12


def test_events_have_openais_form(server):
    response = server.call(CHAT, {"messages": HELLO, "max_tokens": 5, "stream": True})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = response.content.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [bool(chunk.choices[0].finish_reason) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_each_choice_has_a_seed_of_its_own(client):
    def sample(**options):
        return texts(client.chat.completions.create(messages=HELLO, **RANDOM, **options))

    three = sample(n=3, seed=1)
    assert three == sample(n=3, seed=1)
    assert three[:2] == sample(seed=1) + sample(seed=(1 + 0x9E3779B97F4A7C15) % 2**53)
    assert len({*three, *sample(n=3, seed=2), *sample(n=3)}) == 9


def test_choices_share_one_rendering_and_one_prefill(server, client, monkeypatch):
    encode, calls = server.model.template.encode, []
    monkeypatch.setattr(server.model.template, "encode", lambda *given: calls.append(given) or encode(*given))
    server.model.reset()
    before = server.metrics()["cached_tokens_total"]
    usage = client.chat.completions.create(messages=[{"role": "user", "content": TEXT * 4}], n=4, **RANDOM).usage
    assert len(calls) == 1
    assert server.metrics()["cached_tokens_total"] - before == 3 * (usage.prompt_tokens - 1)


def test_a_schema(client):
    completion = client.chat.completions.parse(model="any", messages=HELLO, response_format=Firing, seed=0, n=2)
    assert [type(choice.message.parsed) for choice in completion.choices] == [Firing] * 2


def test_a_tool_call_and_its_answer(client):
    # The model's context has no room for a longer description.
    schema = {"properties": {"hot": {"type": "boolean"}}, "required": ["hot"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "Firing", "parameters": schema, "strict": True}}]
    request = {"model": "any", "messages": HELLO, "tools": tools, "seed": 0}
    request["tool_choice"] = {"type": "function", "function": {"name": "Firing"}}
    whole = client.chat.completions.parse(**request).choices[0]
    with client.chat.completions.stream(**request) as stream:
        joined = stream.get_final_completion().choices[0]
    for choice in whole, joined:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "Firing")
        assert call.function.parsed_arguments == whole.message.tool_calls[0].function.parsed_arguments
        assert call.function.parsed_arguments in ({"hot": True}, {"hot": False})
    assert whole.message.content is None

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Fired."}
    answer = client.chat.completions.create(messages=[*HELLO, whole.message, result], **RANDOM)
    assert answer.choices[0].finish_reason == "length"


def test_prompts_as_text_or_ids_alone_or_in_lists(server, client):
    ids, other = server.model.tokenizer.encode(TEXT), [5, 6, 7]
    replies = server.model.batch(server.model.generate(each, temperature=0, max_tokens=12) for each in (ids, other))
    first, second = (reply.text for reply in replies)
    for prompt, expected in (TEXT, [first]), (ids, [first]), ([TEXT] * 2, [first] * 2), ([ids, other], [first, second]):
        assert [choice.text for choice in client.completions.create(prompt=prompt, **GREEDY).choices] == expected
    completion = client.completions.create(prompt=[ids, other], n=2, **GREEDY)
    assert [(each.index, each.text) for each in completion.choices] == list(enumerate([first, first, second, second]))
    assert completion.usage.prompt_tokens == len(ids) + len(other)
    for unsaid in {}, {"max_tokens": None}:
        completion = client.completions.create(model="any", prompt=TEXT, extra_body={"ignore_eos": True}, **unsaid)
        assert completion.usage.completion_tokens == 16


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_an_echo_scores_the_prompt(server, client, max_tokens):
    text = f"<|im_start|>{TEXT}"
    request = RANDOM | {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "seed": 0}
    choice = client.completions.create(**request).choices[0]
    ids, scores = server.model.tokenizer.encode(text), choice.logprobs
    logits = server.model.logits(ids)[:-1]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert choice.text.startswith(text)
    assert {len(column) for column in scores.model_dump().values()} == {len(ids) + max_tokens}
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=1e-3)
    assert [max(top.values()) for top in scores.top_logprobs[1 : len(ids)]] == pytest.approx(expected.max(1), abs=1e-3)
    for token, offset in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False):
        assert text.startswith(token, offset) or token.startswith("bytes:\\x")
    assert scores.text_offset[len(ids) :][:1] == [len(text)][:max_tokens]

    events = [event.choices[0] for event in client.completions.create(**request, stream=True)]
    assert "".join(event.text for event in events) == choice.text
    assert [offset for event in events for offset in event.logprobs.text_offset] == scores.text_offset
    assert events[-1].finish_reason == choice.finish_reason == "length"


def test_a_scored_prompt_is_followed_by_one_entry_even_for_a_stop_token(client):
    request = GREEDY | {"max_tokens": 1, "logit_bias": {"2": 100}}
    scores = client.completions.create(prompt=[5, 6], echo=True, logprobs=1, **request).choices[0].logprobs
    assert scores.tokens[2:] == ["<|im_end|>"]


def test_a_full_context_can_be_scored_but_not_continued(server, client):
    request = {"model": "any", "prompt": [5] * server.model.context_length, "echo": True, "logprobs": 0}
    assert client.completions.create(**request, max_tokens=0).usage.total_tokens == server.model.context_length
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(**request)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("words", [600, 100_000])
def test_a_long_chat_is_refused_before_any_event(client, words):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "x " * words}], stream=True)
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")


def test_parameters_that_change_nothing(client):
    idle = {"user": "me", "store": False, "metadata": {"a": "b"}, "modalities": ["text"], "audio": None, "n": 1}
    plain = client.chat.completions.create(messages=HELLO, **GREEDY)
    assert texts(client.chat.completions.create(messages=HELLO, **GREEDY, **idle)) == texts(plain)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "store", True),
        (CHAT, "reasoning_effort", "high"),
        (CHAT, "modalities", ["audio"]),
        (CHAT, "self", 1),
        (CHAT, "temperature", -1),
        (CHAT, "max_tokens", 0),
        (CHAT, "max_completion_tokens", 2),
        (CHAT, "n", 0),
        (CHAT, "n", 129),
        (CHAT, "n", True),
        (CHAT, "stream", "yes"),
        (CHAT, "stream_options", {"continuous_usage_stats": True}),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "top_logprobs", 2),
        (COMPLETIONS, "prompt", None),
        (COMPLETIONS, "prompt", ["a"] * 129),
    ],
)
def test_other_parameters_are_refused_by_name(server, path, name, value):
    request = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    error = server.refusal(path, request | {"max_tokens": 1, name: value})
    assert error["status"] == 400
    assert name.removesuffix("s") in error["message"].lower()


def test_a_client_that_offers_http_2_as_javas_does(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.call(CHAT, {"messages": HELLO, "max_tokens": 1}, offer).status == 200


def test_unknown_routes_and_models(server, client):
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("other")
    assert caught.value.code == "model_not_found"
    statuses = [server.refusal(*call)["status"] for call in [("/v1/embeddings", {}), ("/completions", {}), (CHAT,)]]
    assert statuses == [404, 404, 405]


NAMES = """messages prompt n stream stream_options echo logprobs top_logprobs best_of seed stop logit_bias temperature
max_completion_tokens response_format tools tool_choice parallel_tool_calls chat_template_kwargs""".split()  # noqa: SIM905
WORDS = st.sampled_from(["role", "user", "content", "type", "function", "name", "json_schema", "schema", "1", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from([0.5, 1e300, 10**30, ""]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([CHAT, COMPLETIONS]), st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=2))
def test_any_json_is_answered_or_refused(shared_server, path, changes):
    request = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    response = shared_server.call(path, request | {"max_tokens": 1} | changes)
    assert response.status in (200, 400), response.content
    assert response.content.endswith(b"[DONE]\n\n") or json.loads(response.content)

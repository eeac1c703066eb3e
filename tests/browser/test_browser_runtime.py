"""The browser runtime against the Python one, and what a token costs it."""

import json

import numpy as np
import pytest
from runtime_page import BATCH, Runtime, ids_of, prompt_of

import kilnlm
from checkpoints import TINY_CONFIG
from kilnlm.site import build_site

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "Hello there"}]
# The WebGPU specification's defaults, for the limits that bear on compute.
DEFAULT_LIMITS = {
    "maxBufferSize": 256 * 2**20,
    "maxStorageBufferBindingSize": 128 * 2**20,
    "maxStorageBuffersPerShaderStage": 8,
    "minStorageBufferOffsetAlignment": 256,
    "maxBindGroups": 4,
    "maxComputeWorkgroupStorageSize": 16 * 2**10,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupSizeY": 256,
    "maxComputeWorkgroupSizeZ": 64,
    "maxComputeWorkgroupsPerDimension": 65535,
}


def assert_default_device(runtime, *features):
    limits = runtime.on_gpu_thread(f"{list(DEFAULT_LIMITS)}.map((name) => probe.device.limits[name])")
    assert dict(zip(DEFAULT_LIMITS, limits, strict=True)) == DEFAULT_LIMITS
    # Every device outside compatibility mode lists this one.
    assert set(runtime.on_gpu_thread("[...probe.device.features]")) <= {"core-features-and-limits", *features}


def assert_cheap_tokens(counts, tokens, layers):
    assert 0 < counts["dispatches"] <= tokens * (5 * layers + 12)
    assert counts["buffers"] == counts["bindGroups"] == counts["pipelines"] == 0
    assert counts["bytesRead"] == 4 * tokens
    assert counts["writes"] == counts["submits"] == tokens
    assert counts["bytesWritten"] <= 8192 * tokens


def test_greedy_tokens_match_python_on_a_default_device(loaded, reference):
    assert_default_device(loaded, *["subgroups", "shader-f16"] * loaded.worker)
    assert len(loaded.page.workers) == loaded.worker
    for prompt in ["The potter stacks", prompt_of(1), prompt_of(BATCH + 3)]:
        assert loaded.generate(prompt, **GREEDY) == ids_of(reference.generate(prompt, **GREEDY))


def test_real_model_answers_on_wasm_and_then_from_the_cache(page, serve, real_artifact, tmp_path):
    [listing] = build_site([real_artifact("135M", "q4")], tmp_path / "site")
    server = serve(tmp_path / "site")
    runtime = Runtime(page, server, worker=True, device="auto").load(listing["url"])
    server.offline = True
    # Chromium may collect a cached response that is still being read.
    again = "(url) => { kilnlm.load(url, { worker: false }).then((loaded) => globalThis.model = loaded) }"
    runtime.open().run(again, listing["url"])
    runtime.wait_until(lambda: page.request_gc() or runtime.run("'model' in globalThis"))
    request = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    reply = runtime.run("(request) => model.chat.completions.create(request)", request | {"max_tokens": 12})
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert runtime.run("model.info.device.name") == "wasm"


@pytest.mark.thorough
def test_real_model_matches_python_within_the_budget(page, serve, real_artifact, tmp_path):
    artifact = real_artifact("135M", "q4")
    [listing] = build_site([artifact], tmp_path / "site")
    server = serve(tmp_path / "site")
    server.add_probe()
    runtime = Runtime(page, server, worker=True).load(listing["url"], portable=True)
    assert_default_device(runtime)
    prompt, options = "one, two, three,", GREEDY | {"max_tokens": 3}
    with kilnlm.load(artifact, device="webgpu", portable=True) as model:
        expected = list(model.generate(prompt, **options))
    chunks = runtime.run("([prompt, options]) => Array.fromAsync(model.generate(prompt, options))", [prompt, options])
    assert [chunk["token_ids"] for chunk in chunks] == [list(chunk.token_ids) for chunk in expected]
    assert chunks[0]["text"] == " four"
    counts = runtime.counts_during(lambda: runtime.generate([1], **GREEDY | {"max_tokens": 2}))
    assert_cheap_tokens(counts, tokens=2, layers=30)


def test_decoded_tokens_create_nothing_and_read_four_bytes(loaded):
    counts = loaded.counts_during(lambda: loaded.generate([5], max_tokens=8, temperature=1, ignore_eos=True))
    assert_cheap_tokens(counts, tokens=8, layers=TINY_CONFIG["num_hidden_layers"])


def test_next_step_is_queued_before_an_id_is_read(runtime):
    runtime.load().on_gpu_thread("probe.readsBeforePause = 0")

    def start():
        runtime.run("() => { model.generate([5], { max_tokens: 8 }).next() }")
        runtime.on_gpu_thread("probe.paused")

    counts = runtime.counts_during(start)
    assert (counts["writes"], counts["bytesRead"]) == (2, 0)


def test_a_long_step_is_cut_into_several_submits(loaded):
    def submits(ids):
        return loaded.counts_during(lambda: loaded.run("(ids) => model.logits(ids).then(Boolean)", ids))["submits"]

    assert submits([5, 6]) == submits([5]) + 1


def test_logits_match_python(loaded, reference):
    ids = prompt_of(BATCH + 3)
    rows = loaded.run("async (ids) => JSON.stringify((await model.logits(ids)).map((row) => [...row]))", ids)
    np.testing.assert_allclose(np.array(json.loads(rows)), reference.logits(ids), atol=0.01)


def test_seeded_sampling_matches_python(loaded, reference):
    replies = set()
    for options in [{"seed": 1}, {"seed": 2**40 + 1}, {"seed": -3, "top_k": 5}, {"seed": 4, "top_p": 0.6}]:
        options = GREEDY | {"temperature": 1.5, "top_k": 0, "top_p": 1} | options
        reply = loaded.generate("The fire", **options)
        assert reply == ids_of(reference.generate("The fire", **options))
        replies.add(tuple(reply))
    assert len(replies) == 4


def test_chat_completions_have_openai_shapes(loaded, reference):
    request = GREEDY | {"messages": MESSAGES, "model": "any", "n": 1, "stop": None}
    text = "".join(chunk.text for chunk in reference.chat(MESSAGES, **GREEDY))
    prompt_tokens = len(reference.template.encode(MESSAGES))
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 8, "total_tokens": prompt_tokens + 8}

    whole = loaded.run("(request) => model.chat.completions.create(request)", request)
    assert whole["usage"].pop("extra")["decode_tokens_per_s"] > 0
    assert (whole["object"], whole["usage"]) == ("chat.completion", usage)
    assert whole["choices"] == [
        {"index": 0, "message": {"role": "assistant", "content": text}, "logprobs": None, "finish_reason": "length"}
    ]

    request |= {"stream": True, "stream_options": {"include_usage": True}}
    request["max_completion_tokens"] = request.pop("max_tokens")
    script = "async (request) => Array.fromAsync(await model.chat.completions.create(request))"
    *chunks, last = loaded.run(script, request)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(last["id"], "chat.completion.chunk")}
    assert choices[0]["delta"]["role"] == "assistant"
    assert "".join(choice["delta"]["content"] for choice in choices) == text
    assert [choice["finish_reason"] for choice in choices] == [None] * 7 + ["length"]
    del last["usage"]["extra"]
    assert (last["choices"], last["usage"]) == ([], usage)


def test_bad_requests_are_refused_by_name_and_leave_the_model_usable(loaded, reference):
    create = "(request) => failure(model.chat.completions.create(request))"
    for bad in [
        {"tools": 1},
        {"n": 0},
        {"audio": {}},
        {"temperature": -1},
        {"max_completion_tokens": 3},
        {"messages": []},
    ]:
        error = loaded.run(create, GREEDY | {"messages": MESSAGES, "stream": True} | bad)
        assert error.startswith("KilnError") and next(iter(bad)) in error
    too_long = loaded.run("(ids) => failure(collect(model.generate(ids)))", prompt_of(600))
    assert too_long == "ContextLengthError: The prompt has 600 tokens, but the model's context holds 512."
    assert loaded.run("failure(model.logits([301]))").startswith("KilnError: A token id")
    assert loaded.generate([5], **GREEDY) == ids_of(reference.generate([5], **GREEDY))


def test_interleaved_and_abandoned_streams_stay_right(loaded, reference):
    prompts = [prompt_of(5), prompt_of(3) + prompt_of(2, step=11)]
    script = """async ([prompts, options]) => {
      await model.generate([9], options).next();
      for await (const _ of model.generate([8], options)) break;
      const opened = prompts.map((prompt) => model.generate(prompt, options));
      const firsts = [await opened[0].next(), await opened[1].next()];
      const streams = opened.map(async (stream, at) => [...firsts[at].value.token_ids, ...(await collect(stream))]);
      await Promise.all([model.logits([1, 2]), model.reset()]);
      return Promise.all(streams);
    }"""
    expected = [ids_of(reference.generate(prompt, **GREEDY)) for prompt in prompts]
    assert loaded.run(script, [prompts, GREEDY]) == expected


def test_replies_that_are_asked_for_together_run_one_after_another(runtime):
    script = """async (options) => {
      const order = [];
      const read = async (id) => { for await (const _ of model.generate([id], options)) order.push(id) };
      await Promise.all([5, 6].map(read));
      return order;
    }"""
    runtime.server.add_probe("const wait = setTimeout; self.setTimeout = (end, length) => wait(end, 1000 * length)")
    assert runtime.load().run(script, GREEDY) == [5] * 8 + [6] * 8


def test_abort_stops_a_long_prompt_between_batches(loaded, reference):
    prompt = prompt_of(2 * BATCH + 1)
    loaded.on_gpu_thread("probe.waitsBeforePause = 0")

    def abort_midway():
        start = """(prompt) => {
          globalThis.stop = new AbortController();
          globalThis.outcome = failure(collect(model.generate(prompt, { signal: stop.signal })));
        }"""
        loaded.run(start, prompt_of(511))
        loaded.on_gpu_thread("probe.paused")
        assert loaded.run("stop.abort(), outcome").startswith("AbortError")
        # A round trip, after which a worker has heard of the abort.
        loaded.run("(messages) => model.template.encode(messages)", MESSAGES)
        loaded.on_gpu_thread("probe.resume()")
        loaded.run("model.reset()")

    assert loaded.counts_during(abort_midway)["writes"] == 2
    assert loaded.generate(prompt, **GREEDY) == ids_of(reference.generate(prompt, **GREEDY))

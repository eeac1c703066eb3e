"""The rest of a model's members: its template, its profile, and those that WebLLM's users call."""

import pytest
from runtime_page import Runtime, assert_refused

MESSAGES = [{"role": "system", "content": "Be brief."}, *[{"role": "user", "content": "Hello there"}] * 3]


@pytest.fixture(params=[True, False], ids=["worker", "page"])
def on_wasm(request, page, server):
    return Runtime(page, server, worker=request.param, device="wasm").load()


def test_template_agrees_with_python(on_wasm, reference):
    script = """async (messages) => {
      const { family, takesSystem, takesTools, encode, render, fit, prefix, suffix } = model.template;
      const reactive = new Proxy(messages.map((message) => new Proxy(message, {})), {});
      const asked = [encode(reactive), render(messages), fit(messages, 60), prefix("user"), suffix("user", "system")];
      return [family, takesSystem, takesTools, ...(await Promise.all(asked))];
    }"""
    template = reference.template
    assert on_wasm.run(script, MESSAGES) == [
        *(template.family, template.takes_system, template.takes_tools),
        *(template.encode(MESSAGES), template.render(MESSAGES), template.fit(MESSAGES, 60)),
        *(template.prefix("user"), template.suffix("user", "system")),
    ]
    assert_refused(on_wasm.run("failure(model.template.encode([{ role: 'user', content() {} }]))"), "KilnError", "")


def test_program_written_for_webllm_runs(on_wasm):
    script = """async (messages) => {
      const engine = model;
      const request = { messages, stream: true, stream_options: { include_usage: true }, ignore_eos: true };
      const chunks = [];
      for await (const chunk of await engine.chat.completions.create(request)) {
        if (chunks.push(chunk) === 5) engine.interruptGenerate();
      }
      const text = chunks.map((chunk) => chunk.choices[0]?.delta?.content ?? "").join("");
      const kept = text === (await engine.getMessage());
      await engine.resetChat();
      const next = await engine.chatCompletion({ messages, max_tokens: 2, ignore_eos: true });
      const plain = await engine.completions.create({ prompt: "The fire", max_tokens: 2, ignore_eos: true });
      await engine.unload();
      const ends = [chunks.at(-2), next, plain].map(({ choices }) => choices[0].finish_reason);
      return [ends, chunks.at(-1).usage.completion_tokens <= 5, kept, await failure(engine.resetChat())];
    }"""
    *results, ended = on_wasm.run(script, MESSAGES)
    assert results == [["abort", "length", "length"], True, True]
    assert ended.startswith("DisposedError")


def test_profile_names_each_kernel_and_leaves_an_open_stream_right(page, server):
    script = """async () => {
      const options = { max_tokens: 6, temperature: 0, ignore_eos: true };
      const expected = await collect(model.generate([5, 6], options));
      const stream = model.generate([5, 6], options);
      const first = (await stream.next()).value.token_ids;
      const stopped = await failure(model.profile({ signal: AbortSignal.abort() }));
      const times = await model.profile();
      return { expected, got: [...first, ...(await collect(stream))], stopped, times, info: model.info.device };
    }"""
    result = Runtime(page, server, worker=True, device="wasm").load().run(script)
    assert result["got"] == result["expected"]
    assert result["stopped"].startswith("AbortError")
    phases = {(time["phase"], time["variant"]) for time in result["times"]}
    assert phases == {(phase, result["info"]["variant"]) for phase in ("prefill", "decode")}
    assert all(time["microseconds"] >= 0 and time["launches"] > 0 for time in result["times"])

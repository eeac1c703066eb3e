import assert from "node:assert/strict";
import { test } from "node:test";
import { Tokenizer } from "@huggingface/tokenizers";
import { Completions, TextCompletions } from "../src/completions.ts";
import { collect, ScriptedSource, spell, toyFiles, toyGenerator } from "./scripted.ts";

const messages = [{ role: "user", content: "Hi" }];
const reference = new Tokenizer(JSON.parse(toyFiles("byte_level")[1]), {});

function endpoints(text: string) {
  const source = new ScriptedSource(spell(reference, `${text}<|im_end|>`));
  const generator = toyGenerator("byte_level", source, { format: "hermes" });
  const opened = [];
  const open = async (input, { signal: _, ...options }) => {
    opened.push(options);
    const { prompt, chunks } = await generator.open(input, options);
    return { promptTokens: prompt.length, chunks };
  };
  return { chat: new Completions("toy", open), text: new TextCompletions("toy", open), opened };
}

test("choices have seeds of their own, and usage counts the prompt once", async () => {
  const { chat, opened } = endpoints("ab#c");
  const { choices, usage, object, model } = await chat.create({ messages, n: 3, seed: 7, stop: "#" });
  const choice = { message: { role: "assistant", content: "ab" }, logprobs: null, finish_reason: "stop" };
  assert.deepEqual(
    choices,
    [0, 1, 2].map((index) => ({ index, ...choice })),
  );
  assert.deepEqual([object, model, opened[0].seed], ["chat.completion", "toy", 7]);
  assert.equal(new Set([8, ...opened.map((options) => options.seed)]).size, 4);
  const { extra, ...counts } = usage;
  assert.deepEqual(counts, { prompt_tokens: 4, completion_tokens: 9, total_tokens: 13 });
  assert.ok(Object.values(extra).every(Number.isFinite));
});

test("a stream has the same text and log-probabilities, and then the usage", async () => {
  const { chat } = endpoints("aé");
  const request = { messages, n: 2, logprobs: true, top_logprobs: 1 };
  const whole = await chat.create(request);
  const pieces = await collect(
    await chat.create({ ...request, stream: true, stream_options: { include_usage: true } }),
  );
  const last = pieces.pop();
  assert.deepEqual([last.choices, last.usage.total_tokens], [[], whole.usage.total_tokens]);
  for (const { index, message, logprobs } of whole.choices) {
    const own = pieces.flatMap((piece) => piece.choices).filter((choice) => choice.index === index);
    assert.deepEqual(
      own.map((choice) => choice.delta.role),
      ["assistant", undefined, undefined],
    );
    assert.equal(own.map((choice) => choice.delta.content).join(""), message.content);
    assert.deepEqual(
      own.flatMap((choice) => choice.logprobs.content),
      logprobs.content,
    );
    assert.deepEqual(
      logprobs.content.flatMap((entry) => entry.bytes),
      [...Buffer.from("aé")],
    );
  }
});

test("a call comes in OpenAI's shapes, and its message can be sent back", async () => {
  const { chat } = endpoints('<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>');
  const request = { messages, tools: [{ type: "function", function: { name: "f" } }], tool_choice: "required" };
  const [{ message, finish_reason }] = (await chat.create(request)).choices;
  const call = { id: message.tool_calls[0].id, type: "function", function: { name: "f", arguments: "{}" } };
  assert.deepEqual([message, finish_reason], [{ role: "assistant", content: null, tool_calls: [call] }, "tool_calls"]);
  const result = { role: "tool", tool_call_id: call.id, content: "1" };
  const pieces = await collect(
    await chat.create({ ...request, messages: [...messages, message, result], stream: true }),
  );
  const deltas = pieces.flatMap((piece) => piece.choices[0].delta.tool_calls ?? []);
  assert.deepEqual(deltas, [{ ...call, index: 0, id: deltas[0].id }]);
});

test("WebLLM's own parameters work", async () => {
  const { chat, text, opened } = endpoints("1");
  const response_format = { type: "json_object", schema: '{"type": "integer"}' };
  const reply = await chat.create({ messages, response_format, extra_body: { enable_thinking: false } });
  assert.equal(reply.choices[0].message.content, "1");
  assert.deepEqual(opened[0].chat_template_kwargs, { enable_thinking: false });
  const { object, choices } = await text.create({ prompt: "Hi", max_completion_tokens: 1 });
  assert.deepEqual(
    [object, choices],
    ["text_completion", [{ index: 0, text: "1", logprobs: null, finish_reason: "length" }]],
  );
});

test("parameters that change nothing are accepted, and others are refused by name", async () => {
  const { chat } = endpoints("a");
  const idle = { model: "x", user: "u", metadata: { a: "b" }, store: false, modalities: ["text"], audio: null };
  assert.equal((await chat.create({ messages, ...idle })).choices[0].message.content, "a");
  const refused = { n: 129, store: true, audio: {}, stream: "yes", max_completion_tokens: 2, functions: [] };
  for (const [name, value] of Object.entries(refused)) {
    const named = { name: "KilnError", message: new RegExp(`\\b${name}\\b`) };
    await assert.rejects(chat.create({ messages, max_tokens: 1, [name]: value }), named);
  }
});

/** The cases that the Python runtime passes too. */

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { Tokenizer } from "@huggingface/tokenizers";
import { KilnError } from "../src/errors.ts";
import { joinChunks } from "../src/text/reply.ts";
import { CONFORMANCE, collect, readJson, ScriptedSource, spell, toyFiles, toyGenerator } from "./scripted.ts";

for (const file of readdirSync(new URL("cases/", CONFORMANCE))) {
  for (const item of readJson(`cases/${file}`)) test(`${file}: ${item.name}`, () => check(item));
}

async function check(item) {
  const [manifest, tokenizer] = toyFiles(item.model, item);
  const reference = new Tokenizer(JSON.parse(tokenizer), { clean_up_tokenization_spaces: false });
  const ids = (tokens: string | (string | number)[]) =>
    typeof tokens === "string"
      ? [...spell(reference, tokens), manifest.stop_token_ids[0]]
      : tokens.map((token) => (typeof token === "string" ? reference.token_to_id(token) : token));
  const source = new ScriptedSource();
  const generator = toyGenerator(item.model, source, item);
  const start = () => generator.open("messages" in item ? { messages: item.messages } : item.prompt, item.options);
  const run = async (reply) => {
    source.reply = ids(reply);
    return collect((await start()).chunks);
  };

  if (item.error)
    return assert.rejects(start, (error) => error instanceof KilnError && error.message.includes(item.error));
  if (item.tokens) return assert.deepEqual((await start()).prompt, ids(item.tokens));
  if (item.prompt_text) return assert.equal(reference.decode((await start()).prompt), item.prompt_text);
  if (item.sampling) {
    await run([]);
    const given = Object.keys(item.sampling).map((name) => [name, source.request.sampling[name]]);
    return assert.deepEqual(Object.fromEntries(given), item.sampling);
  }
  if (!item.allows) return checkReply(item, await run(item.reply), source.reply);
  for (const text of [...item.allows, ...item.forbids]) {
    assert.equal((await run(text)).length > 0, item.allows.includes(text), text);
  }
}

function checkReply(item, chunks, drawn) {
  const whole = joinChunks(chunks);
  if (item.logprobs) {
    const entries = item.logprobs.map(([token, bytes], at) => ({ id: drawn[at], token, bytes }));
    const expected = entries.map((one) => ({ ...one, logprob: -0.5, top_logprobs: [{ ...one, logprob: -9999 }] }));
    return assert.deepEqual(whole.logprobs, expected);
  }
  const reasons = chunks.map((chunk) => chunk.finish_reason);
  assert.deepEqual(reasons, [...Array(chunks.length - 1).fill(null), item.finish_reason]);
  if (item.calls) {
    const calls = item.calls.map(([name, given], index) => ({
      index,
      id: true,
      type: "function",
      function: { name, arguments: given },
    }));
    assert.equal(whole.text, item.text);
    return assert.deepEqual(
      whole.tool_calls.map((call) => ({ ...call, id: /^[A-Za-z0-9]{9}$/.test(call.id) })),
      calls,
    );
  }
  assert.deepEqual(
    chunks.map((chunk) => chunk.text),
    item.texts,
  );
  assert.deepEqual(whole.token_ids, drawn.slice(0, chunks.length - Number(item.finish_reason === "stop")));
}

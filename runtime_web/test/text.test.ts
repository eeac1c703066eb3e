import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { Tokenizer } from "@huggingface/tokenizers";
import { KilnError } from "../src/errors.ts";
import { Generator } from "../src/text/generation.ts";
import { collect, ScriptedSource } from "./scripted.ts";

const folder = new URL("../../tests/conformance/", import.meta.url);
const read = (path: string) => readFileSync(new URL(path, folder), "utf8");
const models = JSON.parse(read("models.json"));

function toyGenerator(name: string, source = new ScriptedSource([]), overrides = {}) {
  const { manifest, template } = { ...models[name], ...overrides };
  return new Generator({ ...models[name].manifest, ...manifest }, read(`tokenizers/${name}.json`), template, source);
}

const kilnError = (part: string) => (error: unknown) => error instanceof KilnError && error.message.includes(part);

for (const file of readdirSync(new URL("cases/", folder))) {
  for (const item of JSON.parse(read(`cases/${file}`))) {
    test(`${file}: ${item.name}`, async () => {
      const reference = new Tokenizer(JSON.parse(read(`tokenizers/${item.model}.json`)), {});
      const ids = (tokens: (string | number)[]) =>
        tokens.map((token) => (typeof token === "string" ? Number(reference.token_to_id(token)) : token));
      const source = new ScriptedSource(ids(item.reply ?? []));
      const generator = toyGenerator(item.model, source, item);
      const prompt = () => ("messages" in item ? generator.encodeChat(item.messages) : item.prompt);

      if (item.error) return assert.throws(() => generator.generate(prompt(), item.options), kilnError(item.error));
      if (item.tokens) return assert.deepEqual(generator.encodePrompt(prompt()), ids(item.tokens));
      const chunks = await collect(generator.generate(prompt(), item.options));
      if (item.sampling) return assert.deepEqual(source.sampling, item.sampling);
      const expected = item.texts.map((text: string, index: number) => {
        const finish_reason = index === item.texts.length - 1 ? item.finish_reason : null;
        return { text, token_ids: finish_reason === "stop" ? [] : [source.reply[index]], finish_reason };
      });
      assert.deepEqual(chunks, expected);
    });
  }
}

test("options that JSON cannot spell are refused", () => {
  const generator = toyGenerator("byte_level");
  for (const options of [{ temperature: Number.NaN }, { max_tokens: Infinity }, { seed: 1n }, { top_k: Symbol() }]) {
    assert.throws(() => generator.generate("Hi", options as object), kilnError("must be"));
  }
});

test("each request without a seed gets its own", async () => {
  const source = new ScriptedSource([]);
  const generator = toyGenerator("byte_level", source);
  const seeds = new Set();
  for (let request = 0; request < 3; request++) {
    await collect(generator.generate("Hi"));
    seeds.add(source.sampling?.seed);
  }
  assert.equal(seeds.size, 3);
});

test("ids may come in a typed array, and may fill the context where no reply is wanted", () => {
  assert.deepEqual(toyGenerator("byte_level").checkIds(new Int32Array(64).fill(7)), Array(64).fill(7));
});

test("an enormous prompt is refused by its length", () => {
  const generator = toyGenerator("sentencepiece");
  const content = "Hi ".repeat(5_000_000);
  assert.throws(() => generator.generate(content), kilnError("far longer"));
  assert.throws(() => generator.encodeChat([{ role: "user", content }]), kilnError("far longer"));
});

test("a stop token closes the source", async () => {
  const source = new ScriptedSource([5, 2, 5]);
  await collect(toyGenerator("sentencepiece", source).generate("Hi"));
  assert.equal(source.open, false);
});

test("a damaged tokenizer is named", () => {
  const { manifest } = models.byte_level;
  assert.throws(() => new Generator(manifest, "{", null, new ScriptedSource([])), kilnError("tokenizer is damaged"));
});

import assert from "node:assert/strict";
import { test } from "node:test";
import { Tokenizer as Library } from "@huggingface/tokenizers";
import { ContextLengthError, KilnError } from "../src/errors.ts";
import { Generator } from "../src/text/generation.ts";
import { createLibrary } from "../src/text/library.ts";
import { joinChunks } from "../src/text/reply.ts";
import { StopStrings } from "../src/text/text.ts";
import { collect, ScriptedSource, seeded, toyFiles, toyGenerator } from "./scripted.ts";

const kilnError = (part: string) => (error: unknown) => error instanceof KilnError && error.message.includes(part);
const random = seeded(0);
const below = (limit: number) => Math.floor(random() * limit);
const several = <T>(count: number, make: () => T) => Array.from({ length: count }, make);

function beforeFirstStop(text: string, stops: string[]) {
  for (let end = 0; end <= text.length; end++) {
    const lengths = stops.filter((stop) => text.endsWith(stop, end)).map((stop) => stop.length);
    if (lengths.length) return [text.slice(0, end - Math.max(...lengths)), true];
  }
  return [text, false];
}

test("text ends before a stop string however it is cut", () => {
  const word = (longest: number) => several(1 + below(longest), () => ["a", "b", "😀"][below(3)]).join("");
  for (let round = 0; round < 2000; round++) {
    const [strings, pieces] = [several(3, () => word(4) + word(2)), several(5, () => word(3))];
    const stops = new StopStrings(strings);
    const passed = pieces.map((piece, index) => (stops.found ? "" : stops.push(piece, index === 4)));
    assert.deepEqual([passed.join(""), stops.found], beforeFirstStop(pieces.join(""), strings));
    assert.ok(passed.every((piece) => piece.isWellFormed()));
  }
});

for (const model of ["byte_level", "sentencepiece"]) {
  test(`${model}: a reply is the decoded text up to a stop string`, async () => {
    const [manifest, tokenizer] = toyFiles(model);
    const reference = createLibrary(JSON.parse(tokenizer));
    const source = new ScriptedSource();
    const generator = toyGenerator(model, source);
    const words = ["Hi", " the", " ", "é", "😀", "日本", "\n"].map((word) => reference.encode(word).ids);
    for (let round = 0; round < 500; round++) {
      source.reply = several(6, () => (below(4) ? words[below(words.length)] : [3 + below(250)])).flat();
      const whole = reference.decode(source.reply, { skip_special_tokens: true });
      const part = (at: number) => [...whole].slice(at, at + 1 + below(4)).join("") + ["", "~"][below(2)];
      const stop = several(2, () => part(below(whole.length))).filter(Boolean);
      const options = { stop, max_tokens: source.reply.length, ignore_eos: true };
      const reply = joinChunks(await collect((await generator.open(manifest.stop_token_ids, options)).chunks));
      assert.deepEqual([reply.text, reply.finish_reason === "stop"], beforeFirstStop(whole, stop));
    }
  });
}

test("stop strings cost the same however long and many", (context) => {
  const stops = new StopStrings(Array.from({ length: 64 }, (_, at) => `${"a".repeat(960 + at)}b`));
  const text = `${"a".repeat(2000)}c`.repeat(2);
  const lookups = context.mock.method(Map.prototype, "has").mock;
  const passed = Array.from(text, (character) => stops.push(character, false));
  const count = lookups.callCount();
  lookups.restore();
  assert.equal(passed.join(""), text);
  assert.ok(count >= text.length && count < 3 * text.length);
});

test("options that JSON cannot spell are refused", async () => {
  const generator = toyGenerator("byte_level");
  for (const options of [{ temperature: Number.NaN }, { max_tokens: Infinity }, { seed: 1n }, { top_k: Symbol() }]) {
    await assert.rejects(generator.open("Hi", options as object), kilnError("must be"));
  }
  const cycle = { anyOf: [] };
  cycle.anyOf.push(cycle, cycle);
  for (const schema of [{ maximum: Number.NaN }, { const: 1n }, cycle]) {
    const response_format = { type: "json_schema", json_schema: { schema } };
    await assert.rejects(generator.open("Hi", { response_format }), kilnError("The schema of response_format is"));
  }
});

test("each request without a seed gets its own", async () => {
  const source = new ScriptedSource();
  const generator = toyGenerator("byte_level", source);
  const seeds = new Set();
  for (let request = 0; request < 3; request++) {
    await collect((await generator.open("Hi")).chunks);
    seeds.add(source.request.sampling.seed);
  }
  assert.equal(seeds.size, 3);
});

test("ids may come in a typed array, and may fill the context where no reply is wanted", () => {
  assert.deepEqual(toyGenerator("byte_level").checkIds(new Int32Array(64).fill(7)), Array(64).fill(7));
});

test("a prompt that does not fit has an error of its own", async () => {
  const generator = toyGenerator("sentencepiece");
  const content = "Hi ".repeat(5_000_000);
  for (const input of [content, { messages: [{ role: "user", content }] }, Array(64).fill(7), Array(65).fill(7)]) {
    await assert.rejects(generator.open(input), ContextLengthError);
  }
});

test("a stop token closes the source", async () => {
  const source = new ScriptedSource([5, 2, 5]);
  await collect((await toyGenerator("sentencepiece", source).open("Hi")).chunks);
  assert.equal(source.open, false);
});

test("a damaged tokenizer is named", () => {
  const [manifest] = toyFiles("byte_level");
  assert.throws(() => new Generator(manifest, "{", null, new ScriptedSource()), kilnError("tokenizer is damaged"));
});

test("fitting a turn encodes as much text however long the conversation has been", (t) => {
  const encode = t.mock.method(Library.prototype, "encode");
  const [short, long] = [60, 600].map((turns) => {
    const { template } = toyGenerator("byte_level");
    const messages = Array.from({ length: 2 * turns + 1 }, (_, index) => ({
      role: index % 2 ? "assistant" : "user",
      content: `The fire is number ${1000 + index}.`,
    }));
    template.fit(messages.slice(0, -2), 400);
    encode.mock.resetCalls();
    assert.equal(template.fit(messages, 400).at(-1), messages.at(-1));
    return encode.mock.calls.reduce((sum, call) => sum + call.arguments[0].length, 0);
  });
  assert.ok(long < 2 * short, `${short} characters, and then ${long}`);
});

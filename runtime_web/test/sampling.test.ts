import assert from "node:assert/strict";
import { test } from "node:test";
import { PLAIN, Sampler, type Sampling } from "../src/sampling.ts";
import { resolveOptions } from "../src/text/options.ts";

const LAYOUT = {
  max_tokens: 1,
  max_outputs: 32,
  page_size: 32,
  pages: 2,
  outputs_at: 0,
  tokens_at: 22,
  lists_at: 26,
  words: 99,
};
const LISTS_END = LAYOUT.lists_at + LAYOUT.pages;

function samplerFor(prompt: number[], sampling: Partial<Sampling>): Sampler {
  return new Sampler({ prompt, sampling: { ...PLAIN, ...sampling }, maxTokens: 99 }, LAYOUT, 40);
}

test("entries follow the window", () => {
  let seed = 1;
  const random = (below: number) => {
    seed = (seed * 48271) % 2147483647;
    return seed % below;
  };
  for (let trial = 0; trial < 200; trial++) {
    const prompt = Array.from({ length: 1 + random(8) }, () => random(6));
    const window = [-1, 1, 2, 5][random(4)];
    const repetition_penalty = 1 + random(2);
    const settings = { repeat_last_n: window, repetition_penalty, frequency_penalty: 1, logit_bias: { 2: 0.5 } };
    const sampler = samplerFor(prompt, settings);
    for (let position = prompt.length - 1; position < 20; position++) {
      const state = sampler.write(new Int32Array(LAYOUT.words), position);
      const start = Math.max(window < 0 ? 0 : position + 1 - window, repetition_penalty > 1 ? 0 : prompt.length);
      const seen = new Set(sampler.tokens.slice(start, position));
      const replied = sampler.tokens.slice(Math.max(start, prompt.length), position);
      const uses = (id: number) => (seen.has(id) ? replied.filter((each) => each === id).length : -1);
      const [at, count, ownUse] = state.subarray(18);
      const numbers = new Float32Array(state.buffer);
      const entry = (word: number) => [state[word], numbers[word + 1], state[word + 2]];
      assert.deepEqual(
        Array.from({ length: count }, (_, index) => entry(at + 3 * index)).sort(),
        [...new Set([...seen, 2])].sort().map((id) => [id, id === 2 ? 0.5 : 0, uses(id)]),
      );
      assert.deepEqual([ownUse, state.length], [position < prompt.length ? 1 : 2, at + 3 * count]);
      sampler.accept(Int32Array.of(random(6)).buffer);
    }
  }
});

test("stages that are off write and read nothing", () => {
  const sampler = samplerFor([1, 2], { temperature: 1, top_k: 5, repetition_penalty: 2, repeat_last_n: 0 });
  assert.deepEqual([sampler.write(new Int32Array(LAYOUT.words), 1).length, sampler.resultWords], [LISTS_END, 1]);
});

test("a mask is cut or padded to the vocabulary", () => {
  const written = (...mask: number[]) =>
    samplerFor([1], {}).write(new Int32Array(LAYOUT.words).fill(-1), 0, Int32Array.from(mask)).subarray(LISTS_END);
  assert.deepEqual([...written(5), ...written(5, 6, 7)], [5, 0, 5, 6]);
});

test("options that are too large, or that JSON cannot spell, are refused", () => {
  const resolve = (options: object) => resolveOptions(options, { temperature: 0, top_k: 0, top_p: 1 }, 2000);
  const biases = (length: number) => ({ logit_bias: { ...Array(length).fill(1) } });
  assert.deepEqual(resolve({ stop: "😀".repeat(1024), ...biases(1024) }).stop, ["😀".repeat(1024)]);
  for (const options of [{ stop: "a".repeat(1025) }, { stop: Array(2) }, biases(1025), { logit_bias: new Map() }]) {
    assert.throws(() => resolve(options), /KilnError: \w+ must be/);
  }
});

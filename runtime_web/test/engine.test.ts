import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as turn } from "node:timers/promises";
import type { Call, Device, Step } from "../src/device.ts";
import { Engine } from "../src/engine.ts";
import type { Plan, Program } from "../src/plan.ts";
import { PLAIN as GREEDY } from "../src/sampling.ts";

const state = {
  max_tokens: 4,
  max_outputs: 1,
  page_size: 16,
  pages: 4,
  tokens_at: 3,
  outputs_at: 19,
  lists_at: 41,
  words: 300,
};
const stage = (kernel: string): Program[] => [
  { max_rows: 4, max_context: 64, launches: [{ kernel, buffers: [], groups: 1, rows_per_group: 1 }] },
];
const stages = { layers: stage("layers"), head: stage("head"), sample: stage("sample") };
const PLAN: Plan = { buffers: {}, kernels: {}, stages, state, logits_stride: 1 };

/** Depends on every token and on the seed, so that a stale cache entry or setting changes the result. */
function successor(tokens: number[], seed: number): number {
  return tokens.reduce((hash, token) => (hash * 31 + token + 1) % 1009, seed);
}

function continuation(prompt: number[], seed: number, count: number): number[] {
  const tokens = [...prompt];
  for (let made = 0; made < count; made++) tokens.push(successor(tokens, seed));
  return tokens.slice(prompt.length);
}

class HashDevice implements Device {
  /** The number of tokens in each step so far. */
  batches: number[] = [];
  unread: number[] = [];
  #cache: number[] = [];
  #sampled = 0;
  #reads = 0;

  submit(words: Int32Array, calls: Call[]): void {
    const [layers, sample] = ["layers", "sample"].map((name) => calls.find((call) => call.launches[0].kernel === name));
    const token = (row: number) => words.subarray(state.tokens_at + 4 * row);
    for (let row = 0; row < (layers?.rows ?? 0); row++) {
      const [id, position] = token(row);
      this.#cache[position] = id === -1 ? this.#sampled : id;
    }
    if (layers) this.batches.push(layers.rows);
    if (layers) this.unread.push(layers.unread);
    if (!sample) return;
    const { 0: row, 1: seed, 17: maskAt } = words.subarray(state.outputs_at);
    this.#sampled = successor(this.#cache.slice(0, token(row)[1] + 1), seed);
    while (maskAt && !((words[maskAt + (this.#sampled >> 5)] >> this.#sampled) & 1))
      this.#sampled = (this.#sampled + 1) % 1009;
  }

  async read(_: string, size: number, before: Step): Promise<ArrayBuffer> {
    this.submit(...before);
    assert.ok(++this.#reads <= 2, "more reads in flight than staging buffers");
    const buffer = new ArrayBuffer(size);
    new Int32Array(buffer)[0] = this.#sampled;
    if (size > 4) {
      // The details: a logit of 2 and a total of 5, and token 7 on top with a logit of 4.
      new Float32Array(buffer, 4).set([0, 2, 5, ...Array(20).fill(0), 4]);
      new Int32Array(buffer, 4)[3] = 7;
    }
    await turn();
    this.#reads--;
    return buffer;
  }

  wait(): Promise<void> {
    return turn();
  }

  close(): void {}
}

async function collect(stream: AsyncIterable<{ token: number }>): Promise<number[]> {
  const tokens = [];
  for await (const { token } of stream) tokens.push(token);
  return tokens;
}

test("a prompt runs in batches, and only the part that is not cached", async () => {
  const device = new HashDevice();
  const engine = new Engine(PLAN, device, 1009);
  const batchesFor = async (prompt: number[], count: number) => {
    device.batches = [];
    assert.deepEqual(
      await collect(engine.generate({ prompt, sampling: GREEDY, maxTokens: count })),
      continuation(prompt, 0, count),
    );
    return device.batches;
  };
  const prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9];
  assert.deepEqual(await batchesFor(prompt, 3), [4, 4, 1, 1, 1]);
  assert.deepEqual(await batchesFor([...prompt, ...continuation(prompt, 0, 3), 7], 1), [2]);
  assert.deepEqual(await batchesFor(prompt.slice(0, 8), 1), [1]);
  await engine.reset();
  assert.deepEqual(await batchesFor(prompt.slice(0, 8), 1), [4, 4]);
});

test("a step says how many of its tokens need no logits", async () => {
  const device = new HashDevice();
  const engine = new Engine(PLAN, device, 1);
  await collect(engine.generate({ prompt: [1, 2, 3, 4, 5, 6, 7], sampling: GREEDY, maxTokens: 2 }));
  assert.deepEqual(device.unread.splice(0), [4, 2, 0]);
  await engine.logits([1, 2, 3, 4, 5]);
  assert.deepEqual(device.unread, [0, 0]);
});

test("streams stay right however they interleave, reset or are abandoned", async () => {
  const engine = new Engine(PLAN, new HashDevice(), 1009);
  let seed = 1;
  const random = (below: number) => {
    seed = (seed * 48271) % 2147483647;
    return seed % below;
  };
  const open = () => {
    const prompt = Array.from({ length: 1 + random(11) }, () => random(2));
    const sampling = { ...GREEDY, seed: random(5) };
    const count = 1 + random(6);
    return {
      tokens: engine.generate({ prompt, sampling, maxTokens: count }),
      expected: continuation(prompt, sampling.seed, count),
    };
  };
  const streams = [open(), open(), open()];
  const advance = async (index: number) => {
    const stream = streams[index];
    const expected = stream.expected.shift();
    if (expected === undefined || random(8) === 0) streams[index] = open();
    assert.equal((await stream.tokens.next()).value?.token, expected);
  };
  for (let step = 0; step < 2000; step++) {
    if (random(20) === 0) await engine.reset();
    await Promise.all(Array.from({ length: 1 + random(2) }, () => advance(random(3))));
  }
});

test("a constraint hears each token before the next mask, and a failing one ends only its stream", async () => {
  const engine = new Engine(PLAN, new HashDevice(), 1009);
  const accepted: number[] = [];
  const constraint = {
    accept: (token: number) => void accepted.push(token),
    async mask() {
      await turn();
      if (accepted.length === 3) throw new Error("No token fits.");
      return Int32Array.of(1 << (accepted.length + 10));
    },
  };
  const request = { prompt: [1, 2], sampling: GREEDY, maxTokens: 9 };
  assert.deepEqual(await collect(engine.generate({ ...request, constraint, stopIds: [12] })), [10, 11, 12]);
  assert.deepEqual(accepted, [10, 11]);
  await assert.rejects(collect(engine.generate({ ...request, constraint })), /No token fits/);
  assert.deepEqual(
    await collect(engine.generate({ ...request, prompt: [1, 2, 12, 5] })),
    continuation([1, 2, 12, 5], 0, 9),
  );
});

test("log-probabilities come with each draw", async () => {
  const sampling = { ...GREEDY, logprobs: true, top_logprobs: 1 };
  const draws = new Engine(PLAN, new HashDevice(), 1009).generate({ prompt: [1], sampling, maxTokens: 2 });
  for (const token of continuation([1], 0, 2)) {
    assert.deepEqual((await draws.next()).value, { token, logprob: -3, top: [[7, -1]] });
  }
});

test("an aborted prefill stops within two batches, and keeps them cached", async () => {
  const device = new HashDevice();
  const engine = new Engine(PLAN, device, 1009);
  const prompt = Array.from({ length: 21 }, (_, index) => index);
  const stop = new AbortController();
  setImmediate(() => stop.abort());
  await assert.rejects(engine.prefill(prompt, stop.signal), { name: "AbortError" });
  assert.deepEqual(device.batches, [4, 4]);
  assert.deepEqual(
    await collect(engine.generate({ prompt, sampling: GREEDY, maxTokens: 1 })),
    continuation(prompt, 0, 1),
  );
  assert.deepEqual(device.batches, [4, 4, 4, 4, 4, 1]);
});

/** The sizes of the steps that each prompt takes, after those before it. */
async function stepsOf(limits: object, prompts: [length: number, count: number][]): Promise<number[][]> {
  const device = new HashDevice();
  const engine = new Engine({ ...PLAN, state: { ...state, ...limits } }, device, 1009);
  const steps = [];
  for (const [length, count] of prompts) {
    const prompt = Array.from({ length }, (_, index) => index);
    device.batches = [];
    assert.deepEqual(
      await collect(engine.generate({ prompt, sampling: GREEDY, maxTokens: count })),
      continuation(prompt, 0, count),
    );
    steps.push(device.batches);
  }
  return steps;
}

test("a prompt that goes back past what a ring still holds starts again", async () => {
  const lengths = [24, 21, 20, 5].map((length): [number, number] => [length, 1]);
  const [, near, far, again] = await stepsOf({ window: 12, window_pages: 1 }, lengths);
  assert.deepEqual([near, far, again], [[1], [4, 4, 4, 4, 4], [4, 1]]);
});

test("a sequence is computed again when it crosses the rotary switch, either way", async () => {
  const steps = await stepsOf({ rope_switch: 6 }, [
    [5, 4],
    [5, 1],
  ]);
  assert.deepEqual(steps, [
    [4, 1, 1, 4, 3, 1],
    [4, 1],
  ]);
});

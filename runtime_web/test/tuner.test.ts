import assert from "node:assert/strict";
import { test } from "node:test";
import type { Gpu } from "../src/device.ts";
import type { Choice, Launch, Plan } from "../src/plan.ts";
import { Tuner } from "../src/tuning/tuner.ts";
import { allLaunches, withVariants } from "../src/tuning/variants.ts";

const launch = (kernel: string, ...buffers: string[]): Launch => ({ kernel, buffers, groups: 1, rows_per_group: 1 });

function makePlan(names = ["first"]): Plan {
  const choice: Choice = {
    variants: [
      { name: "plain", needs: [], launches: [launch("plain", "weights.0")] },
      { name: "quick", needs: ["subgroups"], launches: [launch("prepare", "spare"), launch("quick", "weights.0")] },
      { name: "exotic", needs: ["unheard of"], launches: [launch("exotic", "weights.0")] },
    ],
    rows: 1,
    depth: 0,
    check: { rows: 1, depth: 0, fills: [], expected: [{ buffer: "out", half: false, at: [0], step: 1, values: [0] }] },
  };
  const launches = names.flatMap((name) =>
    ["w0", "w1"].map((weights) => ({ ...launch("plain", weights), choice: name, ends_submit: weights === "w0" })),
  );
  return {
    buffers: {},
    kernels: {},
    stages: { layers: [{ max_rows: 1, max_context: 1, launches }], head: [], sample: [] },
    state: {
      max_tokens: 1,
      max_outputs: 1,
      page_size: 1,
      pages: 1,
      outputs_at: 2,
      tokens_at: 8,
      lists_at: 12,
      words: 13,
    },
    logits_stride: 0,
    choices: Object.fromEntries(names.map((name) => [name, choice])),
  };
}

/** Tunes on a GPU whose kernels take these seconds. */
async function tune(seconds: Record<string, number>, { plan = makePlan(), wrong = [""], budget = 2 } = {}) {
  const ran: Launch[] = [];
  let clock = 0;
  const gpu: Gpu = {
    identity: "scripted",
    features: new Set(["subgroups"]),
    software: false,
    load: async () => undefined,
    write() {},
    clear() {},
    read: async () => Float32Array.of(wrong.includes(ran.at(-1)?.kernel ?? "") ? Number.NaN : 0).buffer,
    async run(_state, launches) {
      const spent = launches.reduce((sum, { kernel }) => sum + (seconds[kernel] ?? 0), 0);
      ran.push(...launches);
      clock += spent;
      return spent;
    },
  };
  const outcomes = await new Tuner(gpu, plan, budget, () => clock).choose();
  return { outcomes, ran, clock };
}

test("a faster variant wins, on launches that walk through the layers", async () => {
  const { outcomes, ran } = await tune({ plain: 1e-4, quick: 5e-5 });
  assert.deepEqual(outcomes, { first: { variant: "quick", wrong: [], microseconds: { plain: 100, quick: 50 } } });
  const walked = ran.filter(({ kernel }) => kernel === "quick").flatMap(({ buffers }) => buffers);
  assert.deepEqual(new Set(walked), new Set(["w0", "w1"]));
});

test("a variant that is barely faster, or wrong, does not win", async () => {
  assert.equal((await tune({ plain: 1e-4, quick: 0.99e-4 })).outcomes.first?.variant, "plain");
  const { outcomes } = await tune({ plain: 1e-4, quick: 1e-6 }, { wrong: ["quick"] });
  assert.deepEqual(outcomes.first, { variant: "plain", wrong: ["quick"], microseconds: {} });
});

test("a GPU with no right variant is refused", async () => {
  await assert.rejects(tune({}, { wrong: ["plain", "quick"] }), /cannot run first. Its results are wrong/);
});

test("past the budget, a choice is only checked", async () => {
  const { outcomes, clock } = await tune({ plain: 0.2, quick: 0.1 }, { plan: makePlan([..."abcde"]) });
  assert.equal(outcomes.a?.variant, "quick");
  assert.deepEqual(outcomes.e, { variant: "plain", wrong: [], microseconds: {} });
  assert.ok(clock < 2.7);
  assert.equal((await tune({}, { budget: 0 })).ran.length, 1);
});

test("a variant takes the place of every use, and ends the same submits", () => {
  assert.deepEqual(allLaunches(withVariants(makePlan(), { first: "quick" })), [
    launch("prepare", "spare"),
    { ...launch("quick", "w0"), ends_submit: true },
    launch("prepare", "spare"),
    launch("quick", "w1"),
  ]);
});

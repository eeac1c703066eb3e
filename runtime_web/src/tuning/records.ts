/** Remembers what was chosen for a plan, on each adapter and browser. Storage that fails only costs time. */

import type { Gpu } from "../device.ts";
import type { Plan } from "../plan.ts";
import { type Outcome, Tuner, usable } from "./tuner.ts";

const BUDGET_SECONDS = 2;
const CACHE = "kilnlm-choices";

export type Outcomes = Record<string, Outcome>;

/** `digest` is the plan's SHA-256. */
export async function chooseVariants(gpu: Gpu, plan: Plan, digest: string): Promise<Outcomes> {
  if (!plan.choices) return {};
  // Only a key: nothing is fetched from it. The Cache API is the simplest store that a worker has.
  const query = new URLSearchParams({ plan: digest, device: gpu.identity, features: [...gpu.features].join() });
  const key = `https://kilnlm.invalid/?${query}`;
  const recalled: Outcomes = await recall(gpu, plan, key).catch(() => ({}));
  if (Object.keys(recalled).length === Object.keys(plan.choices).length) return recalled;
  // A software adapter would spend the budget on a launch or two.
  const tuner = new Tuner(gpu, plan, gpu.software ? 0 : BUDGET_SECONDS);
  const outcomes = { ...recalled, ...(await tuner.choose(recalled)) };
  const finished = Object.entries(outcomes).filter(([name]) => !tuner.hurried.has(name));
  await remember(key, Object.fromEntries(finished)).catch(() => {});
  return outcomes;
}

async function remember(key: string, outcomes: Outcomes): Promise<void> {
  await (await caches.open(CACHE)).put(key, Response.json(outcomes));
}

/** The remembered outcomes that make sense for this plan and device. Rejects if there is no readable record. */
async function recall(gpu: Gpu, plan: Plan, key: string): Promise<Outcomes> {
  const outcomes: Outcomes = await (await caches.match(key, { cacheName: CACHE }))?.json();
  const sound = Object.entries(outcomes).filter(([name, { variant, wrong }]) => {
    const choice = plan.choices?.[name];
    return choice && usable(choice, gpu).some((each) => each.name === variant) && !wrong.includes(variant);
  });
  return Object.fromEntries(sound);
}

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
  const recalled = await recall(gpu, plan, key).catch(() => undefined);
  if (recalled) return recalled;
  // A software adapter would spend the budget on a launch or two.
  const outcomes = await new Tuner(gpu, plan, gpu.software ? 0 : BUDGET_SECONDS).choose();
  await remember(key, outcomes).catch(() => {});
  return outcomes;
}

async function remember(key: string, outcomes: Outcomes): Promise<void> {
  await (await caches.open(CACHE)).put(key, Response.json(outcomes));
}

/** Nothing, or a rejection, unless there is a record that makes sense for this plan and device. */
async function recall(gpu: Gpu, plan: Plan, key: string): Promise<Outcomes | undefined> {
  const outcomes: Outcomes = await (await caches.match(key, { cacheName: CACHE }))?.json();
  const choices = Object.entries(plan.choices ?? {});
  const sound = choices.every(([name, choice]) =>
    usable(choice, gpu).some(
      (each) => each.name === outcomes[name]?.variant && !outcomes[name].wrong.includes(each.name),
    ),
  );
  return sound && Object.keys(outcomes).length === choices.length ? outcomes : undefined;
}

/** Checks and times a plan's variants in its own buffers, before they hold any weights. */

import type { Gpu } from "../device.ts";
import { DeviceError, defined } from "../errors.ts";
import type { Choice, Plan, Variant } from "../plan.ts";
import { stepState } from "../state.ts";
import { checker } from "./check.ts";
import { launchesOf, type Roles, usesOf } from "./variants.ts";

const ROUNDS = 3;
/** Long enough for a browser's coarse clock. */
const SAMPLE_SECONDS = 0.008;
/** A launch that takes this long is timed once. */
const LONG_SECONDS = 0.03;
const MAX_REPEATS = 512;
/** Timing walks through this many layers, so that a large model's weights do not stay in the GPU's cache. */
const MAX_USES = 16;
/** A later variant wins only if its median time is under this share of the earlier one's best. */
const MARGIN = 0.98;
const ONE_SAMPLE_MARGIN = 0.85;

export interface Outcome {
  variant: string;
  /** The variants that did not compile or failed the check. */
  wrong: string[];
  /** Empty if there was one variant, or no time. */
  microseconds: Record<string, number>;
}

export function usable(choice: Choice, gpu: Gpu): Variant[] {
  return choice.variants.filter(({ needs }) => needs.every((feature) => gpu.features.has(feature)));
}

/** `budget` is the seconds for checking and timing. Past it, a choice takes its first variant that is right. */
export class Tuner {
  /** The choices that the budget cut short, and that another load should make again. */
  readonly hurried = new Set<string>();
  readonly #touched = new Set<string>();
  #deadline = 0;

  constructor(
    private readonly gpu: Gpu,
    private readonly plan: Plan,
    private readonly budget: number,
    private readonly now = () => performance.now() / 1000,
  ) {}

  async choose(settled: Record<string, Outcome> = {}): Promise<Record<string, Outcome>> {
    // Decoding first, since it matters most and is quickest to time.
    const choices = Object.entries(this.plan.choices ?? {})
      .filter(([name]) => !Object.hasOwn(settled, name))
      .sort(([, a], [, b]) => a.rows - b.rows);
    // All at once, which lets them compile in parallel. The budget does not cover that.
    const wanted = choices.flatMap(([, choice]) => usable(choice, this.gpu).slice(0, this.budget ? undefined : 1));
    await Promise.all(wanted.map((variant) => this.gpu.load(variant.launches)));
    this.#deadline = this.now() + this.budget;
    const outcomes: Record<string, Outcome> = {};
    for (const [index, [name, choice]] of choices.entries()) {
      outcomes[name] = await this.#settle(name, choice);
      // The first had the whole budget, so it would do no better next time.
      if (this.budget && this.#late() && index) this.hurried.add(name);
    }
    // A wrong variant may have left values that are not numbers. Weights are about to be overwritten anyway.
    for (const name of this.#touched) if (!this.plan.buffers[name]?.tensors.length) this.gpu.clear(name);
    return outcomes;
  }

  async #settle(name: string, choice: Choice): Promise<Outcome> {
    const uses = usesOf(this.plan, name, choice).slice(0, MAX_USES);
    for (const buffer of uses.flatMap((roles) => [...roles.values()])) this.#touched.add(buffer);
    const roles = defined(uses[0], name);
    const passes = checker(this.gpu, this.plan.state, choice.check, roles);
    const [right, wrong]: [Variant[], string[]] = [[], []];
    for (const variant of usable(choice, this.gpu)) {
      if (right.length && this.#late()) break;
      if (!(await this.gpu.load(variant.launches)) && (await passes(launchesOf(variant, roles)))) right.push(variant);
      else wrong.push(variant.name);
    }
    if (!right[0]) {
      const reason = (await this.gpu.load(choice.variants[0].launches)) ?? "Its results are wrong.";
      throw new DeviceError(`This GPU cannot run ${name}. ${reason}`);
    }
    const times = right.length > 1 ? await this.#time(choice, right, uses) : new Map<string, number[]>();
    const outcome: Outcome = { variant: right[0].name, wrong, microseconds: {} };
    for (const [other, samples] of times) {
      const median = Number(samples.sort((a, b) => a - b)[samples.length >> 1]);
      const best = Math.min(...(times.get(outcome.variant) ?? []));
      if (median < (samples.length > 1 ? MARGIN : ONE_SAMPLE_MARGIN) * best) outcome.variant = other;
      outcome.microseconds[other] = Math.round(median * 1e7) / 10;
    }
    return outcome;
  }

  /** Seconds for each use. Variants take turns, so that a change in the GPU's clock reaches them all. */
  async #time(choice: Choice, variants: Variant[], uses: Roles[]): Promise<Map<string, number[]>> {
    const state = stepState(this.plan.state, choice.rows, choice.depth);
    const bound = variants.map((variant) => uses.map((roles) => launchesOf(variant, roles)));
    let [walked, repeats, seconds] = [0, 1, 0];
    const sample = async (index: number) => {
      const launches = Array.from({ length: repeats }, () => bound[index]?.[walked++ % uses.length] ?? []);
      return (await this.gpu.run(state, launches.flat(), choice.rows)) / repeats;
    };
    // Twice, because one short launch's time is mostly the wait for it.
    for (let pass = 0; pass < 2 && seconds < LONG_SECONDS && !this.#late(); pass++) {
      seconds = Math.max(await sample(0), SAMPLE_SECONDS / MAX_REPEATS);
      repeats = Math.ceil(SAMPLE_SECONDS / seconds);
    }
    const times = new Map<string, number[]>();
    for (let round = 0; round < (seconds < LONG_SECONDS ? ROUNDS : 1); round++) {
      for (const [index, { name }] of variants.entries()) {
        if (!this.#late()) times.set(name, [...(times.get(name) ?? []), await sample(index)]);
      }
    }
    return times;
  }

  #late(): boolean {
    return this.now() >= this.#deadline;
  }
}

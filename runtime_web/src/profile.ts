/** Times each kernel of a loaded model. It overwrites the start of the KV cache, so the engine must forget that. */

import type { Device } from "./device.ts";
import { defined } from "./errors.ts";
import type { Launch, Plan, Stage } from "./plan.ts";
import { stepState } from "./state.ts";
import type { Outcomes } from "./tuning/records.ts";

/** The rows of the prefill step, and the context of the decoding step that follows it. */
const TOKENS = 64;
/** Long enough to hide a browser's coarse clock, and the wait for a GPU. */
const SAMPLE_MILLISECONDS = 30;
const MAX_LAUNCHES = 2048;

export interface KernelTime {
  phase: "prefill" | "decode";
  /** The tokens of the step. */
  tokens: number;
  kernel: string;
  /** The weights that it reads, without the layer's number. Empty if there are none. */
  weights: string;
  /** Absent for a kernel that has one form. */
  variant?: string;
  /** How often a step launches it. */
  launches: number;
  /** For each launch. */
  microseconds: number;
}

export interface Profiled {
  /** With the chosen variants in place. */
  plan: Plan;
  choices: Outcomes;
  device: Pick<Device, "submit" | "wait"> & { info: { variant?: string } };
}

export async function profile({ plan, choices, device }: Profiled, signal?: AbortSignal): Promise<KernelTime[]> {
  const variants = new Map<string, string>();
  for (const [name, choice] of Object.entries(plan.choices ?? {})) {
    const variant = choice.variants.find((each) => each.name === choices[name]?.variant) ?? choice.variants[0];
    for (const { kernel } of variant.launches) variants.set(kernel, variant.name);
  }
  const context = Math.max(...plan.stages.layers.map((program) => program.max_context));
  const depth = Math.min(TOKENS, plan.state.max_tokens, context - 1);
  const steps: [KernelTime["phase"], Stage, rows: number, position: number][] = [
    ["prefill", "layers", depth, 0],
    ["decode", "layers", 1, depth],
    ["decode", "head", 1, depth],
    ["decode", "sample", 1, depth],
  ];
  const times: KernelTime[] = [];
  for (const [phase, stage, rows, position] of steps) {
    const state = stepState(plan.state, rows, position);
    const run = async (launches: Launch[]) => {
      const started = performance.now();
      device.submit(state, [{ launches, rows }]);
      await device.wait();
      return performance.now() - started;
    };
    const program = plan.stages[stage].find((one) => rows <= one.max_rows && position + rows <= one.max_context);
    const { launches } = defined(program, `a program for ${rows} tokens`);
    await run(launches);
    try {
      for (const kernel of new Set(launches.map((launch) => launch.kernel))) {
        signal?.throwIfAborted();
        const own = launches.filter((launch) => launch.kernel === kernel);
        const [weights, variant] = [weightsOf(plan, own), variants.get(kernel) ?? device.info.variant];
        const microseconds = await microsecondsEach(own, run);
        times.push({ phase, tokens: rows, kernel, weights, variant, launches: own.length, microseconds });
      }
    } finally {
      // Kernels out of their order may have left values that are not numbers, which no later step must meet.
      await run(launches);
    }
  }
  return times;
}

/** Walks through the layers, so that weights come from memory as they do in a real step. */
async function microsecondsEach(own: Launch[], run: (launches: Launch[]) => Promise<number>): Promise<number> {
  let walked = 0;
  const sample = (length: number) => run(Array.from({ length }, () => own[walked++ % own.length] ?? []).flat());
  for (let count = 1; ; count *= 2) {
    const milliseconds = await sample(count);
    if (milliseconds >= SAMPLE_MILLISECONDS || count >= MAX_LAUNCHES) {
      return Math.round((1e4 * Math.min(milliseconds, await sample(count))) / count) / 10;
    }
  }
}

function weightsOf(plan: Plan, launches: Launch[]): string {
  const names = launches.flatMap(({ buffers }) => buffers.filter((name) => plan.buffers[name]?.tensors.length));
  return [...new Set(names.map((name) => name.replace(/^layers\.\d+\.|\.(\d+|\w*gain)$/g, "")))].join(", ");
}

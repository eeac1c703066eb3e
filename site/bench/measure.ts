/** Times a loaded model through the runtime's public API. */

import type { Model } from "../kilnlm.js";

const PROMPT_TOKENS = 128;
const DECODED_TOKENS = 64;
const ROUNDS = 3;
/** A slow device gets no further round after this. */
const PATIENCE_MILLISECONDS = 20_000;

export interface Speed {
  tokens: number;
  /** Tokens a second. */
  median: number;
  rounds: number[];
}

export type Report = Awaited<ReturnType<typeof measure>>;

export async function measure(model: Model, signal: AbortSignal, say: (step: string) => void) {
  const context = model.info.context_length;
  const [prompted, decoded] = [Math.min(PROMPT_TOKENS, context >> 1), Math.min(DECODED_TOKENS, context >> 2)];
  const arrivals = async (length: number, max_tokens: number) => {
    await model.reset();
    // Every vocabulary has these ids, and which they are does not change the work.
    const ids = Array.from({ length }, (_, index) => 3 + (index % 97));
    const [start, times] = [performance.now(), [] as number[]];
    for await (const _ of model.generate(ids, { max_tokens, temperature: 0, ignore_eos: true, signal })) {
      times.push((performance.now() - start) / 1000);
    }
    return { first: times[0] ?? NaN, last: times.at(-1) ?? NaN, count: times.length };
  };

  say("Warming up…");
  await arrivals(prompted, 4);
  const [prefill, decode]: [number[], number[]] = [[], []];
  const deadline = performance.now() + PATIENCE_MILLISECONDS;
  while (decode.length < ROUNDS && performance.now() < deadline) {
    say(`Timing the model, round ${decode.length + 1}…`);
    prefill.push(prompted / (await arrivals(prompted, 1)).first);
    const { first, last, count } = await arrivals(1, decoded + 1);
    decode.push((count - 1) / (last - first));
  }
  say("Timing each kernel…");
  const kernels = await model.profile({ signal });
  return {
    browser: navigator.userAgent,
    cores: navigator.hardwareConcurrency,
    cross_origin_isolated: crossOriginIsolated,
    model: model.info,
    prefill: speedOf(prompted, prefill),
    decode: speedOf(decoded, decode),
    kernels,
  };
}

function speedOf(tokens: number, rates: number[]): Speed {
  const rounds = rates.map((rate) => Number(rate.toPrecision(4)));
  return { tokens, median: rounds.toSorted((a, b) => a - b)[(rounds.length - 1) >> 1] ?? NaN, rounds };
}

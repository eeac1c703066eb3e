/** Checks a request's options and fills in their defaults. */

import type { Manifest } from "../artifact.ts";
import { KilnError } from "../errors.ts";
import { MAX_BIASES, MAX_TOP_LOGPROBS } from "../plan.ts";
import { PLAIN, type Sampling } from "../sampling.ts";

const MAX_FLOAT32 = 3.4028234663852886e38;
const [MAX_STOPS, MAX_STOP_LENGTH] = [64, 1024];
const NO_FILTERS = { top_k: 0, tfs_z: 1, typical_p: 1, top_p: 1, min_p: 0 };

type Options = Sampling & { max_tokens: number; stop: string | readonly string[]; ignore_eos: boolean };

/** An option that is absent or null takes its default. */
export type GenerateOptions = { [Name in keyof Options]?: Options[Name] | null };

export interface Settings {
  sampling: Sampling;
  max_tokens: number;
  ignore_eos: boolean;
  stop: string[];
}

type Check = (value: unknown) => boolean;
type Rule = [expected: string, accepts: Check];

export function inRange(isKind: Check, low: number, high = Number.MAX_SAFE_INTEGER): Check {
  return (value) => isKind(value) && low <= Number(value) && Number(value) <= high;
}

/** A short form of any value, for an error message. */
export function describe(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value.slice(0, 30));
  return typeof value === "number" || typeof value === "boolean" ? String(value) : `this ${typeof value}`;
}

const number = (low: number, high: number): Rule => [
  `a number from ${low} to ${high}`,
  inRange(Number.isFinite, low, high),
];

function areStops(value: unknown): boolean {
  const stops = typeof value === "string" ? [value] : value;
  const whole = new RegExp(`^\\P{Cs}{1,${MAX_STOP_LENGTH}}$`, "u");
  const isStop = (text: unknown) => typeof text === "string" && whole.test(text);
  return Array.isArray(stops) && stops.length <= MAX_STOPS && Array.from(stops).every(isStop);
}

/** Not an array or a `Map`, whose keys would be misread or missed. */
const isBiasMap: Check = (value) =>
  Object.prototype.toString.call(value) === "[object Object]" && Object.keys(value as object).length <= MAX_BIASES;

const FLAG: Rule = ["true or false", (value) => typeof value === "boolean"];
const RULES: Record<keyof Options, Rule> = {
  max_tokens: ["an integer from 1 to 2^53 - 1", inRange(Number.isInteger, 1)],
  stop: [`a string or a list of up to ${MAX_STOPS}, each of 1 to ${MAX_STOP_LENGTH} whole characters`, areStops],
  ignore_eos: FLAG,
  seed: ["an integer within 2^53 - 1 of zero", Number.isSafeInteger],
  temperature: ["a number from 0 to 3.4e38", inRange(Number.isFinite, 0, MAX_FLOAT32)],
  top_k: ["an integer from 0 (off) to 2^53 - 1", inRange(Number.isInteger, 0)],
  top_p: number(0, 1),
  min_p: number(0, 1),
  typical_p: number(0, 1),
  tfs_z: number(0, 1),
  logit_bias: [`a map from up to ${MAX_BIASES} token ids to numbers`, isBiasMap],
  frequency_penalty: number(-2, 2),
  presence_penalty: number(-2, 2),
  repetition_penalty: number(0.01, 100),
  repeat_last_n: ["an integer from -1 (all) to 2^53 - 1", inRange(Number.isInteger, -1)],
  mirostat: ["0 (off), 1 or 2", inRange(Number.isInteger, 0, 2)],
  mirostat_tau: number(0, 100),
  mirostat_eta: number(0, 1),
  logprobs: FLAG,
  top_logprobs: [`an integer from 0 to ${MAX_TOP_LOGPROBS}`, inRange(Number.isInteger, 0, MAX_TOP_LOGPROBS)],
};

export function resolveOptions(options: GenerateOptions, defaults: Manifest["sampling"], vocabSize: number): Settings {
  if (typeof options !== "object" || options === null) throw new KilnError("The options must be an object.");
  for (const name of Object.keys({ ...options, ...defaults })) {
    if (!Object.hasOwn(RULES, name)) {
      throw new KilnError(`Unknown option '${name}'. The options are ${Object.keys(RULES).join(", ")}.`);
    }
  }
  const chosen = {
    ...PLAIN,
    max_tokens: Number.MAX_SAFE_INTEGER,
    stop: [] as Options["stop"],
    ignore_eos: false,
    seed: Math.floor(Math.random() * 2 ** 32),
    ...defaults,
    // Mirostat does the filters' job, so it runs after only those that the request itself asks for.
    ...(options.mirostat ? NO_FILTERS : {}),
    ...Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined && value !== null)),
  };
  for (const [name, rule] of Object.entries(RULES)) check(name, chosen[name as keyof Options], rule);
  if (chosen.top_logprobs && !chosen.logprobs) throw new KilnError("top_logprobs needs logprobs to be true.");
  const tokenId: Rule = [`a token id from 0 to ${vocabSize - 1}`, inRange(Number.isInteger, 0, vocabSize - 1)];
  for (const [key, bias] of Object.entries(chosen.logit_bias)) {
    check("A key of logit_bias", /^(0|[1-9]\d{0,14})$/.test(key) ? Number(key) : key, tokenId);
    check(`logit_bias[${key}]`, bias, number(-100, 100));
  }
  const { max_tokens, ignore_eos, stop, ...sampling } = chosen;
  return {
    sampling: { ...sampling, logit_bias: { ...sampling.logit_bias } },
    max_tokens,
    ignore_eos,
    stop: [stop].flat(),
  };
}

function check(name: string, value: unknown, [expected, accepts]: Rule): void {
  if (!accepts(value)) throw new KilnError(`${name} must be ${expected}, not ${describe(value)}.`);
}

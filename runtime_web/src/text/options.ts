/** Checks a request's options and fills in their defaults. */

import type { Manifest } from "../artifact.ts";
import { KilnError } from "../errors.ts";
import type { Sampling } from "../sampling.ts";

const MAX_FLOAT32 = 3.4028234663852886e38;

/** An option that is absent or null takes its default. */
export interface GenerateOptions {
  max_tokens?: number | null;
  temperature?: number | null;
  top_k?: number | null;
  top_p?: number | null;
  seed?: number | null;
  ignore_eos?: boolean | null;
}

export interface Settings {
  sampling: Sampling;
  max_tokens: number;
  ignore_eos: boolean;
}

type Check = (value: unknown) => boolean;

export function inRange(isKind: Check, low: number, high = Number.MAX_SAFE_INTEGER): Check {
  return (value) => isKind(value) && low <= Number(value) && Number(value) <= high;
}

/** A short form of any value, for an error message. */
export function describe(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value.slice(0, 30));
  return typeof value === "number" || typeof value === "boolean" ? String(value) : `this ${typeof value}`;
}

const RULES: Record<keyof GenerateOptions, [expected: string, accepts: Check]> = {
  max_tokens: ["an integer from 1 to 2^53 - 1", inRange(Number.isInteger, 1)],
  temperature: ["a number from 0 to 3.4e38", inRange(Number.isFinite, 0, MAX_FLOAT32)],
  top_k: ["an integer from 0 (off) to 2^53 - 1", inRange(Number.isInteger, 0)],
  top_p: ["a number from 0 to 1", inRange(Number.isFinite, 0, 1)],
  seed: ["an integer within 2^53 - 1 of zero", Number.isSafeInteger],
  ignore_eos: ["true or false", (value) => typeof value === "boolean"],
};

export function resolveOptions(options: GenerateOptions, defaults: Manifest["sampling"]): Settings {
  if (typeof options !== "object" || options === null) throw new KilnError("The options must be an object.");
  for (const name of Object.keys(options)) {
    if (!Object.hasOwn(RULES, name)) {
      throw new KilnError(`Unknown option '${name}'. The options are ${Object.keys(RULES).join(", ")}.`);
    }
  }
  const chosen = {
    max_tokens: Number.MAX_SAFE_INTEGER,
    seed: Math.floor(Math.random() * 2 ** 32),
    ignore_eos: false,
    ...defaults,
    ...Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined && value !== null)),
  };
  for (const [name, [expected, accepts]] of Object.entries(RULES)) {
    const value = chosen[name as keyof GenerateOptions];
    if (!accepts(value)) throw new KilnError(`${name} must be ${expected}, not ${describe(value)}.`);
  }
  const { max_tokens, ignore_eos, ...sampling } = chosen;
  return { sampling, max_tokens, ignore_eos };
}

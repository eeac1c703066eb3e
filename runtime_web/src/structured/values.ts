/** Takes in the JSON of a schema or a tool, within limits of size and nesting. */

import { KilnError, messageOf } from "../errors.ts";

const MAX_CHARACTERS = 100_000;
const MAX_NESTING = 64;

/** It goes level by level, so that neither a deep value nor one that holds itself is followed far. */
export function plainCopy<T>(value: T, where: string): T {
  const tooLong = () => new KilnError(`${where} is longer than ${MAX_CHARACTERS} characters.`);
  let level: unknown[] = [value];
  for (let depth = 0, count = 0; level.length > 0; depth++) {
    const nested = level.filter((item) => typeof item === "object" && item !== null);
    if (depth === MAX_NESTING && nested.length) throw new KilnError(`${where} is nested more than ${depth} deep.`);
    level = nested.flatMap((item) => {
      const members = Object.values(item);
      count += members.length;
      if (count > MAX_CHARACTERS) throw tooLong();
      return members;
    });
  }
  let text: string;
  try {
    text = JSON.stringify(value, (key, item) => {
      if (typeof item === "number" && !Number.isFinite(item)) throw new Error(`it holds ${item}`);
      if (!(key + (typeof item === "string" ? item : "")).isWellFormed()) throw new Error("it holds a lone surrogate");
      return item;
    });
  } catch (cause) {
    throw new KilnError(`${where} is not JSON: ${messageOf(cause)}.`, { cause });
  }
  if (text.length > MAX_CHARACTERS) throw tooLong();
  return JSON.parse(text);
}

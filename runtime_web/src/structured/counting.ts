/**
 * Masks inside a string whose characters are counted.
 *
 * There XGrammar parses every token of the vocabulary at each step, which takes from 70 ms to a second. But most tokens
 * are only plain characters, and fit if they are short enough. So the grammar lets `PROBE` stand for any plain
 * character, and a run of it measures the room that is left.
 */

import type { GrammarMatcher } from "@mlc-ai/web-xgrammar";
import { PLAIN } from "./ranges.ts";

export const PROBE = "\x01";
// Prose takes the probe too, as it does any character.
const ONLY_IN_PROSE = "\x02";
// Longer tokens are not offered in such a string.
const LONGEST = 32;

export class CountedStrings {
  /** For each amount of room, the mask of the plain tokens that fit. */
  readonly #fitting: Int32Array[];
  /** Tokens that may end the string, escape a character or hold part of one. */
  readonly #others: number[] = [];

  constructor(tokens: readonly number[][]) {
    this.#fitting = Array.from({ length: LONGEST + 1 }, () => new Int32Array(Math.ceil(tokens.length / 32)));
    const ranges = PLAIN.map((range) => range.map((code) => `\\u{${code.toString(16)}}`).join("-"));
    const plain = new RegExp(`^[${ranges.join("")}]+$`, "u");
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    for (const [id, bytes] of tokens.entries()) {
      const text = decoder.decode(new Uint8Array(bytes));
      if (/["\\\ufffd]/.test(text)) this.#others.push(id);
      else if (plain.test(text)) for (const mask of this.#fitting.slice([...text].length)) allow(mask, id);
    }
  }

  /** Nothing, unless the matcher is in such a string and has room left. */
  mask(matcher: GrammarMatcher): Int32Array | undefined {
    if (matcher._acceptString(ONLY_IN_PROSE)) return void matcher.rollBack(1);
    let room = 0;
    while (room < LONGEST && matcher._acceptString(PROBE)) room++;
    if (room === 0) return;
    matcher.rollBack(room);
    const mask = (this.#fitting[room] as Int32Array).slice();
    for (const id of this.#others) {
      if (!matcher.acceptToken(id)) continue;
      matcher.rollBack(1);
      allow(mask, id);
    }
    return mask;
  }
}

function allow(mask: Int32Array, id: number): void {
  mask[id >> 5] = Number(mask[id >> 5]) | (1 << id);
}

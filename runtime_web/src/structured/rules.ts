/** A grammar in XGrammar's EBNF, as it is put together. It starts with the rules of JSON. */

import { PROBE } from "./counting.ts";
import { characters, PLAIN } from "./ranges.ts";

const MOST_REPEATS = 1_000_000;
const CHARACTERS = characters(PLAIN);
// Separators are fixed: where whitespace is free, small models write it for ever.
// The look-ahead lets XGrammar work out in advance which tokens may end a string.
const BASICS = String.raw`
escape ::= "\\" (["\\/bfnrt] | "u00" [01] [0-9a-fA-F])
plain ::= ${CHARACTERS.join(" | ")} | ${literal(PROBE)}
character ::= plain | escape
string_rest ::= ("\"" | escape string_rest | ${CHARACTERS.map((one) => `${one} string_rest`).join(" | ")}) (= [,}\]:])
string ::= "\"" string_rest
integer ::= "0" | "-"? [1-9] [0-9]*
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9] [0-9]?)?
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (any (", " any)*)? "]"
object ::= "{" (string ": " any (", " string ": " any)*)? "}"
any ::= object | array | string | number | boolean | null`;

export function literal(text: string): string {
  return JSON.stringify(text);
}

export const QUOTE = literal('"');

export class Rules {
  readonly #lines = [BASICS];
  readonly #names = new Map<string, string>();
  readonly #endings: string[] = [];

  /** The name of a rule with this body. */
  add(body: string): string {
    const name = this.#names.get(body) ?? this.define(() => body);
    this.#names.set(body, name);
    return name;
  }

  /** The name of a new rule, whose body may use that name. */
  define(body: (name: string) => string): string {
    const at = this.#lines.push("") - 1;
    this.#lines[at] = `rule_${at} ::= ${body(`rule_${at}`)}`;
    return `rule_${at}`;
  }

  /**
   * One of several. XGrammar merges their common starts and their common endings at once, and then accepts the start of
   * one with the ending of another. So each ends with an empty rule of its own.
   */
  choice(choices: string[]): string {
    if (choices.length === 1) return `(${choices[0]})`;
    while (this.#endings.length < choices.length) this.#endings.push(this.define(() => '""'));
    return this.add(choices.map((choice, at) => `${choice} ${this.#endings[at]}`).join(" | "));
  }

  /**
   * From `least` to `most` of an item, counted in powers of two. XGrammar's own count follows up to 128 readings of
   * the text at once, and took 17 s to compile `.{5,500}`.
   */
  repeat(item: string, least: number, most: number): string {
    const one = this.add(item);
    const exactly = (count: number): string => {
      if (count < 2) return count ? one : '""';
      const half = exactly(count >> 1);
      return this.add(`${half} ${half} ${count % 2 ? one : ""}`);
    };
    const upTo = ['""'];
    const atMost = (count: number): string => {
      const power = 1 << (31 - Math.clz32(count));
      upTo[count] ??= this.add(`${atMost(power - 1)} | ${exactly(power)} ${atMost(count - power)}`);
      return upTo[count];
    };
    return `${exactly(least)} ${most === Infinity ? `${one}*` : atMost(Math.min(most - least, MOST_REPEATS))}`;
  }

  grammar(root: string): string {
    return `root ::= ${root}${this.#lines.join("\n")}\n`;
  }
}

/** Reads a regular expression into a tree. */

import { PLAIN, type Ranges } from "./ranges.ts";
import { refuse } from "./schema.ts";

/** What matches one character, some rows of which one must match, or a repeat. */
export type Regex = string | Regex[][] | { item: Regex; least: number; most: number };

export const ANY_CHARACTER = "[^]";
const MAX_GROUP_DEPTH = 32;
const MAX_REPEATS = 10_000;
// A group's start, a count, a sign, something that cannot be enforced, or else what matches one character.
const PART =
  /(\((?:\?:|\?<\w+>|(?!\?)))|([*+?]|\{\d+,?\d*\})\??|([)|$^])|(\(|\\[bBk1-9])|(\[(?:\\.|[^\]])*\]|\\[pPu]\{.*?\}|\\u.{4}|\\x..|\\c.|\\?.)/gsu;
const COUNTS: Record<string, string> = { "*": "0,", "+": "1,", "?": "0,1" };

/** It matches whole texts. An anchor of one choice holds for them all, which leaves a subset. */
export function parseRegex(pattern: string): Regex {
  if (/\[:\^?[a-z]+:\]/.test(pattern)) refuse("'pattern' has a POSIX class");
  // Many patterns escape punctuation that JavaScript's Unicode mode does not let them.
  const source = pattern.replace(/\\([\s\S])/g, (whole, escaped) =>
    /[ -/:-@[-`{-~]/.test(escaped) ? `\\x${escaped.charCodeAt(0).toString(16)}` : whole,
  );
  try {
    new RegExp(source, "u");
  } catch {
    refuse("'pattern' is not a valid regular expression");
  }
  const anything: Regex[] = [{ item: ANY_CHARACTER, least: 0, most: Infinity }];
  let [before, after] = [anything, anything];
  // For each group that is open, its choices so far.
  const groups: Regex[][][] = [[[]]];
  for (const match of source.matchAll(PART)) {
    const [, opening, count, sign, , atom] = match;
    const row = groups.at(-1)?.at(-1) ?? [];
    const outermost = groups.length === 1;
    if (atom) row.push(atom);
    else if (count) row.push(repeat(row.pop() ?? "", COUNTS[count] ?? count));
    else if (opening) {
      const group = [[]];
      row.push(group);
      if (groups.push(group) > MAX_GROUP_DEPTH + 1) refuse(`'pattern' is nested more than ${MAX_GROUP_DEPTH} deep`);
    } else if (sign === ")") groups.pop();
    else if (sign === "|") groups.at(-1)?.push([]);
    else if (sign === "^" && outermost && row.length === 0) before = [];
    else if (sign === "$" && outermost && (source[match.index + 1] ?? "|") === "|") after = [];
    else refuse("'pattern' has a look-around, a back-reference or an anchor inside it");
  }
  return [[...before, ...groups, ...after]];
}

function repeat(item: Regex, count: string): Regex {
  const [least = 0, most = count.includes(",") ? Infinity : least] = count.match(/\d+/g)?.map(Number) ?? [];
  if ((most === Infinity ? least : most) > MAX_REPEATS) {
    refuse(`'pattern' repeats something more than ${MAX_REPEATS} times`);
  }
  return { item, least, most };
}

let spans: string[] | undefined;

/** Of the characters that are ever written, those that an atom matches. Trying them all gives JavaScript's meaning. */
export function rangesOf(atom: string): Ranges {
  spans ??= [
    ...'\t\n\r"\\',
    ...PLAIN.map(([first, last]) =>
      Array.from({ length: last + 1 - first }, (_, at) => String.fromCodePoint(first + at)).join(""),
    ),
  ];
  const runs = new RegExp(`(?:${atom})+`, "gu");
  const code = (text = "") => text.codePointAt(0) ?? 0;
  const found = spans.flatMap((text) => text.match(runs) ?? []);
  if (found.length === 0) refuse(`'pattern' asks for a character that is never written: ${atom}`);
  return found.map((run) => [code(run), code([...run.slice(-2)].at(-1))]);
}

/** EBNF for the JSON strings that match a regular expression or a format. */

import { characters, PLAIN } from "./ranges.ts";
import { literal, type Rules } from "./rules.ts";
import { refuse } from "./schema.ts";

const MAX_GROUP_DEPTH = 32;
const MAX_REPEATS = 10_000;
// XGrammar works out masks in advance for each place of a short count, and so keeps their steps quick.
const SHORT_COUNT = 128;
const MAX_RANGES = 100;

const LEAP_YEAR = "\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00";
const DAY = "(0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
const DATE = `(([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])-(${DAY})|(${LEAP_YEAR})-02-29)`;
const MINUTE = "([01]\\d|2[0-3]):[0-5]\\d";
const TIME = `${MINUTE}:[0-5]\\d(\\.\\d{1,9})?(Z|[+-]${MINUTE})`;
const CLOCK_SPAN = "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)";
const HOST = "[a-zA-Z\\d]+(-[a-zA-Z\\d]+)*(\\.[a-zA-Z\\d]+(-[a-zA-Z\\d]+)*)*";
const OCTET = "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)";
const HEX = "[\\da-fA-F]";
const URI_TEXT = "([\\w.~!$&'()*+,;=:@/?-]|%[\\da-fA-F]{2})*";
const FORMATS = new Map([
  ["date", DATE],
  ["time", TIME],
  ["date-time", `${DATE}T${TIME}`],
  ["duration", `P((\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(${CLOCK_SPAN})?|${CLOCK_SPAN}|\\d+W)`],
  ["email", `[\\w%+-]+(\\.[\\w%+-]+)*@${HOST}`],
  ["hostname", HOST],
  ["ipv4", `(${OCTET}\\.){3}${OCTET}`],
  ["ipv6", `(${HEX}{1,4}:){7}${HEX}{1,4}|(${HEX}{1,4}(:${HEX}{1,4}){0,3})?::(${HEX}{1,4}(:${HEX}{1,4}){0,2})?`],
  ["uuid", `${HEX}{8}(-${HEX}{4}){3}-${HEX}{12}`],
  ["uri", `[a-z][a-z\\d+.-]*:(//${HOST}(:\\d{1,5})?([/?]${URI_TEXT})?|\\w${URI_TEXT})(#${URI_TEXT})?`],
]);

// A group's start, a count, something that cannot be enforced, or else what matches one character.
const PART =
  /(\((?:\?:|\?<\w+>|(?!\?)))|([*+?]|\{\d+,?\d*\})\??|([)|])|(\(|[$^]|\\[bBk1-9])|(\[(?:\\.|[^\]])*\]|\\[pPu]\{.*?\}|\\u.{4}|\\x..|\\c.|\\?.)/gsu;
const ESCAPED = [...'"\\\n\r\t'];

export function formatGrammar(rules: Rules, format: string): string {
  return patternGrammar(rules, `^${FORMATS.get(format) ?? refuse(`'format' is unknown: ${format.slice(0, 30)}`)}$`);
}

/** What goes between the quotes. */
export function patternGrammar(rules: Rules, pattern: string): string {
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
  const [starts, ends] = [source.startsWith("^"), source.endsWith("$")];
  const atoms = new Map<string, string>();
  // For each group that is open, its choices so far, each a row of items.
  const groups: string[][][] = [[[]]];
  const items = () => groups.at(-1)?.at(-1) ?? [];
  const close = () => rules.choice((groups.pop() ?? []).map((row) => row.join(" ") || '""'));
  for (const match of source.slice(Number(starts), source.length - Number(ends)).matchAll(PART)) {
    const [, opening, count, sign, unsupported, atom] = match;
    if (unsupported) refuse("'pattern' has a look-around, a back-reference or an anchor inside it");
    if (groups.length > MAX_GROUP_DEPTH + 1) refuse(`'pattern' is nested more than ${MAX_GROUP_DEPTH} deep`);
    if (atom && !atoms.has(atom)) atoms.set(atom, oneOf(rules, atom));
    if (opening) groups.push([[]]);
    else if (sign === "|") groups.at(-1)?.push([]);
    else {
      const item = atom ? `${atoms.get(atom)}` : count ? counted(rules, `${items().pop()}`, count) : close();
      items().push(item);
    }
  }
  return `${starts ? "" : "character* "}${close()}${ends ? "" : " character*"}`;
}

function counted(rules: Rules, item: string, count: string): string {
  const [least = 0, most = count.includes(",") ? Infinity : least] = count.match(/\d+/g)?.map(Number) ?? [];
  const longest = most === Infinity ? least : most;
  if (longest > MAX_REPEATS) refuse(`'pattern' repeats something more than ${MAX_REPEATS} times`);
  const isShort = longest <= SHORT_COUNT && !/\{|plain/.test(item);
  return isShort || count.length === 1 ? `(${item}${count})` : `(${rules.repeat(item, least, most)})`;
}

let spans: string[] | undefined;

/** The characters that one atom matches, as JSON writes them. Trying them all gives JavaScript's meaning exactly. */
function oneOf(rules: Rules, atom: string): string {
  spans ??= PLAIN.map(([first, last]) =>
    Array.from({ length: last + 1 - first }, (_, at) => String.fromCodePoint(first + at)).join(""),
  );
  const runs = new RegExp(`(?:${atom})+`, "gu");
  const code = (text = "") => text.codePointAt(0) ?? 0;
  const ranges = spans.flatMap((text) => text.match(runs) ?? []);
  const escapes = ESCAPED.filter((one) => one.match(runs)).map((one) => literal(literal(one).slice(1, -1)));
  const matchesAll = spans.every((text, at) => text === ranges[at]);
  const unescaped = matchesAll
    ? ["plain"]
    : characters(ranges.map((run) => [code(run), code([...run.slice(-2)].at(-1))]));
  const choices = [...unescaped, ...escapes];
  if (choices.length === 0) refuse(`'pattern' asks for a character that is never written: ${atom}`);
  if (choices.length > MAX_RANGES) refuse(`'pattern' has a class of more than ${MAX_RANGES} ranges: ${atom}`);
  return matchesAll ? `(${choices.join(" | ")})` : rules.choice(choices);
}

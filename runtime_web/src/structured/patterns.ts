/** EBNF for the JSON strings that have a pattern, a format or a length. */

import { intersect, type State } from "./automaton.ts";
import { characters, PLAIN, type Ranges } from "./ranges.ts";
import { ANY_CHARACTER, parseRegex, type Regex, rangesOf } from "./regex.ts";
import { literal, QUOTE, type Rules } from "./rules.ts";
import { type Keywords, refuse } from "./schema.ts";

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

const ANY_TEXT_FORMATS = ["password", "binary", "path"];

export function boundedString(
  rules: Rules,
  { pattern, format, minLength = 0, maxLength = Infinity }: Keywords,
): string {
  if (minLength > maxLength) refuse("'minLength' is over 'maxLength'");
  const known = FORMATS.get(format ?? "");
  // A format of somebody's own, such as zod's `starts_with`, means the pattern beside it.
  if (format !== undefined && !known && pattern === undefined && !ANY_TEXT_FORMATS.includes(format)) {
    refuse(`'format' is unknown: ${format.slice(0, 30)}`);
  }
  const expressions = [pattern, known && `^${known}$`].filter((source) => source !== undefined).map(parseRegex);
  const [only, other] = expressions;
  if (!only) return `${QUOTE} ${rules.repeat("character", minLength, maxLength)} ${QUOTE}`;
  if (!other && minLength === 0 && maxLength === Infinity) return `${QUOTE} ${regexGrammar(rules, only)} ${QUOTE}`;
  // One class that repeats, as in `^[a-z]+$`, needs only another count.
  const [lone, ...rest] = leaves(expressions);
  if (typeof lone === "object" && "item" in lone && typeof lone.item === "string" && rest.length === 0) {
    const counted = { item: lone.item, least: Math.max(lone.least, minLength), most: Math.min(lone.most, maxLength) };
    if (counted.least <= counted.most) return `${QUOTE} ${regexGrammar(rules, counted)} ${QUOTE}`;
  }
  return `${QUOTE} ${stateGrammar(rules, intersect(expressions, minLength, maxLength))}`;
}

function leaves(parts: Regex[]): Regex[] {
  return parts.flatMap((part) => (Array.isArray(part) ? part.flatMap(leaves) : [part]));
}

function regexGrammar(rules: Rules, regex: Regex, atoms = new Map([[ANY_CHARACTER, "character"]])): string {
  const inner = (part: Regex) => regexGrammar(rules, part, atoms);
  if (Array.isArray(regex)) return rules.choice(regex.map((row) => row.map(inner).join(" ") || '""'));
  if (typeof regex === "string") {
    if (!atoms.has(regex)) atoms.set(regex, oneOf(rules, rangesOf(regex)));
    return `${atoms.get(regex)}`;
  }
  const [item, { least, most }] = [inner(regex.item), regex];
  if (most === Infinity && least < 2) return `(${item}${least ? "+" : "*"})`;
  if (most === 1 && least === 0) return `(${item}?)`;
  const isShort = (most === Infinity ? least : most) <= SHORT_COUNT && !/\{|plain|character/.test(item);
  return isShort ? `(${item}{${least},${most === Infinity ? "" : most}})` : `(${rules.repeat(item, least, most)})`;
}

/** The rest of a string from this state on, with its closing quote. */
function stateGrammar(rules: Rules, state: State, names = new Map<State, string>()): string {
  const write = (name: string) => {
    names.set(state, name);
    const onward = [...state.next].map(([to, ranges]) => `${oneOf(rules, ranges)} ${stateGrammar(rules, to, names)}`);
    return rules.choice(state.ends ? [QUOTE, ...onward] : onward);
  };
  return names.get(state) ?? rules.define(write);
}

/** One of these characters, as JSON writes it. */
function oneOf(rules: Rules, ranges: Ranges): string {
  const escapes: string[] = [];
  const plain: Ranges = [];
  for (const [low, high] of ranges.toSorted(([a], [b]) => a - b)) {
    const [written, last] = [literal(String.fromCodePoint(low)).slice(1, -1), plain.at(-1)];
    if (written.startsWith("\\")) escapes.push(literal(written));
    else if (last?.[1] === low - 1) last[1] = high;
    else plain.push([low, high]);
  }
  if (`${plain}` === `${PLAIN}`) return `(${["plain", ...escapes].join(" | ")})`;
  const choices = [...characters(plain), ...escapes];
  if (choices.length > MAX_RANGES) refuse(`'pattern' has a class of more than ${MAX_RANGES} ranges`);
  return rules.choice(choices);
}

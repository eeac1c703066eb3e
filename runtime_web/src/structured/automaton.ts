/** The texts that match several regular expressions and have a certain length, as a deterministic automaton. */

import type { Ranges } from "./ranges.ts";
import { type Regex, rangesOf } from "./regex.ts";
import { refuse } from "./schema.ts";

// XGrammar takes a pass over the vocabulary for each state, which is up to 0.1 s where prose may follow.
const MAX_STATES = 400;
const MAX_STATES_WITH_SPACE = 64;
const MAX_PLACES = 4000;
const TOO_LARGE = "'pattern', 'format', 'minLength' and 'maxLength' take too many states together";

export interface State {
  ends: boolean;
  next: Map<State, Ranges>;
}

/** A place in an expression. It leads on by a character of its atom, or for nothing if it has none. */
interface Place {
  atom?: string;
  next: number[];
}

/** The first state. From each state that it leads to, some text ends. */
export function intersect(expressions: Regex[], least: number, most: number): State {
  // Each expression ends at the place with its own index.
  const places: Place[] = expressions.map(() => ({ next: [] }));
  const starts = expressions.map((expression, end) => addPlaces(places, expression, end));
  const letters = alphabet(new Set(places.flatMap((place) => place.atom ?? [])));
  const states = new Map<string, State & { at: number[]; length: number }>();
  const stateOf = (from: number[], length: number) => {
    const reached = new Set(from);
    for (const at of reached) if (!places[at]?.atom) for (const next of places[at]?.next ?? []) reached.add(next);
    const at = [...reached].filter((one) => places[one]?.atom).sort();
    const ends = length >= least && expressions.every((_, end) => reached.has(end));
    const key = `${at} ${ends} ${length}`;
    const state = states.get(key) ?? { ends, next: new Map(), at, length };
    if (states.set(key, state).size > MAX_STATES) refuse(TOO_LARGE);
    return state;
  };
  const first = stateOf(starts, 0);
  for (const { at, length, next } of states.values()) {
    for (const { atoms, ranges } of length < most ? letters : []) {
      const taken = at.filter((one) => atoms.includes(`${places[one]?.atom}`));
      // The places of an expression come just before its start, or are that start.
      const owners = new Set(taken.map((one) => starts.findIndex((start) => one <= start)));
      if (owners.size < starts.length) continue;
      const onward = taken.flatMap((one) => places[one]?.next ?? []);
      const target = stateOf(onward, most === Infinity ? Math.min(length + 1, least) : length + 1);
      next.set(target, [...(next.get(target) ?? []), ...ranges]);
    }
  }
  const takesSpace = ({ next }: State) => [...next.values()].flat().some(([low, high]) => low <= 32 && high >= 32);
  if ([...states.values()].filter(takesSpace).length > MAX_STATES_WITH_SPACE) refuse(TOO_LARGE);
  const dead = new Set<State>(states.values());
  for (let before = Infinity; dead.size < before; ) {
    before = dead.size;
    for (const state of dead) if (state.ends || [...state.next.keys()].some((to) => !dead.has(to))) dead.delete(state);
  }
  for (const { next } of states.values()) for (const target of next.keys()) if (dead.has(target)) next.delete(target);
  return dead.has(first) ? refuse("no string fits 'pattern', 'format', 'minLength' and 'maxLength' together") : first;
}

/** Gives the place where the expression starts, which is the last that it adds. */
function addPlaces(places: Place[], regex: Regex, then: number): number {
  const add = (place: Place) => (places.push(place) > MAX_PLACES ? refuse(TOO_LARGE) : places.length - 1);
  if (typeof regex === "string") return add({ atom: regex, next: [then] });
  if (Array.isArray(regex)) {
    return add({ next: regex.map((row) => row.reduceRight((at: number, item) => addPlaces(places, item, at), then)) });
  }
  const { item, least, most } = regex;
  let start = then;
  if (most === Infinity) {
    const loop = { next: [then] };
    start = add(loop);
    loop.next.push(addPlaces(places, item, start));
  } else {
    for (let count = least; count < most; count++) start = add({ next: [then, addPlaces(places, item, start)] });
  }
  for (let count = 0; count < least; count++) start = addPlaces(places, item, start);
  return add({ next: [start] });
}

/** The sets of characters that no atom tells apart, each with the atoms that match it. */
function alphabet(atoms: Set<string>): { atoms: string[]; ranges: Ranges }[] {
  const matched = [...atoms].map((atom) => ({ atom, ranges: rangesOf(atom) }));
  const edges = matched.flatMap(({ ranges }) => ranges.flatMap(([low, high]) => [low, high + 1]));
  const cuts = [...new Set(edges)].sort((a, b) => a - b);
  const letters = new Map<string, { atoms: string[]; ranges: Ranges }>();
  for (const [at, code] of cuts.entries()) {
    const holders = matched.filter(({ ranges }) => ranges.some(([low, high]) => low <= code && code <= high));
    const names = holders.map(({ atom }) => atom);
    const letter = letters.get(JSON.stringify(names)) ?? { atoms: names, ranges: [] };
    letters.set(JSON.stringify(names), letter);
    letter.ranges.push([code, (cuts[at + 1] ?? code) - 1]);
  }
  return [...letters.values()];
}

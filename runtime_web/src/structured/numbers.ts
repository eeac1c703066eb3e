/** EBNF for the numbers between two bounds. */

import { between } from "./ranges.ts";
import { type Keywords, refuse } from "./schema.ts";

// A double tells all decimals of this many digits apart, so a validator reads what the grammar meant.
const LARGEST = 1e15 - 1;
const USUAL_DECIMALS = 6;
const MOST_DECIMALS = 14;

/** The ways to write one. */
export function boundedNumber(node: Keywords, isInteger: boolean): string[] {
  const { minimum = -Infinity, maximum = Infinity } = node;
  // In old drafts, `true` makes the other bound exclusive.
  const strict = (bound: number | boolean | undefined, other: number, none: number) =>
    typeof bound === "number" ? bound : bound ? other : none;
  const above = strict(node.exclusiveMinimum, minimum, -Infinity);
  const below = strict(node.exclusiveMaximum, maximum, Infinity);
  const choices: string[] = [];
  for (let decimals = 0; decimals <= (isInteger ? 0 : MOST_DECIMALS); decimals++) {
    if (decimals > USUAL_DECIMALS && choices.length > 0) break;
    const scaled = (bound: number) => Math.min(Math.max(Math.round(bound * 10 ** decimals), -LARGEST), LARGEST);
    const fits = (digits: number) => {
      const value = Number(`${digits}e-${decimals}`);
      return value >= minimum && value > above && value <= maximum && value < below;
    };
    let [low, high] = [scaled(Math.max(minimum, above)), scaled(Math.min(maximum, below))];
    if (!fits(low)) low++;
    if (!fits(high)) high--;
    if (low > high || !fits(low) || !fits(high)) continue;
    if (high >= 0) choices.push(...unsigned(Math.max(low, 0), high, decimals));
    if (low < 0) choices.push(...unsigned(Math.max(-high, 1), -low, decimals).map((digits) => `"-" ${digits}`));
  }
  if (choices.length === 0) refuse("no number of 15 digits lies between 'minimum' and 'maximum'");
  return choices;
}

/** The integers from `low` to `high`, with a point before their last digits. */
function unsigned(low: number, high: number, decimals: number): string[] {
  const [first, last] = [low, high].map((end) => String(end).padStart(decimals + 1, "0")) as [string, string];
  const rows: string[][] = [];
  for (let length = first.length; length <= last.length; length++) {
    const from = length === first.length ? first : "1".padEnd(length, "0");
    const to = length === last.length ? last : "9".repeat(length);
    for (const row of between(Array.from(from, Number), Array.from(to, Number), 9)) {
      rows.push(row.map(([least, most]) => `[${least}-${most}]`));
    }
  }
  return rows.map((digits) => (decimals ? digits.toSpliced(-decimals, 0, '"."') : digits).join(" "));
}

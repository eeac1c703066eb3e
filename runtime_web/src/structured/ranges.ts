/** EBNF for ranges of numbers and of characters, both of which are spelled digit by digit. */

export type Ranges = [low: number, high: number][];

/** Rows of ranges of digits, which together match the numerals between two of one length. */
export function between(from: number[], to: number[], topDigit: number): Ranges[] {
  const [[low, ...fromRest], [high, ...toRest]] = [from, to];
  if (low === undefined || high === undefined) return [[]];
  const [least, most] = [toRest.map(() => 0), toRest.map(() => topDigit)];
  const rows = (first: number, last: number, start: number[], end: number[]) =>
    first > last ? [] : between(start, end, topDigit).map((row): Ranges => [[first, last], ...row]);
  if (low === high) return rows(low, low, fromRest, toRest);
  const [start, end] = [low + Number(`${fromRest}` !== `${least}`), high - Number(`${toRest}` !== `${most}`)];
  return [
    ...rows(low, start - 1, fromRest, most),
    ...rows(start, end, least, most),
    ...rows(end + 1, high, least, toRest),
  ];
}

/** For each length of UTF-8 from two bytes: its first and last code points, and the mark on its first byte. */
const LENGTHS = [
  [0x80, 0x7ff, 0xc0],
  [0x800, 0xffff, 0xe0],
  [0x10000, 0x10ffff, 0xf0],
] as const;

/** The ways to write one of these code points. XGrammar reads a class as bytes, so this spells out their UTF-8. */
export function characters(ranges: Ranges): string[] {
  // A class of one member alone is read as a character again.
  const bytes = (low: number, high: number) => `\\u00${hex(low)}-\\u00${hex(high)}`.repeat(low === high ? 2 : 1);
  const ascii = ranges.filter(([low]) => low < 0x80).map(([low, high]) => bytes(low, Math.min(high, 0x7f)));
  const wide = LENGTHS.flatMap(([first, last, mark], extra) => {
    const digits = (code: number) =>
      Array.from({ length: extra + 2 }, (_, at) => (code >> (6 * (extra + 1 - at))) & 63);
    return ranges
      .filter(([low, high]) => low <= last && high >= first)
      .flatMap(([low, high]) => between(digits(Math.max(low, first)), digits(Math.min(high, last)), 63))
      .map((row) =>
        row.map(([low, high], at) => `[${bytes(low | (at ? 0x80 : mark), high | (at ? 0x80 : mark))}]`).join(" "),
      );
  });
  return ascii.length ? [`[${ascii.join("")}]`, ...wide] : wide;
}

/** What a string holds unescaped. Left out are two line ends that a pattern's dot lacks, and planes with no letters. */
export const PLAIN: Ranges = [
  [0x20, 0x21],
  [0x23, 0x5b],
  [0x5d, 0x2027],
  [0x202a, 0xd7ff],
  [0xe000, 0x3ffff],
];

function hex(byte: number): string {
  return byte.toString(16).padStart(2, "0");
}

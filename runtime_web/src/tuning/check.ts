/** Checks a variant's results against those that the compiler stored. */

import type { Gpu } from "../device.ts";
import { CHECK_STEPS, type Check, type Expected, type Fill, type Launch, type StateLayout } from "../plan.ts";
import { stepState } from "../state.ts";
import type { Roles } from "./variants.ts";

const MULTIPLIERS = [0x9e3779b1, 0x85ebca6b, 0xc2b2ae35];

/** The content of a check's fill with this index. */
function fillWords({ words, keep, force }: Fill, number: number): Uint32Array<ArrayBuffer> {
  return new Uint32Array(words).map((_, index) => {
    let word = index + ((number + 1) << 24);
    for (const multiplier of MULTIPLIERS) {
      word = Math.imul(word, multiplier);
      word ^= word >>> 15;
    }
    return (word & keep) | force;
  });
}

/** One choice's check, on the buffers that `roles` names. It overwrites them. */
export function checker(gpu: Gpu, layout: StateLayout, check: Check, roles: Roles) {
  const fills = check.fills.map((fill, number) => ({ ...fill, content: fillWords(fill, number) }));
  const matches = async ({ buffer, half, at, step, values }: Expected) => {
    const size = 4 * (Math.floor(Math.max(...at) / (half ? 2 : 1)) + 1);
    const data = new DataView(await gpu.read(roles.get(buffer) ?? buffer, size));
    return at.every((offset, index) => {
      const actual = half ? fromHalf(data.getUint16(2 * offset, true)) : data.getFloat32(4 * offset, true);
      return Math.abs(actual / step - Number(values[index])) <= CHECK_STEPS;
    });
  };
  return async (launches: Launch[]): Promise<boolean> => {
    for (const { buffer, at, content } of fills) gpu.write(roles.get(buffer) ?? buffer, 4 * at, content);
    await gpu.run(stepState(layout, check.rows, check.depth), launches, check.rows);
    return (await Promise.all(check.expected.map(matches))).every(Boolean);
  };
}

/** Not every browser has `getFloat16`. What is not a number comes out larger than any that is. */
function fromHalf(bits: number): number {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  return (bits >> 15 ? -1 : 1) * (exponent ? (1024 + fraction) * 2 ** exponent : 2 * fraction) * 2 ** -25;
}

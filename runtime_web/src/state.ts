/** The host's copy of a plan's state buffer. */

import { OUTPUT_WORDS, PAGE_BITS, type StateLayout, TOKEN_WORDS } from "./plan.ts";

/** One sequence that has every page in order. Sliding layers go round theirs as a ring. `room` is for later lists. */
export function emptyState({ lists_at, pages, window_pages = pages }: StateLayout, room = 0): Int32Array<ArrayBuffer> {
  const state = new Int32Array(Math.max(lists_at + pages, room)).subarray(0, lists_at + pages);
  for (let page = 0; page < pages; page++) state[lists_at + page] = page | ((page % window_pages) << PAGE_BITS);
  return state;
}

export function placeTokens(
  state: Int32Array,
  layout: StateLayout,
  ids: number[],
  position: number,
  long = false,
): void {
  for (const [row, id] of ids.entries()) {
    state.set([id, position + row, layout.lists_at, Number(long)], layout.tokens_at + row * TOKEN_WORDS);
  }
}

/** Makes the outputs name consecutive tokens. */
export function placeOutputs(state: Int32Array, layout: StateLayout, first: number, rows: number): void {
  for (let row = 0; row < rows; row++) state[layout.outputs_at + row * OUTPUT_WORDS] = first + row;
}

/** The state for a trial of any stage: `rows` tokens from position `depth`, and an output for each. */
export function stepState(layout: StateLayout, rows: number, depth: number): Int32Array<ArrayBuffer> {
  const state = emptyState(layout);
  state.set([rows, Math.min(rows, layout.max_outputs)]);
  placeTokens(state, layout, Array(rows).fill(0), depth);
  placeOutputs(state, layout, 0, layout.max_outputs);
  return state;
}

/** The host's copy of a plan's state buffer. */

import { OUTPUT_WORDS, type StateLayout, TOKEN_WORDS } from "./plan.ts";

/** One sequence that has every page in order. */
export function emptyState(layout: StateLayout): Int32Array<ArrayBuffer> {
  const { tokens_at, max_tokens, outputs_at, max_outputs, pages_at, pages } = layout;
  const ends = [tokens_at + max_tokens * TOKEN_WORDS, outputs_at + max_outputs * OUTPUT_WORDS, pages_at + pages];
  const state = new Int32Array(Math.max(...ends));
  for (let page = 0; page < pages; page++) state[pages_at + page] = page;
  return state;
}

export function placeTokens(state: Int32Array, layout: StateLayout, ids: number[], position: number): void {
  for (const [row, id] of ids.entries()) {
    state.set([id, position + row, layout.pages_at], layout.tokens_at + row * TOKEN_WORDS);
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

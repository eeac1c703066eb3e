/** A target's plan, as `plan.json` holds it. docs/artifact.md describes each field. */

export type Stage = "layers" | "head" | "sample";

export const STATE = "state";
export const LOGITS = "logits";
export const SAMPLED = "sampled";

export const ROW_COUNT: Record<Stage, number> = { layers: 0, head: 1, sample: 1 };
export const TOKEN_WORDS = 4;
/** An entry of a page table has the page of the sliding layers in its high half. */
export const PAGE_BITS = 16;
export const OUTPUT_WORDS = 22;
export const MAX_BIASES = 1024;
export const MAX_TOP_LOGPROBS = 20;
/** A result passes its check if it is within this many steps of the stored value. */
export const CHECK_STEPS = 16;

export interface Kernel {
  writes: boolean[];
  source: string;
}

export interface Launch {
  kernel: string;
  buffers: string[];
  groups: number;
  rows_per_group: number;
  ends_submit?: boolean;
  choice?: string;
}

export interface Program {
  max_rows: number;
  max_context: number;
  launches: Launch[];
  tail?: number;
}

export interface Variant {
  name: string;
  needs: string[];
  launches: Launch[];
}

export interface Fill {
  buffer: string;
  at: number;
  words: number;
  keep: number;
  force: number;
}

export interface Expected {
  buffer: string;
  half: boolean;
  at: number[];
  step: number;
  values: number[];
}

export interface Check {
  rows: number;
  depth: number;
  fills: Fill[];
  expected: Expected[];
}

export interface Choice {
  variants: [Variant, ...Variant[]];
  rows: number;
  depth: number;
  check: Check;
}

export interface StateLayout {
  max_tokens: number;
  max_outputs: number;
  page_size: number;
  pages: number;
  tokens_at: number;
  outputs_at: number;
  lists_at: number;
  words: number;
  window?: number;
  window_pages?: number;
  rope_switch?: number;
}

export interface Plan {
  buffers: Record<string, { bytes: number; tensors: string[] }>;
  kernels: Record<string, Kernel>;
  stages: Record<Stage, Program[]>;
  state: StateLayout;
  logits_stride: number;
  choices?: Record<string, Choice>;
}

/** A target's plan, as `plan.json` holds it. docs/artifact.md describes each field. */

export type Stage = "layers" | "head" | "sample";

export const STATE = "state";
export const LOGITS = "logits";
export const SAMPLED = "sampled";

export const ROW_COUNT: Record<Stage, number> = { layers: 0, head: 1, sample: 1 };
export const TOKEN_WORDS = 3;
export const OUTPUT_WORDS = 6;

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
}

export interface Program {
  max_rows: number;
  max_context: number;
  launches: Launch[];
}

export interface StateLayout {
  max_tokens: number;
  max_outputs: number;
  page_size: number;
  pages: number;
  tokens_at: number;
  outputs_at: number;
  pages_at: number;
}

export interface Plan {
  buffers: Record<string, { bytes: number; tensors: string[] }>;
  kernels: Record<string, Kernel>;
  stages: Record<Stage, Program[]>;
  state: StateLayout;
  logits_stride: number;
}

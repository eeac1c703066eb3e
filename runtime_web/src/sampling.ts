/** The host's side of sampling: what a request asks for, and its record in each step. The sampler itself is compiled. */

export interface Sampling {
  temperature: number;
  top_k: number;
  top_p: number;
  seed: number;
}

export interface Draw {
  token: number;
  logprob?: number;
  /** The likeliest tokens, with their log-probabilities. */
  top?: [token: number, logprob: number][];
}

export interface Constraint {
  /** Bit `i % 32` of word `i / 32` is set if token `i` may come next. */
  mask(): Int32Array;
  accept(token: number): void;
}

/** It ends after a stop id or `maxTokens` draws. Prompt and draws must fit the context. */
export interface Request {
  prompt: number[];
  sampling: Sampling;
  maxTokens: number;
  stopIds?: readonly number[];
  constraint?: Constraint;
}

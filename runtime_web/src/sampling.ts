/** The host's side of sampling: what a request asks for, and its record in each step. The sampler itself is compiled. */

import { MAX_TOP_LOGPROBS, type StateLayout } from "./plan.ts";

/** These turn every stage off. */
export const PLAIN = {
  seed: 0,
  temperature: 0,
  top_k: 0,
  top_p: 1,
  min_p: 0,
  typical_p: 1,
  tfs_z: 1,
  logit_bias: {} as Readonly<Record<number, number>>,
  frequency_penalty: 0,
  presence_penalty: 0,
  repetition_penalty: 1,
  repeat_last_n: -1,
  mirostat: 0,
  mirostat_tau: 5,
  mirostat_eta: 0.1,
  logprobs: false,
  top_logprobs: 0,
};

export type Sampling = typeof PLAIN;

export interface Draw {
  token: number;
  logprob?: number;
  /** The likeliest tokens, with their log-probabilities. */
  top?: [token: number, logprob: number][];
}

export interface Constraint {
  /** Bit `i % 32` of word `i / 32` is set if token `i` may come next. */
  mask(): Promise<Int32Array>;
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

// Where the groups of fields start in an output's record, and in its details. docs/sampling.md lists them.
const [SEED, INTEGERS, NUMBERS, LISTS] = [1, 3, 6, 17];
const [MU, LOGIT, LOG_TOTAL, TOP_IDS] = [0, 1, 2, 3];
const TOP_LOGITS = TOP_IDS + MAX_TOP_LOGPROBS;
const UNSEEN = -1;

/** One request's. It has a step's first output, and its positions never go back. */
export class Sampler {
  /** The prompt, and the draws that have been accepted. */
  readonly tokens: number[];
  /** How much of the `sampled` buffer a step has to read back. */
  readonly resultWords: number;
  readonly #penalised: boolean;
  /** For each token that has a bias or is in the window: its uses in all of the window, and in the reply's part. */
  readonly #entries = new Map<number, { bias: number; seen: number; uses: number }>();
  #start: number;
  #end: number;
  #mu: number;

  constructor(
    readonly request: Request,
    private readonly layout: StateLayout,
    private readonly vocabSize: number,
  ) {
    const { prompt, sampling: s } = request;
    this.tokens = [...prompt];
    this.resultWords = s.logprobs || s.mirostat ? layout.max_outputs + TOP_LOGITS + MAX_TOP_LOGPROBS : 1;
    this.#penalised = Boolean(
      s.repeat_last_n && (s.repetition_penalty - 1 || s.frequency_penalty || s.presence_penalty),
    );
    for (const [id, bias] of Object.entries(s.logit_bias)) this.#entries.set(Number(id), { bias, seen: 0, uses: 0 });
    this.#start = this.#end = s.repetition_penalty === 1 ? prompt.length : 0;
    this.#mu = 2 * s.mirostat_tau;
  }

  /** Fills in the record for the token at `position`, and adds its lists. Returns the part of the state in use. */
  write(state: Int32Array<ArrayBuffer>, position: number, mask?: Int32Array): Int32Array<ArrayBuffer> {
    const { outputs_at, lists_at, pages } = this.layout;
    const { prompt, sampling: s } = this.request;
    const numbers = new Float32Array(state.buffer);
    const maskAt = lists_at + pages;
    const maskWords = mask ? Math.ceil(this.vocabSize / 32) : 0;
    if (mask) state.fill(0, maskAt, maskAt + maskWords).set(mask.subarray(0, maskWords), maskAt);
    if (this.#penalised) this.#moveWindow(position);
    let end = maskAt + maskWords;
    for (const [id, { bias, seen, uses }] of this.#entries) {
      state[end++] = id;
      numbers[end++] = bias;
      state[end++] = seen ? uses : UNSEEN;
    }
    // A typed array keeps the low 32 bits of each.
    state.set([s.seed, Math.floor(s.seed / 2 ** 32)], outputs_at + SEED);
    const topK = s.top_k < this.vocabSize ? s.top_k : 0;
    state.set([topK, s.mirostat, s.logprobs ? 1 + s.top_logprobs : 0], outputs_at + INTEGERS);
    const filters = [s.temperature, s.tfs_z, s.typical_p, s.top_p, s.min_p];
    const penalties = [s.repetition_penalty, s.frequency_penalty, s.presence_penalty];
    numbers.set([...filters, ...penalties, s.mirostat_tau, s.mirostat_eta, this.#mu], outputs_at + NUMBERS);
    const ownUse = this.#penalised ? (position < prompt.length ? 1 : 2) : 0;
    state.set([mask ? maskAt : 0, maskAt + maskWords, this.#entries.size, ownUse], outputs_at + LISTS);
    return state.subarray(0, end);
  }

  accept(result: ArrayBuffer): Draw {
    const token = new DataView(result).getInt32(0, true);
    this.tokens.push(token);
    if (this.resultWords === 1) return { token };
    const { logprobs, top_logprobs } = this.request.sampling;
    const details = new DataView(result, 4 * this.layout.max_outputs);
    const number = (field: number) => details.getFloat32(4 * field, true);
    this.#mu = number(MU);
    if (!logprobs) return { token };
    const top = Array.from({ length: top_logprobs }, (_, rank): [number, number] => [
      details.getInt32(4 * (TOP_IDS + rank), true),
      number(TOP_LOGITS + rank) - number(LOG_TOTAL),
    ]);
    return { token, logprob: number(LOGIT) - number(LOG_TOTAL), top };
  }

  /** The window ends before `position`. The device adds that token, which may not be known here. */
  #moveWindow(position: number): void {
    const length = this.request.sampling.repeat_last_n;
    while (this.#end < position) this.#count(this.#end++, 1);
    while (length > 0 && this.#start <= position - length) this.#count(this.#start++, -1);
  }

  #count(position: number, change: number): void {
    const id = this.tokens[position] ?? 0;
    const entry = this.#entries.get(id) ?? { bias: 0, seen: 0, uses: 0 };
    entry.seen += change;
    if (position >= this.request.prompt.length) entry.uses += change;
    if (entry.seen || entry.bias) this.#entries.set(id, entry);
    else this.#entries.delete(id);
  }
}

/** Turns token ids into steps of a plan, and keeps track of what the KV cache holds. */

import type { Call, Device } from "./device.ts";
import { KilnError } from "./errors.ts";
import { LOGITS, type Plan, ROW_COUNT, SAMPLED, type Stage } from "./plan.ts";
import { droppable, Lock } from "./promises.ts";
import type { Draw, Request, Sampling } from "./sampling.ts";
import { emptyState, placeOutputs, placeTokens } from "./state.ts";
import type { TokenSource } from "./text/generation.ts";

const LAST_SAMPLED = -1;

/** One sequence over one device. Streams may interleave: each restores its own tokens before it steps. */
export class Engine implements TokenSource {
  readonly #state: Int32Array<ArrayBuffer>;
  readonly #lock = new Lock();
  #cached: number[] = [];
  /** The furthest that the cache has been written since it was last empty. */
  #reach = 0;
  /** How its keys are rotated. */
  #long = false;
  /** The step that was queued ahead, and the stream that it is for. */
  #ahead: { owner: number[]; token: Promise<number> } | null = null;

  constructor(
    private readonly plan: Plan,
    private readonly device: Device,
    private readonly vocabSize: number,
  ) {
    this.#state = emptyState(plan.state);
  }

  async *generate({ prompt, sampling, maxTokens, stopIds }: Request): AsyncGenerator<Draw> {
    const tokens = [...prompt];
    for (let remaining = maxTokens - 1; remaining >= 0; remaining--) {
      const token = await this.#lock.run(() => this.#nextToken(tokens, sampling, remaining > 0));
      tokens.push(token);
      yield { token };
      if (stopIds?.includes(token)) return;
    }
  }

  /** Does the bulk of a prompt's work ahead of `generate`, and gives up between batches if `signal` aborts. */
  prefill(prompt: number[], signal: AbortSignal): Promise<void> {
    return this.#lock.run(() => this.#prepare(prompt, signal));
  }

  /** One row for each position, computed from the start whatever the cache holds. */
  logits(tokens: number[]): Promise<Float32Array[]> {
    return this.#lock.run(async () => {
      const { max_tokens, max_outputs } = this.plan.state;
      const result: Float32Array[] = [];
      await this.#rewind(0, tokens.length);
      for (let start = 0; start < tokens.length; start += max_tokens) {
        const batch = tokens.slice(start, start + max_tokens);
        this.#extend(batch);
        for (let first = 0; first < batch.length; first += max_outputs) {
          result.push(...(await this.#head(first, Math.min(max_outputs, batch.length - first))));
        }
      }
      return result;
    });
  }

  reset(): Promise<void> {
    return this.#lock.run(() => this.#forget(0));
  }

  async #nextToken(tokens: number[], sampling: Sampling, more: boolean): Promise<number> {
    let pending: Promise<number>;
    if (this.#ahead?.owner === tokens) {
      pending = this.#ahead.token;
    } else {
      await this.#prepare(tokens);
      this.#setSampling(sampling);
      pending = this.#sample(tokens.slice(this.#cached.length), this.#cached.length);
    }
    this.#cached.push(...tokens.slice(this.#cached.length));
    const ahead = more && this.#long === this.#isLong(tokens.length + 1);
    this.#ahead = ahead ? { owner: tokens, token: this.#sample([LAST_SAMPLED], tokens.length) } : null;
    return pending;
  }

  /** Caches all of `tokens` but a last batch, which is never empty. */
  async #prepare(tokens: number[], signal?: AbortSignal): Promise<void> {
    let shared = 0;
    while (shared < tokens.length - 1 && this.#cached[shared] === tokens[shared]) shared++;
    await this.#rewind(shared, tokens.length);
    const batch = this.plan.state.max_tokens;
    // One batch waits behind the running one: the device never idles, and an abort leaves little to drain.
    let running: Promise<void> | undefined;
    for (let start = this.#cached.length; start < tokens.length - batch; start += batch) {
      signal?.throwIfAborted();
      this.#extend(tokens.slice(start, start + batch));
      const queued = droppable(this.device.wait());
      await running;
      running = queued;
    }
  }

  #setSampling(sampling: Sampling): void {
    const settings = new DataView(this.#state.buffer, 4 * (this.plan.state.outputs_at + 1));
    settings.setFloat32(0, sampling.temperature, true);
    settings.setInt32(4, Math.min(sampling.top_k, this.vocabSize), true);
    settings.setFloat32(8, sampling.top_p, true);
    settings.setBigUint64(12, BigInt(sampling.seed), true);
  }

  #extend(batch: number[]): void {
    this.device.submit(this.#state, [this.#layers(batch, this.#cached.length)]);
    this.#cached.push(...batch);
  }

  #sample(batch: number[], position: number): Promise<number> {
    this.#state[this.plan.state.outputs_at] = batch.length - 1;
    this.device.submit(this.#state, [this.#layers(batch, position), this.#call("head", 1), this.#call("sample", 1)]);
    return droppable(this.device.read(SAMPLED, 4).then((data) => new DataView(data).getInt32(0, true)));
  }

  async #head(first: number, rows: number): Promise<Float32Array[]> {
    placeOutputs(this.#state, this.plan.state, first, rows);
    this.device.submit(this.#state, [this.#call("head", rows)]);
    const rowBytes = 4 * this.plan.logits_stride;
    const data = await this.device.read(LOGITS, rows * rowBytes);
    return Array.from({ length: rows }, (_, row) => new Float32Array(data, row * rowBytes, this.vocabSize));
  }

  #layers(batch: number[], position: number): Call {
    placeTokens(this.#state, this.plan.state, batch, position, this.#long);
    this.#reach = Math.max(this.#reach, position + batch.length);
    return this.#call("layers", batch.length, position + batch.length);
  }

  #call(stage: Stage, rows: number, context = 0): Call {
    this.#state[ROW_COUNT[stage]] = rows;
    const program = this.plan.stages[stage].find((one) => rows <= one.max_rows && context <= one.max_context);
    if (!program) throw new KilnError(`This model's plan cannot run ${rows} tokens at a context of ${context}.`);
    return { launches: program.launches, rows };
  }

  #isLong(length: number): boolean {
    return length > (this.plan.state.rope_switch ?? length);
  }

  /** Keeps that many cached tokens for a sequence of this length, or none if their keys would not serve it. */
  async #rewind(keep: number, length: number): Promise<void> {
    const { window = keep, pages, window_pages = pages, page_size } = this.plan.state;
    const long = this.#isLong(length);
    const usable = long === this.#long && Math.max(keep - window, 0) >= this.#reach - window_pages * page_size;
    await this.#forget(usable ? keep : 0);
    this.#long = long;
  }

  async #forget(keep: number): Promise<void> {
    // The step that is dropped must finish first, or a third read could be in flight.
    await this.#ahead?.token;
    this.#ahead = null;
    this.#cached.length = keep;
    if (!keep) this.#reach = 0;
  }
}

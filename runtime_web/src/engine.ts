/** Turns token ids into steps of a plan, and keeps track of what the KV cache holds. */

import type { Call, Device } from "./device.ts";
import { KilnError } from "./errors.ts";
import { LOGITS, type Plan, ROW_COUNT, SAMPLED, type Stage } from "./plan.ts";
import { droppable, Lock } from "./promises.ts";
import { type Draw, type Request, Sampler } from "./sampling.ts";
import { emptyState, placeOutputs, placeTokens } from "./state.ts";
import type { TokenSource } from "./text/generation.ts";

const LAST_SAMPLED = -1;

/** One sequence over one device. Streams may interleave: each restores its own tokens before it steps. */
export class Engine implements TokenSource {
  /** The part of the state that every step writes. The sampler's lists follow it in the same buffer. */
  readonly #state: Int32Array<ArrayBuffer>;
  readonly #lock = new Lock();
  #cached: number[] = [];
  /** The furthest that the cache has been written since it was last empty. */
  #reach = 0;
  /** How its keys are rotated. */
  #long = false;
  /** The step that was queued ahead, and the stream that it is for. */
  #ahead: { owner: Sampler; result: Promise<ArrayBuffer> } | null = null;

  constructor(
    private readonly plan: Plan,
    private readonly device: Device,
    private readonly vocabSize: number,
  ) {
    this.#state = emptyState(plan.state, plan.state.words);
  }

  async *generate(request: Request): AsyncGenerator<Draw> {
    const sampler = new Sampler(request, this.plan.state, this.vocabSize);
    for (let remaining = request.maxTokens - 1; remaining >= 0; remaining--) {
      const draw = sampler.accept(await this.#lock.run(() => this.#step(sampler, remaining > 0)));
      const last = remaining === 0 || request.stopIds?.includes(draw.token);
      if (!last) request.constraint?.accept(draw.token);
      yield draw;
      if (last) return;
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
        this.#extend(batch, 0);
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

  async #step(sampler: Sampler, more: boolean): Promise<ArrayBuffer> {
    const { tokens, request } = sampler;
    let pending: Promise<ArrayBuffer>;
    if (this.#ahead?.owner === sampler) {
      pending = this.#ahead.result;
    } else {
      await this.#prepare(tokens);
      const calls = this.#toLogits(tokens.slice(this.#cached.length), this.#cached.length);
      // The layers run while the mask is worked out.
      if (request.constraint) this.device.submit(this.#state, calls.splice(0));
      pending = this.#sample(sampler, tokens.length - 1, calls, await request.constraint?.mask());
    }
    this.#cached.push(...tokens.slice(this.#cached.length));
    this.#ahead = null;
    if (more && !request.constraint && this.#long === this.#isLong(tokens.length + 1)) {
      const calls = this.#toLogits([LAST_SAMPLED], tokens.length);
      this.#ahead = { owner: sampler, result: this.#sample(sampler, tokens.length, calls) };
    }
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
      this.#extend(tokens.slice(start, start + batch), batch);
      const queued = droppable(this.device.wait());
      await running;
      running = queued;
    }
  }

  #extend(batch: number[], unread: number): void {
    this.device.submit(this.#state, [this.#layers(batch, this.#cached.length, unread)]);
    this.#cached.push(...batch);
  }

  #toLogits(batch: number[], position: number): Call[] {
    placeOutputs(this.#state, this.plan.state, batch.length - 1, 1);
    return [this.#layers(batch, position, batch.length - 1), this.#call("head", 1)];
  }

  #sample(sampler: Sampler, position: number, before: Call[], mask?: Int32Array): Promise<ArrayBuffer> {
    const state = sampler.write(new Int32Array(this.#state.buffer), position, mask);
    return droppable(this.device.read(SAMPLED, 4 * sampler.resultWords, [state, [...before, this.#call("sample", 1)]]));
  }

  async #head(first: number, rows: number): Promise<Float32Array[]> {
    placeOutputs(this.#state, this.plan.state, first, rows);
    const rowBytes = 4 * this.plan.logits_stride;
    const data = await this.device.read(LOGITS, rows * rowBytes, [this.#state, [this.#call("head", rows)]]);
    return Array.from({ length: rows }, (_, row) => new Float32Array(data, row * rowBytes, this.vocabSize));
  }

  #layers(batch: number[], position: number, unread: number): Call {
    placeTokens(this.#state, this.plan.state, batch, position, this.#long);
    this.#reach = Math.max(this.#reach, position + batch.length);
    return this.#call("layers", batch.length, position + batch.length, unread);
  }

  #call(stage: Stage, rows: number, context = 0, unread = 0): Call {
    this.#state[ROW_COUNT[stage]] = rows;
    const program = this.plan.stages[stage].find((one) => rows <= one.max_rows && context <= one.max_context);
    if (!program) throw new KilnError(`This model's plan cannot run ${rows} tokens at a context of ${context}.`);
    return { launches: program.launches, rows, tail: program.tail, unread };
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
    await this.#ahead?.result;
    this.#ahead = null;
    this.#cached.length = keep;
    if (!keep) this.#reach = 0;
  }
}

/** The public face of a loaded artifact. */

import type { ModelInfo } from "./backend.ts";
import { Completions, TextCompletions } from "./completions.ts";
import type { Connection } from "./connection.ts";
import { disposed } from "./errors.ts";
import type { KernelTime } from "./profile.ts";
import { unlessAborted } from "./promises.ts";
import { type ModelTemplate, modelTemplate, type TemplateTraits } from "./prompts.ts";
import type { Chunk, GenerateOptions, Input, TokenIds } from "./text/generation.ts";

/** How long a busy worker gets to close its device before it is ended anyway. */
const CLOSING_MS = 1000;

export interface StreamOptions extends GenerateOptions {
  /** Aborting it stops the work, and the stream throws its reason. */
  signal?: AbortSignal;
}

export class Model {
  readonly chat: { completions: Completions };
  readonly completions: TextCompletions;
  readonly template: ModelTemplate;
  readonly #connection: Connection;
  readonly #state: { info: ModelInfo };
  #disposed = false;
  #interrupt = new AbortController();
  #lastReply = { text: "" };

  /** @internal */
  constructor(connection: Connection, state: { info: ModelInfo }, traits: TemplateTraits) {
    [this.#connection, this.#state] = [connection, state];
    this.template = modelTemplate(traits, (method, args) => this.#call("template", method, args));
    this.chat = { completions: new Completions(this.info.name, this.#open.bind(this)) };
    this.completions = new TextCompletions(this.info.name, this.#open.bind(this));
  }

  /** It may name another device after one was lost. */
  get info(): ModelInfo {
    return this.#state.info;
  }

  /** With a tag of its own, Vue leaves it unwrapped. A proxy could not reach the private fields. */
  get [Symbol.toStringTag](): string {
    return "Model";
  }

  /** Continues a prompt, one chunk for each token. Special tokens written in the text count as tokens. */
  async *generate(textOrIds: string | TokenIds, options: StreamOptions = {}): AsyncGenerator<Chunk> {
    yield* (await this.#open(textOrIds, options)).chunks;
  }

  /** The next token's logits after each position. */
  logits(ids: TokenIds): Promise<Float32Array[]> {
    return this.#call("logits", ids);
  }

  /** Times each kernel of a prompt's step and of a decoding step. It forgets the cached prefix. */
  async profile({ signal }: { signal?: AbortSignal } = {}): Promise<KernelTime[]> {
    for await (const times of this.#read<KernelTime[]>(await this.#call("openProfile"), signal)) return times;
    throw disposed();
  }

  /** Forgets the cached prefix. */
  reset(): Promise<void> {
    return this.#call("reset");
  }

  /** Frees the device's memory and ends the workers. Streams that are still open fail at their next chunk. */
  async dispose(): Promise<void> {
    this.#disposed = true;
    // Ending the worker frees the memory too, only later.
    await unlessAborted(this.#connection.call("dispose"), AbortSignal.timeout(CLOSING_MS)).catch(() => {});
    this.#connection.close();
  }

  /** Ends the replies that are under way without an error, with the finish reason "abort". */
  interruptGenerate(): void {
    this.#interrupt.abort();
    this.#interrupt = new AbortController();
  }

  /** The text of the latest reply, so far. */
  async getMessage(): Promise<string> {
    return this.#lastReply.text;
  }

  /** WebLLM's name for `chat.completions.create`. */
  get chatCompletion(): Completions["create"] {
    return this.chat.completions.create.bind(this.chat.completions);
  }

  /** WebLLM's name for `completions.create`. */
  get completion(): TextCompletions["create"] {
    return this.completions.create.bind(this.completions);
  }

  /** WebLLM's name for `reset`. */
  resetChat(_keepStats?: boolean): Promise<void> {
    return this.reset();
  }

  /** WebLLM's name for `dispose`. */
  unload(): Promise<void> {
    return this.dispose();
  }

  readonly #call: Connection["call"] = (method, ...args) =>
    this.#disposed ? Promise.reject(disposed()) : this.#connection.call(method, ...args);

  async #open(input: Input, { signal, ...options }: StreamOptions) {
    signal?.throwIfAborted();
    const interrupt = this.#interrupt.signal;
    const { stream, promptTokens } = await this.#call("open", input, options);
    const chunks = this.#read<Chunk>(stream, signal ? AbortSignal.any([signal, interrupt]) : interrupt);
    return { promptTokens, chunks: this.#reply(chunks, interrupt) };
  }

  async *#reply(chunks: AsyncGenerator<Chunk>, interrupt: AbortSignal): AsyncGenerator<Chunk> {
    const reply = { text: "" };
    this.#lastReply = reply;
    try {
      for await (const chunk of chunks) {
        reply.text += chunk.text;
        yield chunk;
        if (chunk.finish_reason) return;
      }
    } catch (error) {
      if (!interrupt.aborted || error !== interrupt.reason) throw error;
      yield { text: "", token_ids: [], finish_reason: "abort", logprobs: [], tool_calls: [] };
    }
  }

  #read<T>(stream: number, signal?: AbortSignal): AsyncGenerator<T> {
    return this.#connection.streams.read(stream, signal, () => {
      if (this.#disposed) throw disposed();
    });
  }
}

/** The public face of a loaded artifact. */

import type { LoadHooks, ModelInfo } from "./backend.ts";
import { Completions } from "./completions.ts";
import { type Connection, connectLocally, connectToWorker } from "./connection.ts";
import { disposed, KilnError } from "./errors.ts";
import { droppable, unlessAborted } from "./promises.ts";
import type { Chunk, GenerateOptions, Message, TokenIds } from "./text/generation.ts";

const DEVICES = ["auto", "webgpu"] as const;

export interface LoadOptions extends LoadHooks {
  device?: (typeof DEVICES)[number];
  /** Whether the model runs in a worker, off the page's thread. It does unless this is false. */
  worker?: boolean;
  /** Whether to use the portable kernels, unchecked and untimed, and try no others. */
  portable?: boolean;
}

export interface StreamOptions extends GenerateOptions {
  /** Aborting it stops the work, and the stream throws its reason. */
  signal?: AbortSignal;
}

/** Loads the folder that `kilnlm compile` wrote, from a URL that may be relative to the page. */
export async function load(url: string | URL, options: LoadOptions = {}): Promise<Model> {
  const { device = "auto", worker = true, portable = false, onProgress, signal, ...others } = options;
  const [unknown] = Object.keys(others);
  if (unknown)
    throw new KilnError(`Unknown option '${unknown}'. The options are device, worker, portable, onProgress, signal.`);
  if (!DEVICES.includes(device)) {
    throw new KilnError(`Unknown device '${device}'. The devices are ${DEVICES.join(", ")}.`);
  }
  signal?.throwIfAborted();
  const folder = new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  const connection = await (worker ? connectToWorker : connectLocally)(folder.href, Boolean(portable), {
    onProgress,
    signal,
  });
  return new Model(connection, await connection.call("info"));
}

export class Model {
  readonly chat: { completions: Completions };
  readonly template = {
    /** The token ids of the prompt that asks for the assistant's next turn. */
    encode: (messages: readonly Message[]): Promise<number[]> => this.#call("encodeChat", messages),
  };
  readonly #connection: Connection;
  #disposed = false;

  constructor(
    connection: Connection,
    readonly info: ModelInfo,
  ) {
    this.#connection = connection;
    this.chat = { completions: new Completions(info.name, this.template.encode, this.#open.bind(this)) };
  }

  /** Continues a prompt, one chunk for each token. Special tokens written in the text count as tokens. */
  async *generate(textOrIds: string | TokenIds, options: StreamOptions = {}): AsyncGenerator<Chunk> {
    yield* await this.#open(textOrIds, options);
  }

  /** The next token's logits after each position. */
  logits(ids: TokenIds): Promise<Float32Array[]> {
    return this.#call("logits", ids);
  }

  /** Forgets the cached prefix. */
  reset(): Promise<void> {
    return this.#call("reset");
  }

  /** Frees the GPU's memory and ends the worker. Streams that are still open fail at their next chunk. */
  async dispose(): Promise<void> {
    this.#disposed = true;
    // It fails only if the worker has ended, which frees the memory too.
    await this.#connection.call("dispose").catch(() => {});
    this.#connection.close();
  }

  readonly #call: Connection["call"] = (method, ...args) =>
    this.#disposed ? Promise.reject(disposed()) : this.#connection.call(method, ...args);

  async #open(textOrIds: string | TokenIds, { signal, ...options }: StreamOptions): Promise<AsyncGenerator<Chunk>> {
    signal?.throwIfAborted();
    return this.#chunks(await this.#call("open", textOrIds, options), signal);
  }

  async *#chunks(stream: number, signal?: AbortSignal): AsyncGenerator<Chunk> {
    const asked: Promise<Chunk | undefined>[] = [];
    try {
      while (true) {
        signal?.throwIfAborted();
        if (this.#disposed) throw disposed();
        while (asked.length < this.#connection.window) asked.push(droppable(this.#call("next", stream)));
        const chunk = await unlessAborted(Promise.resolve(asked.shift()), signal);
        if (!chunk) return;
        yield chunk;
      }
    } finally {
      droppable(this.#call("close", stream));
    }
  }
}

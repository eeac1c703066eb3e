/** Calls on a backend, which look the same whether it runs on this thread or in a worker. */

import type { Progress } from "./artifact.ts";
import { Backend, type LoadHooks } from "./backend.ts";
import { disposed, KilnError } from "./errors.ts";
import { unlessAborted } from "./promises.ts";

export const WORKER_NAME = "kilnlm-backend";

export type Method = keyof Backend;

export interface Connection {
  call<M extends Method>(method: M, ...args: Parameters<Backend[M]>): Promise<Awaited<ReturnType<Backend[M]>>>;
  close(): void;
  /** How many chunks to ask for at once. */
  window: number;
}

export interface WorkerRequest {
  id: number;
  method: Method | "load";
  args: unknown[];
}

export type WorkerReply =
  | { progress: Progress }
  | { id: number; value: unknown }
  // Cloning an error drops its class, so a KilnError travels as its message.
  | { id: number; refusal: string }
  | { id: number; error: unknown };

export async function connectLocally(folder: string, portable: boolean, hooks: LoadHooks): Promise<Connection> {
  const backend = await Backend.load(folder, portable, hooks);
  return { call: async (method, ...args) => Reflect.apply(backend[method], backend, args), close() {}, window: 1 };
}

export async function connectToWorker(
  folder: string,
  portable: boolean,
  { onProgress, signal }: LoadHooks,
): Promise<Connection> {
  const connection = new WorkerConnection(onProgress);
  try {
    await unlessAborted(connection.call("load", folder, portable), signal);
    return connection;
  } catch (error) {
    connection.close();
    throw error;
  }
}

class WorkerConnection implements Connection {
  /** The worker runs a little ahead, so that a page that is busy painting does not leave the GPU idle. */
  readonly window = 4;
  readonly #worker = new Worker(import.meta.url, { type: "module", name: WORKER_NAME });
  readonly #pending = new Map<number, { resolve(value: unknown): void; reject(error: unknown): void }>();
  #lastId = 0;
  #failure: KilnError | undefined;

  constructor(onProgress: LoadHooks["onProgress"]) {
    this.#worker.onerror = ({ message }) => {
      this.#end(new KilnError(`The worker failed: ${message ?? `${import.meta.url} did not load in it.`}`));
    };
    this.#worker.onmessage = ({ data: reply }: MessageEvent<WorkerReply>) => {
      if ("progress" in reply) return onProgress?.(reply.progress);
      const caller = this.#pending.get(reply.id);
      this.#pending.delete(reply.id);
      if ("value" in reply) caller?.resolve(reply.value);
      else caller?.reject("refusal" in reply ? new KilnError(reply.refusal) : reply.error);
    };
  }

  call<T>(method: WorkerRequest["method"], ...args: unknown[]): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.#failure) throw this.#failure;
      const id = ++this.#lastId;
      this.#worker.postMessage({ id, method, args } satisfies WorkerRequest);
      this.#pending.set(id, { resolve, reject });
    });
  }

  close(): void {
    this.#end(disposed());
  }

  #end(failure: KilnError): void {
    this.#failure = failure;
    this.#worker.terminate();
    for (const { reject } of this.#pending.values()) reject(failure);
    this.#pending.clear();
  }
}

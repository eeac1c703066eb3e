/**
 * Lends a `fetch` to a worker. A body crosses chunk by chunk, in one buffer that goes to and fro: copies would pile up
 * as garbage on both sides, and Safari cannot transfer a stream.
 */

import { moved } from "../channel.ts";
import { droppable } from "../promises.ts";
import { chunksOf } from "./download.ts";
import type { Fetch, FetchInit } from "./source.ts";

interface Lent {
  stop: AbortController;
  chunks?: AsyncGenerator<Uint8Array>;
}

/** On the thread that has the function. */
export class FetchLender {
  readonly #requests = new Map<number, Lent>();

  constructor(private readonly fetch: Fetch) {}

  async request(id: number, url: string, init: Omit<FetchInit, "signal">) {
    const lent: Lent = { stop: new AbortController() };
    this.#requests.set(id, lent);
    const response = await this.fetch.call(undefined, url, { ...init, signal: lent.stop.signal });
    lent.chunks = chunksOf(response, lent.stop.signal);
    return { status: response.status, headers: [...response.headers] };
  }

  async pull(id: number, spare: Uint8Array): Promise<Uint8Array | undefined> {
    const chunk: Uint8Array | undefined = (await this.#requests.get(id)?.chunks?.next())?.value;
    if (!chunk) return undefined;
    const buffer = chunk.length > spare.buffer.byteLength ? new ArrayBuffer(chunk.length) : spare.buffer;
    const copy = new Uint8Array(buffer, 0, chunk.length);
    copy.set(chunk);
    return moved(copy);
  }

  /** Ends one request, or all. */
  end(id?: number): void {
    for (const [each, lent] of this.#requests) {
      if (each !== (id ?? each)) continue;
      lent.stop.abort();
      if (lent.chunks) droppable(lent.chunks.return(undefined));
      this.#requests.delete(each);
    }
  }
}

/** In the worker. Whoever makes a request aborts it once done, which frees it on the other side. */
export function borrowedFetch(call: <T>(method: keyof FetchLender, ...args: unknown[]) => Promise<T>): Fetch {
  let lastId = 0;
  return async (url, { signal, ...init }) => {
    signal.throwIfAborted();
    const id = ++lastId;
    signal.addEventListener("abort", () => droppable(call("end", id)));
    const head = await call<ResponseInit>("request", id, url, init);
    let chunk: Uint8Array | undefined = new Uint8Array();
    const pull = async (stream: ReadableStreamDefaultController) => {
      chunk = await call("pull", id, chunk && moved(chunk));
      if (chunk) stream.enqueue(chunk);
      else stream.close();
    };
    // It reads nothing ahead, so the last chunk has been used by the time that its buffer goes back.
    return new Response(new ReadableStream({ pull }, { highWaterMark: 0 }), head);
  };
}

/** Lends a `fetch` to a worker. Bodies cross chunk by chunk, when asked for: Safari cannot transfer a stream. */

import { droppable } from "../promises.ts";
import type { Fetch, FetchInit } from "./source.ts";

interface Lent {
  stop: AbortController;
  reader?: ReadableStreamDefaultReader<Uint8Array>;
}

/** On the thread that has the function. */
export class FetchLender {
  readonly #requests = new Map<number, Lent>();

  constructor(private readonly fetch: Fetch) {}

  async request(id: number, url: string, init: Omit<FetchInit, "signal">) {
    const lent: Lent = { stop: new AbortController() };
    this.#requests.set(id, lent);
    const { status, headers, body } = await this.fetch.call(undefined, url, { ...init, signal: lent.stop.signal });
    lent.reader = body?.getReader();
    if (lent.stop.signal.aborted) cancel(lent);
    return { status, headers: [...headers] };
  }

  async pull(id: number): Promise<Uint8Array | undefined> {
    const chunk = (await this.#requests.get(id)?.reader?.read())?.value;
    // A view would take the whole of its buffer along.
    return chunk && chunk.length < chunk.buffer.byteLength ? new Uint8Array(chunk) : chunk;
  }

  /** Ends one request, or all. */
  end(id?: number): void {
    for (const [each, lent] of this.#requests) {
      if (each !== (id ?? each)) continue;
      cancel(lent);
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
    const body = new ReadableStream({
      async pull(stream) {
        const chunk = await call("pull", id);
        if (chunk) stream.enqueue(chunk);
        else stream.close();
      },
    });
    return new Response(body, head);
  };
}

function cancel({ stop, reader }: Lent): void {
  stop.abort();
  if (reader) droppable(reader.cancel());
}

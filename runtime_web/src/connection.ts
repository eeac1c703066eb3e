/** Calls on a backend, which look the same whether it runs on this thread or in a worker. */

import { Backend, type BackendEvents } from "./backend.ts";
import { Channel } from "./channel.ts";
import { disposed } from "./errors.ts";
import { borrowedFetch, FetchLender } from "./files/relay.ts";
import type { Fetch } from "./files/source.ts";
import type { Settings } from "./loader.ts";
import { droppable } from "./promises.ts";
import { type Port, spawn } from "./spawn.ts";

export type Method = Exclude<keyof Backend, "load">;

export interface Connection {
  load(url: string, settings: Settings): Promise<void>;
  call<M extends Method>(method: M, ...args: Parameters<Backend[M]>): Promise<Awaited<ReturnType<Backend[M]>>>;
  /** Lets go of everything, at once. Later calls fail. */
  close(): void;
  /** How many chunks to ask for at once. */
  window: number;
}

export function connectLocally(events: BackendEvents, fetch?: Fetch): Connection {
  let backend: Backend | undefined = new Backend(events);
  return {
    window: 1,
    load: async (url, settings) => backend?.load({ url, fetch }, settings),
    async call(method, ...args): Promise<never> {
      if (!backend) throw disposed();
      return invoke(backend, method, args);
    },
    close() {
      backend?.dispose();
      backend = undefined;
    },
  };
}

export function connectToWorker(events: BackendEvents, fetch?: Fetch): Connection {
  const lender = fetch && new FetchLender(fetch);
  const channel = new Channel(spawn("backend"), (name, args) => invoke(name in events ? events : lender, name, args));
  return {
    // The worker runs a little ahead, so that a page that is busy painting does not leave the device idle.
    window: 4,
    load: (url, settings) => channel.call("load", url, settings, Boolean(fetch)),
    call: (method, ...args) => channel.call(method, ...args),
    close() {
      channel.close(disposed());
      lender?.end();
    },
  };
}

/** The worker's side: one backend, answering its calls. */
export function serveBackend(port: Port): void {
  const backend = new Backend({
    progress: (progress) => droppable(channel.call("progress", progress)),
    started: (info) => droppable(channel.call("started", info)),
  });
  const channel: Channel = new Channel(port, (method, args) => {
    if (method !== "load") return invoke(backend, method, args);
    const [url, settings, borrows] = args as [string, Settings, boolean];
    return backend.load({ url, fetch: borrows ? borrowedFetch(channel.call.bind(channel)) : undefined }, settings);
  });
}

function invoke<T>(target: object | undefined, method: string, args: unknown[]): T {
  return Reflect.apply(Reflect.get(Object(target), method), target, args);
}

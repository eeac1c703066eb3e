/** Calls on a backend, which look the same whether it runs on this thread or in a worker. */

import { Backend, type LoadEvents } from "./backend.ts";
import { Channel } from "./channel.ts";
import { disposed } from "./errors.ts";
import { borrowedFetch, FetchLender } from "./files/relay.ts";
import type { Fetch } from "./files/source.ts";
import type { Settings } from "./loader.ts";
import { type Port, spawn } from "./spawn.ts";
import { Streams } from "./streams.ts";

/** A worker runs a little ahead, so that a page that is busy painting does not leave the device idle. */
const WORKER_BATCH = 8;

export type Method = Exclude<keyof Backend, "load">;

export interface Connection {
  load(url: string, settings: Settings): Promise<void>;
  call<M extends Method>(method: M, ...args: Parameters<Backend[M]>): Promise<Awaited<ReturnType<Backend[M]>>>;
  /** Lets go of everything, at once. Later calls fail. */
  close(): void;
  streams: Streams;
}

export function connectLocally(events: LoadEvents, fetch?: Fetch): Connection {
  const call: Connection["call"] = async (method, ...args): Promise<never> => {
    if (!backend) throw disposed();
    return invoke(backend, method, args);
  };
  const streams = new Streams(call, 1);
  let backend: Backend | undefined = new Backend({ ...events, items: streams.deliver.bind(streams) });
  return {
    call,
    streams,
    load: async (url, settings) => backend?.load({ url, fetch }, settings),
    close() {
      backend?.dispose();
      backend = undefined;
    },
  };
}

export function connectToWorker(events: LoadEvents, fetch?: Fetch): Connection {
  const lender = fetch && new FetchLender(fetch);
  const call: Connection["call"] = (method, ...args) => channel.call(method, ...args);
  const streams = new Streams(call, WORKER_BATCH);
  const all = { ...events, items: streams.deliver.bind(streams) };
  const channel = new Channel(spawn("backend"), (name, args) => invoke(name in all ? all : lender, name, args));
  return {
    call,
    streams,
    load: (url, settings) => channel.call("load", url, settings, Boolean(fetch)),
    close() {
      channel.close(disposed());
      lender?.end();
    },
  };
}

/** The worker's side: one backend, answering its calls. */
export function serveBackend(port: Port): void {
  const backend = new Backend({
    progress: (progress) => channel.tell("progress", progress),
    started: (info) => channel.tell("started", info),
    items: (stream, items) => channel.tell("items", stream, items),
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

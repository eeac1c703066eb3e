/** Fetches a file through dropped connections, stalls, busy servers and wrong content. */

import { DownloadError, messageOf } from "../errors.ts";
import { IN_BROWSER } from "../host.ts";
import { droppable, sleep, unlessAborted } from "../promises.ts";
import { type FetchInit, fileUrl, isLocal, type Source, withoutQuery } from "./source.ts";

/** The pauses between attempts. They start over whenever an attempt gets further than any before it. */
const PAUSES_MS = [250, 1000, 3000, 6000];
const MAX_PAUSE_MS = 60_000;
export const STALL_MS = 30_000;
/** How many wrong copies of a file show that the server has no right one. */
const MAX_DAMAGED = 3;
const READ_BYTES = 2 ** 18;
/** Chromium collects a stream that only its own pending read refers to, and that read then never ends. */
const reading = new Set<object>();

/** Why an attempt failed. Any other error that it throws is taken for a fault of the network. */
export class Fault extends Error {
  constructor(
    message: string,
    readonly kind: "refused" | "busy" | "damaged",
    readonly pauseMs = 0,
  ) {
    super(message);
  }
}

export interface Wanted {
  path: string;
  sha256: string;
  /** Filled with the file, and of its size. */
  data: Uint8Array;
  isSound(): Promise<boolean>;
  onBytes(received: number): void;
}

export async function download(source: Source, wanted: Wanted, signal: AbortSignal): Promise<void> {
  const { path, sha256, data } = wanted;
  const url = fileUrl(source.url, path);
  // The digest keeps a CDN from answering with the file of an earlier compile.
  if (!isLocal(source.url)) url.search += `${url.search && "&"}sha256=${sha256}`;
  let [received, furthest, failures, damaged] = [0, 0, 0, 0];
  while (true) {
    try {
      const headers: FetchInit["headers"] = received && received < data.length ? { Range: `bytes=${received}-` } : {};
      // The browser's own cache would hold a second copy, and would hold on to a damaged one.
      const init = { signal, headers, ...(IN_BROWSER && { cache: "no-store" as const }) };
      await request(source, url, init, STALL_MS, async (status, chunks) => {
        if (status !== 206) received = 0;
        for await (const chunk of chunks) {
          if (received + chunk.length > data.length) throw damage(`it is longer than ${data.length} bytes`);
          data.set(chunk, received);
          received += chunk.length;
          wanted.onBytes(received);
        }
      });
      // A proxy may end a body early and call it whole, so what came is kept.
      if (received < data.length) throw new Error(`it has ${received} of its ${data.length} bytes.`);
      if (!(await wanted.isSound())) throw damage("its SHA-256 is not the one in the manifest");
      return;
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof DownloadError) throw error;
      if (error instanceof Fault && error.kind === "damaged") {
        if (++damaged === MAX_DAMAGED) throw cannotRead(url, error);
        [received, furthest] = [0, 0];
        // A CDN may have stored the wrong file under that very address.
        url.search += `&again=${Math.random().toString(36).slice(2)}`;
      }
      if (received > furthest) [furthest, failures] = [received, 0];
      await pauseOrGiveUp(url, error, failures++, signal);
    }
  }
}

/** Waits before the next attempt, or throws if there is to be none. */
export async function pauseOrGiveUp(url: URL, error: unknown, failures: number, signal: AbortSignal): Promise<void> {
  const pause = PAUSES_MS[failures];
  const fault = error instanceof Fault ? error : undefined;
  if (pause === undefined || fault?.kind === "refused" || isLocal(url.href)) throw cannotRead(url, error);
  await sleep(Math.min(Math.max(pause, fault?.pauseMs ?? 0), MAX_PAUSE_MS), signal);
}

/** One attempt, which fails if nothing arrives for `stallMs`. A chunk is valid only until the next is asked for. */
export async function request<T>(
  { fetch = globalThis.fetch }: Source,
  url: URL,
  init: FetchInit,
  stallMs: number,
  read: (status: number, chunks: AsyncIterable<Uint8Array>) => Promise<T>,
): Promise<T> {
  const ended = new AbortController();
  const signal = AbortSignal.any([init.signal, ended.signal]);
  // A caller's `fetch` may take no notice of the signal.
  try {
    const response = await watched(Promise.resolve(fetch(url.href, { ...init, signal })), signal, stallMs);
    const { ok, status, headers } = response;
    if (ok) return await read(status, chunksOf(response, signal, stallMs));
    const busy = status >= 500 || status === 408 || status === 429;
    // 416 says that the file ends before what has been received does.
    const kind = busy ? "busy" : status === 416 ? "damaged" : "refused";
    throw new Fault(`the server answered ${status}.`, kind, 1000 * Number(headers.get("Retry-After")) || 0);
  } finally {
    ended.abort();
  }
}

/** Reads into one small buffer where the stream allows it. Otherwise every chunk is garbage, which piles up. */
export async function* chunksOf(
  { body }: Response,
  signal: AbortSignal,
  stallMs = STALL_MS,
): AsyncGenerator<Uint8Array> {
  if (!body) return;
  let reader: ReadableStreamBYOBReader;
  try {
    reader = body.getReader({ mode: "byob" });
  } catch {
    reader = body.getReader() as never;
  }
  const reuses = !(reader instanceof ReadableStreamDefaultReader);
  let buffer = new ArrayBuffer(READ_BYTES);
  reading.add(reader);
  try {
    while (true) {
      const { done, value } = await watched(reader.read(new Uint8Array(buffer)), signal, stallMs);
      if (done) return;
      yield value;
      if (reuses) buffer = value.buffer;
    }
  } finally {
    reading.delete(reader);
    droppable(reader.cancel());
  }
}

/** A caller's `fetch` may take no notice of the signal, and storage has no time limit of its own. */
function watched<T>(work: Promise<T>, signal: AbortSignal, stallMs: number): Promise<T> {
  let timer: ReturnType<typeof setTimeout>;
  const limited = new Promise<T>((resolve, reject) => {
    timer = setTimeout(() => reject(new Error(`nothing arrived for ${stallMs / 1000} seconds.`)), stallMs);
    work.then(resolve, reject);
  });
  return unlessAborted(limited, signal).finally(() => clearTimeout(timer));
}

function damage(how: string): Fault {
  return new Fault(`the file is damaged: ${how}.`, "damaged");
}

function cannotRead(url: URL, cause: unknown): DownloadError {
  return new DownloadError(`Cannot read ${withoutQuery(url)}: ${messageOf(cause)}`, { cause });
}

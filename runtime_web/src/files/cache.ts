/**
 * Keeps files by their SHA-256, and a record of each model that says which files are still wanted.
 *
 * A model has a record of its last whole load and one of a load that has not finished. So an update that is cut short
 * can resume, and meanwhile the earlier version still loads offline. Storage that fails only costs downloads.
 */

import type { Manifest } from "../artifact.ts";
import { IN_BROWSER } from "../host.ts";
import { chunksOf } from "./download.ts";
import { folderUrl, isLocal, withoutQuery } from "./source.ts";

const FILES = "kilnlm-files";
const MODELS = "kilnlm-models";
/** Only the start of a key: nothing is fetched from it. */
const KEYS = "https://kilnlm.invalid/";
const STATES = ["whole", "partial"] as const;
const PIECE_BYTES = 2 ** 20;
/** How long to wait for another tab's download of a file. The system may have suspended that tab. */
const TURN_MS = 20_000;

export interface CachedModel {
  url: string;
  name: string;
  /** The size of the files that its device needs, and how much of that is in the cache. */
  bytes: number;
  cached: number;
}

interface ModelRecord {
  url: string;
  state: (typeof STATES)[number];
  manifest: Manifest;
  /** The files that its device needs. */
  paths: string[];
}

/** One model's use of the cache. */
export class ModelCache {
  #writable = false;

  private constructor(
    private readonly url: string,
    private readonly files: Cache,
    private readonly models: Cache,
  ) {}

  /** Nothing where there is no storage: outside browsers, on plain HTTP, or where the user has blocked it. */
  static async open(url: string): Promise<ModelCache | undefined> {
    const stores = !isLocal(url) && (await openStores());
    return stores ? new ModelCache(withoutQuery(url), ...stores) : undefined;
  }

  async manifest(): Promise<Manifest | undefined> {
    for (const state of STATES) {
      const record = await quietly(async () => (await this.models.match(recordKey(this.url, state)))?.json());
      if (record) return record.manifest;
    }
    return undefined;
  }

  /** Comes before any `keep`, so that another tab's sweep never takes those files for strays. */
  async begin(manifest: Manifest, paths: string[]): Promise<void> {
    this.#writable = await this.#record({ url: this.url, state: "partial", manifest, paths });
  }

  /** Makes this the version that loads offline, and drops the files that only the earlier one had. */
  async finish(manifest: Manifest, paths: string[]): Promise<void> {
    this.#writable = false;
    if (!(await this.#record({ url: this.url, state: "whole", manifest, paths }))) return;
    await quietly(() => this.models.delete(recordKey(this.url, "partial")).then(() => sweep(this.files, this.models)));
  }

  /** Fills `data`, if the cache has a file of that size which then proves sound. Any other is deleted. */
  async recall(
    sha256: string,
    data: Uint8Array,
    isSound: () => Promise<boolean>,
    signal: AbortSignal,
  ): Promise<boolean> {
    const response = await quietly(() => this.files.match(KEYS + sha256));
    if (!response) return false;
    const sound = await quietly(async () => {
      let size = 0;
      for await (const chunk of chunksOf(response, signal)) {
        data.set(chunk, size);
        size += chunk.length;
      }
      return size === data.length && isSound();
    });
    signal.throwIfAborted();
    if (!sound) await quietly(() => this.files.delete(KEYS + sha256));
    return sound ?? false;
  }

  /** After one refusal it stops, and leaves the rest of the quota to the page. */
  async keep(sha256: string, data: Uint8Array): Promise<void> {
    if (!this.#writable) return;
    // In pieces, as a response made of the array would copy all of it.
    let at = 0;
    const body = new ReadableStream({
      pull(stream) {
        if (at >= data.length) return stream.close();
        stream.enqueue(data.subarray(at, at + PIECE_BYTES));
        at += PIECE_BYTES;
      },
    });
    await this.files.put(KEYS + sha256, new Response(body)).catch(() => {
      this.#writable = false;
    });
  }

  /** Runs `job` once no other tab is getting that file, so that two tabs download it once between them. */
  async inTurn(sha256: string, signal: AbortSignal, job: () => Promise<void>): Promise<void> {
    const patience = new AbortController();
    const timer = setTimeout(() => patience.abort(), TURN_MS);
    let running: Promise<void> | undefined;
    const options = { signal: AbortSignal.any([signal, patience.signal]) };
    if (this.#writable) await quietly(() => navigator.locks.request(KEYS + sha256, options, () => (running = job())));
    clearTimeout(timer);
    signal.throwIfAborted();
    return running ?? job();
  }

  async cachedBytes(manifest: Manifest, paths: string[]): Promise<number> {
    return bytesOf(manifest, paths, await keysOf(this.files));
  }

  async #record(record: ModelRecord): Promise<boolean> {
    const put = () => this.models.put(recordKey(record.url, record.state), Response.json(record)).then(() => true);
    return (await quietly(put)) ?? false;
  }
}

/** The models that this origin has cached, whole or in part. It asks nothing of the network. */
export async function listCachedModels(): Promise<CachedModel[]> {
  const stores = await openStores();
  if (!stores) return [];
  const [present, records] = await Promise.all([keysOf(stores[0]), recordsOf(stores[1])]);
  const models = new Map<string, CachedModel>();
  for (const { url, state, manifest, paths } of records) {
    if (state === "partial" && models.has(url)) continue;
    const [bytes, cached] = [bytesOf(manifest, paths), bytesOf(manifest, paths, present)];
    models.set(url, { url, name: manifest.name, bytes, cached });
  }
  return [...models.values()];
}

/** Forgets a model, and deletes those of its files that no other model has. One that is loaded keeps running. */
export async function deleteCachedModel(url: string | URL): Promise<void> {
  const [folder, stores] = [withoutQuery(folderUrl(url)), await openStores()];
  if (!stores) return;
  await Promise.all(STATES.map((state) => stores[1].delete(recordKey(folder, state))));
  await sweep(...stores);
}

/** The size of these files, or of those among them that are `present`. */
export function bytesOf({ files }: Manifest, paths: string[], present?: Set<string>): number {
  const counted = paths.map((path) => files[path]).filter((file) => present?.has(KEYS + file?.sha256) ?? true);
  return counted.reduce((sum, file) => sum + (file?.bytes ?? 0), 0);
}

async function sweep(files: Cache, models: Cache): Promise<void> {
  // Files first: one that is listed here had its record written earlier still.
  const strays = await keysOf(files);
  for (const { manifest } of await recordsOf(models)) {
    for (const { sha256 } of Object.values(manifest.files)) strays.delete(KEYS + sha256);
  }
  await Promise.all([...strays].map((key) => files.delete(key)));
}

async function openStores(): Promise<[files: Cache, models: Cache] | undefined> {
  return IN_BROWSER ? quietly(() => Promise.all([caches.open(FILES), caches.open(MODELS)])) : undefined;
}

async function keysOf(files: Cache): Promise<Set<string>> {
  return new Set((await quietly(() => files.keys()))?.map(({ url }) => url));
}

async function recordsOf(models: Cache): Promise<ModelRecord[]> {
  const records = await Promise.all((await models.matchAll()).map((response) => quietly(() => response.json())));
  return records.filter((record) => record?.manifest?.files && record.paths);
}

function recordKey(url: string, state: ModelRecord["state"]): string {
  return `${KEYS}${state}/${encodeURIComponent(url)}`;
}

async function quietly<T>(work: () => Promise<T>): Promise<T | undefined> {
  try {
    return await work();
  } catch {
    return undefined;
  }
}

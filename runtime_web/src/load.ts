/** The ways in: each checks its options, then loads a model or says what a load would do. */

import type { Progress } from "./artifact.ts";
import type { LoadEvents, ModelInfo } from "./backend.ts";
import { connectLocally, connectToWorker } from "./connection.ts";
import type { DeviceInfo } from "./device.ts";
import { KilnError, messageOf } from "./errors.ts";
import { type Fetch, locate, type ModelSource } from "./files/source.ts";
import { IN_BROWSER } from "./host.ts";
import { Loader, type ModelDescription, type Settings } from "./loader.ts";
import { Model } from "./model.ts";
import { unlessAborted } from "./promises.ts";
import { canSpawn } from "./spawn.ts";
import { chooseTargets, DEVICES } from "./targets.ts";

export interface LoadOptions extends Settings {
  /** Whether the model runs in a worker. By default it does in a browser, and not elsewhere. */
  worker?: boolean;
  /** Makes every request for the model's files, always on the thread that called `load`. */
  fetch?: Fetch;
  onProgress?: (progress: Progress) => void;
  /** Cancels the load. Files that are already whole stay cached. */
  signal?: AbortSignal;
}

type Rule = [expected: string, accepts: (value: never) => boolean];

const MAX_THREADS = 256;
const FLAG: Rule = ["true or false", (value) => typeof value === "boolean"];
const FUNCTION: Rule = ["a function", (value) => typeof value === "function"];
const RULES: Record<keyof LoadOptions, Rule> = {
  device: [`one of ${DEVICES.join(", ")}`, (value) => DEVICES.includes(value)],
  worker: FLAG,
  portable: FLAG,
  threads: [`an integer from 1 to ${MAX_THREADS}`, (n: number) => Number.isInteger(n) && n >= 1 && n <= MAX_THREADS],
  wasm: ["a WebAssembly.Module", (value: object) => value instanceof WebAssembly.Module],
  cache: FLAG,
  fetch: FUNCTION,
  onProgress: FUNCTION,
  signal: ["an AbortSignal", (value: object) => value instanceof AbortSignal],
};

/** Loads the folder that `kilnlm compile` wrote. A URL may be relative to the page. */
export async function load(source: ModelSource, options: LoadOptions = {}): Promise<Model> {
  const { worker = IN_BROWSER && canSpawn(), fetch: own, onProgress, signal, ...settings } = checked(options);
  if (worker && !canSpawn()) throw new KilnError("This runtime has no workers. Leave the worker option out.");
  const { url, fetch } = locate(source, own);
  const state = {} as { info: ModelInfo };
  const events: LoadEvents = {
    // On its own, so that a fault in the caller's function is reported as that, and not as a failed download.
    progress: (progress) => queueMicrotask(() => onProgress?.(progress)),
    started(info) {
      state.info = info;
    },
  };
  const connection = worker ? startWorker(events, fetch) : connectLocally(events, fetch);
  try {
    await unlessAborted(connection.load(url, settings), signal);
    return new Model(connection, state, await connection.call("traits"));
  } catch (error) {
    connection.close();
    throw error;
  }
}

/** What `load` would do with the same arguments. It fetches only the manifest. */
export async function describeModel(source: ModelSource, options: LoadOptions = {}): Promise<ModelDescription> {
  const { fetch, signal = new AbortController().signal, ...settings } = checked(options);
  return (await Loader.open(locate(source, fetch), settings, signal)).describe();
}

/** The device that `load` would try first. It fetches nothing, and rejects if there is none. */
export async function detectDevice(options: LoadOptions = {}): Promise<DeviceInfo> {
  return (await chooseTargets(checked(options))).devices[0];
}

function startWorker(...parts: Parameters<typeof connectToWorker>) {
  try {
    return connectToWorker(...parts);
  } catch (cause) {
    throw new KilnError(`The worker cannot start: ${messageOf(cause)} Allow it, or pass worker: false.`, { cause });
  }
}

/** The options that are given. One that is null is not. */
function checked(options: LoadOptions): LoadOptions {
  if (typeof options !== "object" || options === null) throw new KilnError("The options must be an object.");
  const given = Object.entries(options).filter(([, value]) => value != null);
  for (const [name, value] of given) {
    if (!Object.hasOwn(RULES, name)) {
      throw new KilnError(`Unknown option '${name}'. The options are ${Object.keys(RULES).join(", ")}.`);
    }
    const [expected, accepts] = RULES[name as keyof LoadOptions];
    if (!accepts(value as never)) throw new KilnError(`${name} must be ${expected}.`);
  }
  if (options.device === "webgpu" && (options.threads || options.wasm)) {
    throw new KilnError("threads and wasm are options of the wasm device, not of webgpu.");
  }
  options.signal?.throwIfAborted();
  return Object.fromEntries(given);
}

/**
 * Starts workers and imports the optional parts, wherever kilnlm.js has ended up.
 *
 * The bundle is its own worker script: one file to host and to fetch.
 * Bundlers take `new URL(file, import.meta.url)` as a request to copy that file as it is, under a name of their own.
 * So the first thread works out the addresses, and hands them to each worker in its name.
 */

import { DownloadError, KilnError, messageOf } from "./errors.ts";
import { IN_BROWSER, IN_WORKERD, nodeModule } from "./host.ts";

export type Role = "backend" | "thread";

/** One end of the line between a worker and the thread that started it. */
export interface Port {
  post(message: unknown, transfer?: Transferable[]): void;
  listen<T>(onMessage: (message: T) => void, onError?: (error: KilnError) => void): void;
  /** Ends the worker. */
  close(): void;
}

interface Parts {
  structured: typeof import("./structured.ts").default;
  sha256: typeof import("./sha256.ts").default;
  xgrammar: typeof import("@mlc-ai/web-xgrammar");
}

type Scripts = Record<"runtime" | keyof Parts, string>;

interface NodePort {
  postMessage(message: unknown, transfer: Transferable[]): void;
  on(event: string, listener: (value: never) => void): void;
  unref(): void;
  terminate?(): void;
}

interface NodeThreads {
  Worker: new (script: URL, options: { workerData: string; execArgv: string[] }) => NodePort;
  workerData: unknown;
  parentPort: NodePort;
}

const PREFIX = "kilnlm ";
/** A browser remembers an import that failed, so the next has another address. */
let failedImports = 0;

const nodeThreads = () => nodeModule<NodeThreads>("node:worker_threads");

export function canSpawn(): boolean {
  return IN_BROWSER ? "Worker" in globalThis : !IN_WORKERD && Boolean(nodeThreads());
}

export function spawn(role: Role): Port {
  const name = PREFIX + JSON.stringify({ ...scripts(), role });
  const script = new URL(scripts().runtime);
  const threads = !IN_BROWSER && nodeThreads();
  if (threads) return nodePort(new threads.Worker(script, { workerData: name, execArgv: [] }), role === "thread");
  if (script.origin === location.origin) return webPort(new Worker(script, { type: "module", name }));
  // A worker's script must be of the page's origin, but it may import from a CDN.
  const shim = URL.createObjectURL(new Blob([`import ${JSON.stringify(script)}`], { type: "text/javascript" }));
  const worker = new Worker(shim, { type: "module", name });
  URL.revokeObjectURL(shim);
  return webPort(worker);
}

/** If `spawn` started this thread: what for, and the line to its parent. */
export function spawned(): { role: Role; port: Port } | undefined {
  const role = assignment()?.role;
  const threads = role && !IN_BROWSER && nodeThreads();
  return role && { role, port: threads ? nodePort(threads.parentPort) : webPort(self as unknown as Worker) };
}

/** Imports one of the files beside kilnlm.js that most pages never need. */
export async function importPart<Name extends keyof Parts>(name: Name): Promise<Parts[Name]> {
  if (IN_WORKERD) throw new KilnError(`This runtime cannot import ${name}.js, which that request needs.`);
  try {
    return (await import(scripts()[name] + (failedImports ? `#${failedImports}` : ""))).default;
  } catch (cause) {
    failedImports++;
    throw new DownloadError(`Cannot load ${name}.js, which belongs beside kilnlm.js: ${messageOf(cause)}`, { cause });
  }
}

function assignment(): (Scripts & { role: Role }) | undefined {
  if ("document" in globalThis) return undefined;
  const name = IN_BROWSER ? self.name : nodeThreads()?.workerData;
  return typeof name === "string" && name.startsWith(`${PREFIX}{`) ? JSON.parse(name.slice(PREFIX.length)) : undefined;
}

function scripts(): Scripts {
  return (
    assignment() ?? {
      runtime: new URL("./kilnlm.js", import.meta.url).href,
      structured: new URL("./structured.js", import.meta.url).href,
      sha256: new URL("./sha256.js", import.meta.url).href,
      xgrammar: new URL("./xgrammar.js", import.meta.url).href,
    }
  );
}

function webPort(worker: Worker): Port {
  return {
    post: (message, transfer = []) => worker.postMessage(message, transfer),
    listen(onMessage, onError) {
      worker.onmessage = ({ data }) => onMessage(data);
      if (onError && "terminate" in worker)
        worker.onerror = ({ message }) => onError(failed(message ?? `${scripts().runtime} did not load.`));
    },
    close: () => worker.terminate(),
  };
}

/** A `daemon` does not keep the process alive. */
function nodePort(worker: NodePort, daemon = false): Port {
  return {
    post: (message, transfer = []) => worker.postMessage(message, transfer),
    listen(onMessage, onError) {
      worker.on("message", onMessage);
      if (onError) worker.on("error", (error) => onError(failed(messageOf(error))));
      if (daemon) worker.unref();
    },
    close: () => worker.terminate?.(),
  };
}

function failed(reason: string): KilnError {
  return new KilnError(`The worker failed: ${reason}`);
}

/**
 * The service worker: keeps the pages for use offline, and gives them the headers that threads need.
 *
 * It asks the network first, so a site that is deployed again is new at the next visit. It answers only for the files
 * named here. The runtime keeps the models.
 */

interface WorkerEvent {
  request: Request;
  waitUntil(work: Promise<unknown>): void;
  respondWith(response: Promise<Response>): void;
}

declare const POLICY: string;
declare const clients: { claim(): Promise<void> };
declare const registration: ServiceWorkerRegistration;
declare function skipWaiting(): Promise<void>;
declare function addEventListener(type: string, listener: (event: WorkerEvent) => void): void;

/** What the chat page has fetched before this worker can see it. */
const FIRST = ["./", "app.js", "style.css", "icon.svg"];
const FILES = [...FIRST, "models.json", "kilnlm.js", "markdown.js", "bench.html", "bench.js", "bench.css"];
/** After this, a connection counts as dead if there is a copy to use. */
const PATIENCE_MILLISECONDS = 4000;

const address = (file: string) => new URL(file, location.href).href;
// Sites may share an origin, as on GitHub Pages.
const CACHE = `site ${address("./")}`;
// Without storage, or room in it, the site still works online.
const ignore = () => undefined;
const store = caches.open(CACHE).catch(ignore);
const writes = new Map<string, Promise<unknown>>();

async function keep(files: string[], cache: RequestCache): Promise<void> {
  // All or none, so that the copies are of one version.
  await (await store)?.addAll(files.map((file) => new Request(file, { cache }))).catch(ignore);
}

/** Browsers keep a worker whose script is gone. It must not meddle with the next site at this address. */
async function leaveIfReplaced(): Promise<void> {
  const { ok, status, headers } = await fetch(location.href, { cache: "no-cache" });
  // Some hosts answer for a missing file with their front page.
  const gone = ok ? headers.get("Content-Type")?.startsWith("text/html") : status === 404 || status === 410;
  if (gone) await Promise.all([registration.unregister(), caches.delete(CACHE)]);
}

async function latest(file: string, event: WorkerEvent): Promise<Response> {
  const cache = await store;
  // A worker runs the script that its page has just fetched.
  const isWorker = event.request.destination === "worker";
  if (isWorker) await writes.get(file);
  const copy = await cache?.match(file).catch(ignore);
  if (copy && isWorker) return copy;
  const fetched = fetch(event.request, { cache: "no-cache" }).then((response) => {
    if (response.ok && cache) {
      // With no room for the new version, the old one must not pass for it. After a broken download it stays.
      const failed = (error: Error) => error.name === "QuotaExceededError" && cache.delete(file).catch(ignore);
      const written = cache.put(file, response.clone()).catch(failed);
      writes.set(file, written);
      event.waitUntil(written);
    }
    return response.status < 500 ? response : (copy ?? response);
  });
  if (!copy) return fetched;
  const late = new Promise<Response>((resolve) => setTimeout(resolve, PATIENCE_MILLISECONDS, copy));
  return Promise.race([fetched.catch(() => copy), late]);
}

function isolated(response: Response): Response {
  // A redirect cannot be read. The browser follows it and asks again.
  if (!response.status) return response;
  const changed = new Response(response.body, response);
  changed.headers.set("Cross-Origin-Opener-Policy", "same-origin");
  changed.headers.set("Cross-Origin-Embedder-Policy", "require-corp");
  return changed;
}

/** A page states its own policy, but a worker takes one only from a header. */
function confined(response: Response, { destination }: Request): Response {
  if (destination === "worker") response.headers.append("Content-Security-Policy", POLICY);
  return response;
}

addEventListener("install", (event) => {
  skipWaiting();
  event.waitUntil(keep(FIRST, "force-cache"));
});
addEventListener("activate", (event) => event.waitUntil(clients.claim()));
addEventListener("message", (event) => event.waitUntil(keep(FILES, "no-cache")));
addEventListener("fetch", (event) => {
  // Some hosts redirect bench.html to bench.
  const path = event.request.url.replace(/[?#].*/, "").replace(/\/index\.html$/, "/");
  const file = FILES.map(address).find((known) => known === path || known === `${path}.html`);
  if (!file || event.request.method !== "GET") return;
  if (event.request.mode === "navigate") event.waitUntil(leaveIfReplaced().catch(ignore));
  event.respondWith(latest(file, event).then((response) => confined(isolated(response), event.request)));
});

export {};

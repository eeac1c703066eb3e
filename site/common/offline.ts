/** The page's side of the service worker. There is none on plain HTTP, or in some private windows. */

const PATIENCE_MILLISECONDS = 3000;
const workers: ServiceWorkerContainer | undefined = navigator.serviceWorker;
let kept = false;

/** On a first visit to a host that does not send the headers for threads, this reloads the page and never resolves. */
export async function startServiceWorker(): Promise<void> {
  if (!workers) return;
  const registered = workers.register("sw.js");
  const isNew = await new Promise((resolve) => {
    // A forced reload bypasses a worker that is active, which then never takes over.
    registered.then(
      ({ active }) => active?.state === "activated" && resolve(false),
      () => resolve(false),
    );
    if (workers.controller) resolve(false);
    workers.addEventListener("controllerchange", () => resolve(true));
    setTimeout(resolve, PATIENCE_MILLISECONDS, false);
  });
  if (isNew && !crossOriginIsolated && self === top) await new Promise(() => location.reload());
  document.addEventListener("visibilitychange", keepForOffline);
}

/** Fetches the files that the visitor has not needed yet. It waits until they cannot delay the first token. */
export function keepForOffline(): void {
  if (!kept) workers?.controller?.postMessage("keep");
  kept = Boolean(workers?.controller);
}

/** The benchmark page. */

import { announce, find, showError } from "../common/dom.ts";
import { endProgress, showProgress } from "../common/download.ts";
import { fetchListings, size } from "../common/listings.ts";
import { startServiceWorker } from "../common/offline.ts";
import { read } from "../common/storage.ts";
import type { LoadOptions } from "../kilnlm.js";
import { measure } from "./measure.ts";
import { showReport } from "./results.ts";

const button = find<HTMLButtonElement>("#run");
const models = find<HTMLSelectElement>("#model");
let running: AbortController | undefined;

function say(step: string): void {
  endProgress(step);
  announce(step);
}

async function benchmark(signal: AbortSignal): Promise<void> {
  const { load } = await import("../kilnlm.js");
  const device = find<HTMLSelectElement>("#device").value as LoadOptions["device"];
  const start = performance.now();
  const model = await load(models.value, { device, signal, onProgress: showProgress });
  const load_seconds = Math.round(performance.now() - start) / 1000;
  try {
    showReport({ load_seconds, ...(await measure(model, signal, say)) });
  } finally {
    await model.dispose();
  }
}

async function toggle(): Promise<void> {
  if (running) return running.abort();
  running = new AbortController();
  button.textContent = "Stop";
  showError("");
  say("Loading…");
  try {
    await benchmark(running.signal);
    say("Done.");
  } catch (error) {
    say("Stopped.");
    if (!running.signal.aborted) showError(error);
  }
  running = undefined;
  button.textContent = "Run";
}

async function start(): Promise<void> {
  document.documentElement.style.colorScheme = read("theme") ?? "";
  await startServiceWorker();
  for (const { name, bytes, url } of await fetchListings()) {
    if (url) models.add(new Option(`${name} · ${size(bytes)}`, url, false, name === read("model")));
  }
  if (!models.length) throw new Error("This site has no model that runs in a browser.");
  button.addEventListener("click", toggle);
  button.disabled = false;
}

start().catch(showError);

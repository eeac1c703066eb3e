/** A download's progress bar, and its line of text. */

import type { Progress } from "../kilnlm.js";
import { find } from "./dom.ts";
import { size } from "./listings.ts";

/** The speed is that of about this long. */
const WINDOW_MILLISECONDS = 3000;

const bar = find<HTMLProgressElement>("#progress");
const status = find("#progress-text");
let samples: { time: number; fetched: number }[] = [];
let stalled: number | undefined;

export function showProgress({ loaded, total, cached }: Progress): void {
  const now = { time: performance.now(), fetched: loaded - cached };
  while (samples[1] && samples[1].time < now.time - WINDOW_MILLISECONDS) samples.shift();
  samples.push(now);
  const first = samples[0] ?? now;
  const rate = (1000 * (now.fetched - first.fetched)) / (now.time - first.time);
  const seconds = Math.ceil((total - loaded) / rate);
  const left = seconds < 100 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  const amount = `${size(loaded)} of ${size(total)}`;
  bar.hidden = false;
  bar.value = loaded / total;
  clearTimeout(stalled);
  if (loaded < total) {
    status.textContent = rate > 0 ? `${amount} · ${size(rate)}/s · ${left} left` : amount;
    stalled = setTimeout(() => status.replaceChildren(`${amount} · waiting…`), WINDOW_MILLISECONDS);
  } else {
    status.textContent = "Preparing the kernels…";
  }
}

export function endProgress(text: string): void {
  clearTimeout(stalled);
  samples = [];
  bar.hidden = true;
  status.textContent = text;
}

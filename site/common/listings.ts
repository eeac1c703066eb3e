/** The site's models, and words for sizes and devices. */

import type { DeviceInfo } from "../kilnlm.js";

/** An entry of the models.json that kilnlm/site.py writes. */
export interface Listing {
  name: string;
  bytes: number;
  /** Its folder, if a browser can run it. */
  url: string | null;
  /** Where a server runs it, if one does. */
  api?: string;
}

export async function fetchListings(): Promise<Listing[]> {
  const response = await fetch("models.json", { cache: "no-cache" });
  if (!response.ok) throw new Error(`Cannot read models.json: the server answered ${response.status}.`);
  return response.json();
}

export function size(bytes: number): string {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}

export function describeDevice({ name, description, software, threads }: DeviceInfo): string {
  if (name === "wasm") return `CPU · WebAssembly, ${threads} thread${threads === 1 ? "" : "s"}`;
  return `${software ? "Software adapter, not a GPU" : "GPU"} · ${description}`;
}

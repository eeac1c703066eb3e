/**
 * This site's share of `localStorage`, which a browser may refuse or find full.
 *
 * Unlike IndexedDB, it has a quota that models cannot fill, and a write that finishes even as the tab closes.
 */

// Sites may share an origin, as on GitHub Pages.
const PREFIX = `kilnlm ${new URL(".", location.href).pathname} `;

type Area = "localStorage" | "sessionStorage";

function attempt<T>(work: () => T): T | null {
  try {
    return work();
  } catch {
    return null;
  }
}

export function read(key: string, area: Area = "localStorage"): string | null {
  return attempt(() => window[area].getItem(PREFIX + key));
}

/** Says whether it worked. Null removes the key. */
export function write(key: string, value: string | null, area: Area = "localStorage"): boolean {
  const work = () =>
    value === null ? window[area].removeItem(PREFIX + key) : window[area].setItem(PREFIX + key, value);
  return attempt(work) !== null;
}

export function readJson<T>(text: string | null): T | null {
  return attempt(() => JSON.parse(text ?? ""));
}

/** Calls back for each key there is now, and whenever another tab changes one. */
export function watch(changed: (key: string) => void): void {
  const tell = (key: string | null) => key?.startsWith(PREFIX) && changed(key.slice(PREFIX.length));
  attempt(() => Object.keys(localStorage))?.forEach(tell);
  addEventListener("storage", (event) => tell(event.key));
}

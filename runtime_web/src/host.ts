/** What differs between browsers and the runtimes of servers. */

export const IN_BROWSER = "document" in globalThis || "importScripts" in globalThis;

/** It imitates Node's modules, but runs only the code that was deployed, on one thread. */
export const IN_WORKERD = globalThis.navigator?.userAgent === "Cloudflare-Workers";

/** One of Node's modules, which Deno has too. Asked for in this way, no bundler looks for it. */
export function nodeModule<T>(name: string): T | undefined {
  const { process } = globalThis as { process?: { getBuiltinModule?(name: string): T } };
  return process?.getBuiltinModule?.(name);
}

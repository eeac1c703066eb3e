/** What differs between browsers and the runtimes of servers. */

export const IN_BROWSER = "document" in globalThis || "importScripts" in globalThis;

/** One of Node's modules, which Deno has too. Asked for in this way, no bundler looks for it. */
export function nodeModule<T>(name: string): T | undefined {
  const { process } = globalThis as { process?: { getBuiltinModule?(name: string): T } };
  return process?.getBuiltinModule?.(name);
}

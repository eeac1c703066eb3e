/** Fetches and checks `kilnlm.json`, or recalls it when the server cannot be reached. */

import type { Manifest } from "../artifact.ts";
import { ArtifactError } from "../errors.ts";
import { IN_BROWSER } from "../host.ts";
import { Fault, pauseOrGiveUp, request, STALL_MS } from "./download.ts";
import { fileUrl, MANIFEST, type Source, withoutQuery } from "./source.ts";

const FORMAT = 2;
/** For the manifest and each file that it lists. The compiler writes none over 24 MiB. */
const MAX_BYTES = 64 * 2 ** 20;
/** With a cached copy at hand, a network that hardly works is not worth a long wait. */
const CACHED_STALL_MS = 4000;

export async function readManifest(source: Source, cached: unknown, signal: AbortSignal): Promise<Manifest> {
  const url = fileUrl(source.url, MANIFEST);
  const init = { signal, headers: {}, ...(IN_BROWSER && { cache: "no-cache" as const }) };
  for (let failures = 0; ; failures++) {
    let text: string;
    try {
      text = await request(source, url, init, cached ? CACHED_STALL_MS : STALL_MS, readText);
    } catch (error) {
      signal.throwIfAborted();
      // A server that says no, to a password or a model that has gone, is believed.
      if (cached && !(error instanceof Fault && error.kind === "refused")) return checked(cached, url);
      await pauseOrGiveUp(url, error, failures, signal);
      continue;
    }
    // What is not JSON may be the login page of a hotel's network.
    return checked(parsed(text) ?? cached, url);
  }
}

async function readText(_status: number, chunks: AsyncIterable<Uint8Array>): Promise<string> {
  const decoder = new TextDecoder();
  let text = "";
  for await (const chunk of chunks) {
    text += decoder.decode(chunk, { stream: true });
    if (text.length > MAX_BYTES) throw new Fault(`it is longer than ${MAX_BYTES} bytes.`, "refused");
  }
  return text;
}

function parsed(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

function checked(value: unknown, url: URL): Manifest {
  const manifest = value as Manifest | undefined;
  const refusal = (reason: string) => new ArtifactError(`${withoutQuery(url)} ${reason}.`);
  if (manifest?.format === undefined) throw refusal("is not the manifest of a model");
  if (manifest.format !== FORMAT) {
    throw refusal(`has format version ${manifest.format}, and this runtime reads version ${FORMAT}`);
  }
  for (const key of ["spec", "targets", "files", "tensors", "stop_token_ids", "context_length"] as const) {
    if (!manifest[key]) throw refusal(`has no ${key}`);
  }
  for (const [path, file] of Object.entries(manifest.files)) {
    // A path that left the folder would take the caller's credentials with it.
    const inside = path.split("/").every((part) => !["", ".", ".."].includes(part));
    const sized = Number.isInteger(file?.bytes) && file.bytes >= 0 && file.bytes <= MAX_BYTES;
    if (!inside || !sized || !/^[\da-f]{64}$/.test(file.sha256)) throw refusal(`has a bad entry for the file ${path}`);
  }
  for (const [name, tensor] of Object.entries(manifest.tensors)) {
    const fits = tensor?.offset >= 0 && tensor.offset + tensor.bytes <= Number(manifest.files[tensor.file]?.bytes);
    if (!fits) throw refusal(`has a bad entry for the tensor ${name}`);
  }
  return manifest;
}

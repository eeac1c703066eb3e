/** Where a model's files are. A server, a disk and a picked folder all answer through a `fetch`. */

import { ArtifactError, KilnError } from "../errors.ts";
import { IN_BROWSER, nodeModule } from "../host.ts";

export const MANIFEST = "kilnlm.json";

export interface FetchInit {
  signal: AbortSignal;
  headers: Record<string, string>;
  cache?: "no-cache" | "no-store";
}

export type Fetch = (url: string, init: FetchInit) => Promise<Response>;

/** The part of a `FileSystemDirectoryHandle` that is used. */
export interface FolderHandle {
  name: string;
  getDirectoryHandle(name: string): Promise<FolderHandle>;
  getFileHandle(name: string): Promise<{ getFile(): Promise<Blob> }>;
}

/** A URL, a path outside browsers, or a folder from `showDirectoryPicker()` or `<input webkitdirectory>`. */
export type ModelSource = string | URL | FolderHandle | ArrayLike<File>;

export interface Source {
  /** The folder. Its query, if any, goes with every request. */
  url: string;
  /** In place of the global one. */
  fetch?: Fetch;
}

export function locate(source: ModelSource, fetch?: Fetch): Source {
  if (typeof source === "string" || source instanceof URL) {
    const url = folderUrl(source);
    return { url, fetch: fetch ?? (isLocal(url) && !IN_BROWSER ? fromDisk : undefined) };
  }
  if (fetch) throw new KilnError("fetch cannot be used with a picked folder.");
  if (typeof source === "object" && source !== null) {
    if ("getFileHandle" in source) return picked(source.name, (path) => inHandle(source, path));
    if ("length" in source) return fromFiles(Array.from(source));
  }
  throw new KilnError("Expected a model's URL, a directory handle or a list of files.");
}

/** Files that are on this machine already: not worth caching, or asking for twice. */
export function isLocal(url: string): boolean {
  return url.startsWith("file:");
}

export function folderUrl(source: string | URL): string {
  // One letter is a Windows drive, not a scheme.
  const isPath = !IN_BROWSER && typeof source === "string" && !/^[a-z][a-z\d+.-]+:/i.test(source);
  const path = isPath && nodeModule<{ pathToFileURL(path: string): URL }>("node:url")?.pathToFileURL(source);
  try {
    const url = new URL(path || source, globalThis.document?.baseURI ?? (IN_BROWSER ? location.href : undefined));
    url.pathname = url.pathname.replace(/\/(kilnlm\.json)?$|$/, "/");
    url.hash = "";
    return url.href;
  } catch (cause) {
    throw new KilnError(`'${source}' is not a URL.`, { cause });
  }
}

export function fileUrl(folder: string, path: string): URL {
  const url = new URL(path.split("/").map(encodeURIComponent).join("/"), folder);
  url.search = new URL(folder).search;
  return url;
}

/** For messages and the cache's records, since a query may hold a secret. */
export function withoutQuery(url: string | URL): string {
  return String(url).replace(/\?.*/, "");
}

interface DiskFile {
  read(into: ArrayBufferView): Promise<{ bytesRead: number }>;
  close(): Promise<void>;
}

/** A stream of bytes, which reads straight into its reader's buffer. */
async function fromDisk(url: string): Promise<Response> {
  const files = nodeModule<{ open(path: URL): Promise<DiskFile> }>("node:fs/promises");
  if (!files) throw new Error("this runtime has no files.");
  const file = await files.open(new URL(url));
  const body = new ReadableStream({
    type: "bytes",
    autoAllocateChunkSize: 2 ** 16,
    async pull(stream) {
      const request = stream.byobRequest as ReadableStreamBYOBRequest;
      const { bytesRead } = await file.read(request.view as ArrayBufferView);
      if (!bytesRead) await file.close().then(() => stream.close());
      request.respond(bytesRead);
    },
    cancel: () => file.close(),
  });
  return new Response(body);
}

function picked(name: string, open: (path: string[]) => Promise<Blob | undefined>): Source {
  const url = `file:///${encodeURIComponent(name || "model")}/`;
  const fetch = async (address: string) => {
    const file = await open(address.slice(url.length).split("/").map(decodeURIComponent));
    if (!file) throw new Error("the folder has no such file.");
    return new Response(file);
  };
  return { url, fetch };
}

async function inHandle(folder: FolderHandle, [name = "", ...rest]: string[]): Promise<Blob> {
  if (rest.length) return inHandle(await folder.getDirectoryHandle(name), rest);
  return (await folder.getFileHandle(name)).getFile();
}

function fromFiles(files: File[]): Source {
  const byPath = new Map(files.map((file) => [`/${file?.webkitRelativePath || file?.name}`, file]));
  const [manifest, ...others] = [...byPath.keys()].filter((path) => path.endsWith(`/${MANIFEST}`));
  if (!manifest || others.length) {
    const found = manifest ? `${1 + others.length} models` : `no ${MANIFEST}`;
    throw new ArtifactError(`The folder holds ${found}. Pick one that kilnlm compile wrote.`);
  }
  const root = manifest.split("/").slice(0, -1);
  return picked(root.at(-1) ?? "", async (path) => byPath.get([...root, ...path].join("/")));
}

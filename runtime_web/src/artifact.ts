import { defined, KilnError, messageOf } from "./errors.ts";
import type { Plan } from "./plan.ts";

/** An artifact's `kilnlm.json`. docs/artifact.md describes each field. */
export interface Manifest {
  format: number;
  name: string;
  spec: { vocab_size: number };
  quant: string;
  context_length: number;
  stop_token_ids: number[];
  stop_strings?: string[];
  special_tokens: Record<string, string>;
  sampling: { temperature: number; top_k: number; top_p: number };
  targets: string[];
  files: Record<string, { bytes: number; sha256: string }>;
  tensors: Record<string, { file: string; offset: number; bytes: number }>;
}

/** Bytes of all the files that a load needs. */
export interface Progress {
  loaded: number;
  total: number;
}

const FORMAT = 2;
const TOKENIZER = "tokenizer.json";
const CHAT_TEMPLATE = "chat_template.jinja";

/** One target of a compiled model's folder on a web server. Every file is checked against the manifest. */
export class Artifact {
  readonly #planPath: string;
  readonly #total: number;
  #loaded = 0;

  private constructor(
    readonly manifest: Manifest,
    private readonly folder: URL,
    target: string,
    private readonly signal: AbortSignal,
    private readonly onProgress?: (progress: Progress) => void,
  ) {
    this.#planPath = `${target}/plan.json`;
    const shards = Object.values(manifest.tensors).map(({ file }) => file);
    const needed = new Set([TOKENIZER, CHAT_TEMPLATE, this.#planPath, ...shards]);
    this.#total = [...needed].reduce((sum, path) => sum + (manifest.files[path]?.bytes ?? 0), 0);
  }

  static async open(
    folder: URL,
    target: string,
    signal: AbortSignal,
    onProgress?: (progress: Progress) => void,
  ): Promise<Artifact> {
    const url = new URL("kilnlm.json", folder);
    const manifest: Manifest | null = await download(url, { signal, cache: "no-cache" }, (response) => response.json());
    if (manifest?.format !== FORMAT) {
      throw new KilnError(`${url} has format version ${manifest?.format}, and this runtime reads version ${FORMAT}.`);
    }
    if (!manifest.targets.includes(target)) {
      throw new KilnError(`${manifest.name} has no ${target} target. Compile it with --target ${target}.`);
    }
    return new Artifact(manifest, folder, target, signal, onProgress);
  }

  async plan(): Promise<Plan> {
    return JSON.parse(await this.#text(this.#planPath));
  }

  planDigest(): string {
    return defined(this.manifest.files[this.#planPath], this.#planPath).sha256;
  }

  tokenizer(): Promise<string> {
    return this.#text(TOKENIZER);
  }

  async chatTemplate(): Promise<string | null> {
    return CHAT_TEMPLATE in this.manifest.files ? this.#text(CHAT_TEMPLATE) : null;
  }

  async read(path: string): Promise<Uint8Array<ArrayBuffer>> {
    const { bytes, sha256 } = defined(this.manifest.files[path], path);
    // The query keeps caches from answering with the file of an earlier compile.
    const url = new URL(`${path}?sha256=${sha256}`, this.folder);
    const damaged = (how: string) => new KilnError(`${new URL(path, this.folder)} is damaged: ${how}.`);
    const data = new Uint8Array(bytes);
    let received = 0;
    const write = (chunk: Uint8Array) => {
      if (received + chunk.length > bytes) throw damaged(`it is longer than ${bytes} bytes`);
      data.set(chunk, received);
      received += chunk.length;
      this.#loaded += chunk.length;
      this.onProgress?.({ loaded: this.#loaded, total: this.#total });
    };
    await download(url, { signal: this.signal }, async ({ body }) => body?.pipeTo(new WritableStream({ write })));
    if (received < bytes) throw damaged(`it has ${received} of its ${bytes} bytes`);
    if ((await sha256Of(data)) !== sha256) throw damaged("its SHA-256 is not the one in the manifest");
    return data;
  }

  async #text(path: string): Promise<string> {
    return new TextDecoder().decode(await this.read(path));
  }
}

async function download<T>(url: URL, init: RequestInit, read: (response: Response) => Promise<T>): Promise<T> {
  try {
    const response = await fetch(url, init);
    if (!response.ok) throw new Error(`the server answered ${response.status}.`);
    return await read(response);
  } catch (cause) {
    if (cause instanceof KilnError) throw cause;
    throw new KilnError(`Cannot read ${url.origin}${url.pathname}: ${messageOf(cause)}`, { cause });
  }
}

async function sha256Of(data: BufferSource): Promise<string> {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", data));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

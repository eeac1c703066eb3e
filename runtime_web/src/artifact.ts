import { defined } from "./errors.ts";
import { bytesOf, type ModelCache } from "./files/cache.ts";
import { download } from "./files/download.ts";
import type { Source } from "./files/source.ts";
import { Lock } from "./promises.ts";
import type { Sampling } from "./sampling.ts";
import { importPart } from "./spawn.ts";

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
  sampling: Pick<Sampling, "temperature" | "top_k" | "top_p"> & Partial<Sampling>;
  targets: string[];
  files: Record<string, { bytes: number; sha256: string }>;
  tensors: Record<string, { file: string; offset: number; bytes: number }>;
}

/** Bytes of all the files that a load needs. */
export interface Progress {
  loaded: number;
  total: number;
  /** How much of `loaded` came from the cache. */
  cached: number;
}

export interface LoadHooks {
  onProgress?: (progress: Progress) => void;
  signal: AbortSignal;
}

const TOKENIZER = "tokenizer.json";
const TEMPLATES = { default: "chat_template.jinja", tool_use: "additional_chat_templates/tool_use.jinja" };
const PROGRESS_STEPS = 1000;

/** One load's view of a compiled model's folder. Every file is checked against the manifest, wherever it comes from. */
export class Artifact {
  /** Held by whatever copies a file, as hashing and uploading do, so that there is one such copy at a time. */
  readonly copying = new Lock();
  readonly #progress: Progress;
  #reported = 0;

  /** `paths` are the files that will be read. */
  constructor(
    readonly manifest: Manifest,
    paths: string[],
    private readonly source: Source,
    private readonly cache: ModelCache | undefined,
    private readonly hooks: LoadHooks,
  ) {
    this.#progress = { loaded: 0, total: bytesOf(manifest, paths), cached: 0 };
  }

  entry(path: string): Manifest["files"][string] {
    return defined(this.manifest.files[path], path);
  }

  /** The tokenizer, and the chat templates by name if there are any. */
  async texts(): Promise<[tokenizer: string, templates: Record<string, string> | null]> {
    const listed = Object.entries(TEMPLATES).filter(([, path]) => path in this.manifest.files);
    const named = listed.map(async ([name, path]) => [name, await this.text(path)]);
    const [tokenizer, templates] = await Promise.all([this.text(TOKENIZER), Promise.all(named)]);
    return [tokenizer, templates.length ? Object.fromEntries(templates) : null];
  }

  async text(path: string): Promise<string> {
    return new TextDecoder().decode(await this.read(path));
  }

  /** The file's bytes, at the start of `into` if that is given. */
  async read(path: string, into?: ArrayBuffer): Promise<Uint8Array<ArrayBuffer>> {
    const { bytes, sha256 } = this.entry(path);
    const { cache, hooks } = this;
    const data = new Uint8Array(into ?? new ArrayBuffer(bytes), 0, bytes);
    const isSound = async () => (await this.copying.run(() => sha256Of(data))) === sha256;
    let counted = 0;
    // Progress stands still while a file comes for the second time.
    const onBytes = (received: number) => {
      if (received > counted) this.#advance(received - counted, received === bytes);
      counted = Math.max(counted, received);
    };
    const obtain = async () => {
      if (await cache?.recall(sha256, data, isSound, hooks.signal)) {
        this.#progress.cached += bytes;
        return onBytes(bytes);
      }
      await download(this.source, { path, sha256, data, isSound, onBytes }, hooks.signal);
      await cache?.keep(sha256, data);
    };
    await (cache ? cache.inTurn(sha256, hooks.signal, obtain) : obtain());
    return data;
  }

  #advance(bytes: number, ended: boolean): void {
    this.#progress.loaded += bytes;
    const { loaded, total } = this.#progress;
    if (this.hooks.signal.aborted || (!ended && loaded - this.#reported < total / PROGRESS_STEPS)) return;
    this.#reported = loaded;
    this.hooks.onProgress?.({ ...this.#progress });
  }
}

/** The files that `texts` reads. */
export function textPaths({ files }: Manifest): string[] {
  return [TOKENIZER, ...Object.values(TEMPLATES)].filter((path) => path in files);
}

async function sha256Of(data: Uint8Array<ArrayBuffer>): Promise<string> {
  const digest = crypto.subtle
    ? new Uint8Array(await crypto.subtle.digest("SHA-256", data))
    : (await importPart("sha256"))(data);
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

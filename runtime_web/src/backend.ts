/** A loaded model, on the thread that runs it. Every argument and result can cross to or from a worker. */

import { Artifact, type Progress } from "./artifact.ts";
import type { Device, DeviceInfo } from "./device.ts";
import { Engine } from "./engine.ts";
import { unlessAborted } from "./promises.ts";
import {
  type Chunk,
  type GenerateOptions,
  Generator,
  type Message,
  type TokenIds,
  type TokenSource,
} from "./text/generation.ts";
import type { Outcomes } from "./tuning/records.ts";
import { requestDevice } from "./webgpu/adapter.ts";
import { WebGpuDevice } from "./webgpu/device.ts";

export interface ModelInfo {
  name: string;
  quant: string;
  context_length: number;
  device: DeviceInfo;
  /** For each operator, the kernel variant that this GPU runs, and why. */
  choices: Outcomes;
}

export interface LoadHooks {
  onProgress?: (progress: Progress) => void;
  signal?: AbortSignal;
}

export class Backend {
  readonly #streams = new Map<number, { chunks: AsyncGenerator<Chunk>; stop: AbortController }>();
  #lastStream = 0;

  private constructor(
    private readonly modelInfo: ModelInfo,
    private readonly device: Device,
    private readonly engine: Engine,
    private readonly generator: Generator,
  ) {}

  static async load(folder: string, portable: boolean, { onProgress, signal }: LoadHooks): Promise<Backend> {
    const opened = await requestDevice(portable);
    const [device, info] = [new WebGpuDevice(opened), opened.info];
    const downloads = new AbortController();
    const build = async () => {
      const artifact = await Artifact.open(new URL(folder), info.name, downloads.signal, onProgress);
      const { manifest } = artifact;
      const plan = await artifact.plan();
      const text = Promise.all([artifact.tokenizer(), artifact.chatTemplate()]);
      // The tokenizer is built while the weights download, which is before there is an engine.
      const source: TokenSource = { generate: (...request) => engine.generate(...request) };
      const [generator, { plan: chosen, choices }] = await Promise.all([
        text.then(([tokenizer, template]) => new Generator(manifest, tokenizer, template, source)),
        device.start(artifact, plan, portable),
      ]);
      const engine = new Engine(chosen, device, manifest.spec.vocab_size);
      const { name, quant, context_length } = manifest;
      return new Backend({ name, quant, context_length, device: info, choices }, device, engine, generator);
    };
    try {
      return await unlessAborted(build(), signal);
    } catch (error) {
      downloads.abort();
      device.close();
      throw error;
    }
  }

  info(): ModelInfo {
    return this.modelInfo;
  }

  encodeChat(messages: readonly Message[]): number[] {
    return this.generator.encodeChat(messages);
  }

  /** Checks a request and returns its stream's number. No work starts before `next`. */
  open(textOrIds: string | TokenIds, options: GenerateOptions): number {
    const prompt = this.generator.encodePrompt(textOrIds);
    const stop = new AbortController();
    const chunks = this.#stoppable(prompt, this.generator.generate(prompt, options), stop.signal);
    this.#streams.set(++this.#lastStream, { chunks, stop });
    return this.#lastStream;
  }

  /** The stream's next chunk, or nothing once it has ended. Calls may overlap, and are answered in order. */
  async next(stream: number): Promise<Chunk | undefined> {
    return (await this.#streams.get(stream)?.chunks.next())?.value;
  }

  close(stream: number): void {
    this.#streams.get(stream)?.stop.abort();
    this.#streams.delete(stream);
  }

  logits(ids: TokenIds): Promise<Float32Array[]> {
    return this.engine.logits(this.generator.checkIds(ids));
  }

  reset(): Promise<void> {
    return this.engine.reset();
  }

  dispose(): void {
    this.device.close();
  }

  async *#stoppable(prompt: number[], chunks: AsyncGenerator<Chunk>, signal: AbortSignal): AsyncGenerator<Chunk> {
    await this.engine.prefill(prompt, signal);
    signal.throwIfAborted();
    for await (const chunk of chunks) {
      yield chunk;
      signal.throwIfAborted();
    }
  }
}

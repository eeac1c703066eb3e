/** A loaded model, on the thread that runs it. Every argument and result can cross to or from a worker. */

import type { Progress } from "./artifact.ts";
import { Engine } from "./engine.ts";
import { disposed } from "./errors.ts";
import type { Source } from "./files/source.ts";
import { Floor } from "./floor.ts";
import { Loader, type ModelSummary, type Settings, type Started, type TextHandler } from "./loader.ts";
import { type KernelTime, profile } from "./profile.ts";
import { droppable, Lock } from "./promises.ts";
import type { TemplateMethod, TemplateTraits } from "./prompts.ts";
import {
  type Chunk,
  type GenerateOptions,
  Generator,
  type Input,
  type TokenIds,
  type TokenSource,
} from "./text/generation.ts";
import type { Outcomes } from "./tuning/records.ts";

export interface ModelInfo extends ModelSummary {
  /** For each operator, the kernel variant that this GPU runs, and why. */
  choices: Outcomes;
}

/** Both are called again if the model is loaded again. */
export interface LoadEvents {
  progress(progress: Progress): void;
  started(info: ModelInfo): void;
}

export interface BackendEvents extends LoadEvents {
  items(stream: number, items: unknown[]): void;
}

/** Items that come within two frames share a message, since each message wakes the page's thread. */
const HOLD_MS = 32;

interface Stream {
  chunks: AsyncGenerator<unknown>;
  stop: AbortController;
  sentAt: number;
}

interface Running extends Started {
  engine: Engine;
}

export class Backend {
  readonly #streams = new Map<number, Stream>();
  #lastStream = 0;
  readonly #floor = new Floor();
  /** Nothing else uses the device while it is replaced or timed. */
  readonly #turns = new Lock();
  readonly #life = new AbortController();
  // `load` sets these, and nothing else is called before it has resolved.
  #loader!: Loader;
  #generator!: Generator;
  #running!: Running;

  constructor(private readonly events: BackendEvents) {}

  async load(source: Source, settings: Settings): Promise<void> {
    this.#loader = await Loader.open(source, settings, this.#life.signal);
    const tokens: TokenSource = { generate: (...request) => this.#running.engine.generate(...request) };
    await this.#start(([tokenizer, templates]) => {
      this.#generator ??= new Generator(this.#loader.manifest, tokenizer, templates as never, tokens);
    });
  }

  traits(): TemplateTraits {
    try {
      const { family, takesSystem, takesTools } = this.#generator.template;
      return { family, takesSystem, takesTools };
    } catch {
      // A model with no template can still continue a prompt. A chat gets the reason.
      return { family: "other", takesSystem: false, takesTools: false };
    }
  }

  template(method: TemplateMethod, args: unknown[]): unknown {
    const { template } = this.#generator;
    return Reflect.apply(template[method], template, args);
  }

  /** Checks a request and returns its stream's number. No work starts before `pull`. */
  async open(input: Input, options: GenerateOptions): Promise<{ stream: number; promptTokens: number }> {
    const { prompt, chunks } = await this.#generator.open(input, options);
    return { stream: this.#register((signal) => this.#stoppable(prompt, chunks, signal)), promptTokens: prompt.length };
  }

  /** A stream, so that it can be stopped, whose one item is the list of times. */
  openProfile(): number {
    return this.#register((signal) => this.#profile(signal));
  }

  /** Sends the stream's next items as events, and says whether it has more. Calls may overlap, and run in order. */
  pull(stream: number, count: number): Promise<boolean> {
    return this.#floor.run(stream, () => this.#turns.run(() => this.#send(stream, count)));
  }

  close(stream: number): void {
    const { chunks, stop } = this.#streams.get(stream) ?? {};
    this.#streams.delete(stream);
    this.#floor.leave(stream);
    stop?.abort();
    if (chunks) droppable(chunks.return(undefined));
  }

  logits(ids: TokenIds): Promise<Float32Array[]> {
    const checked = this.#generator.checkIds(ids);
    return this.#turns.run(async () => (await this.#ready()).engine.logits(checked));
  }

  reset(): Promise<void> {
    // A lost device has nothing left to forget.
    return this.#turns.run(async () => (this.#running.device.failed ? undefined : this.#running.engine.reset()));
  }

  /** Also cancels a load. */
  dispose(): void {
    this.#life.abort(disposed());
    for (const stream of this.#streams.keys()) this.close(stream);
    this.#running?.device.close();
  }

  async #start(onText?: TextHandler): Promise<void> {
    const started = await this.#loader.start({ signal: this.#life.signal, onProgress: this.events.progress }, onText);
    const { summary, plan, device, choices } = started;
    this.#running = { ...started, engine: new Engine(plan, device, this.#loader.manifest.spec.vocab_size) };
    this.events.started({ ...summary, choices });
  }

  /** What a new request runs on. Streams that had begun on a lost device stay with it, and fail. */
  async #ready(): Promise<Running> {
    this.#life.signal.throwIfAborted();
    if (this.#running.device.failed) {
      this.#running.device.close();
      await this.#start();
    }
    return this.#running;
  }

  #register(start: (signal: AbortSignal) => AsyncGenerator<unknown>): number {
    const stop = new AbortController();
    this.#streams.set(++this.#lastStream, { chunks: start(stop.signal), stop, sentAt: -Infinity });
    return this.#lastStream;
  }

  async #send(id: number, count: number): Promise<boolean> {
    const stream = this.#streams.get(id);
    if (!stream) return false;
    const held: unknown[] = [];
    const flush = () => {
      if (held.length) this.events.items(id, held.splice(0));
      stream.sentAt = performance.now();
    };
    try {
      for (let made = 0; made < count; made++) {
        const { done, value } = await stream.chunks.next();
        if (done) return false;
        held.push(value);
        if (performance.now() >= stream.sentAt + HOLD_MS) flush();
      }
      return true;
    } finally {
      flush();
    }
  }

  async *#stoppable(prompt: number[], chunks: AsyncGenerator<Chunk>, signal: AbortSignal): AsyncGenerator<Chunk> {
    await (await this.#ready()).engine.prefill(prompt, signal);
    signal.throwIfAborted();
    yield* chunks;
  }

  async *#profile(signal: AbortSignal): AsyncGenerator<KernelTime[]> {
    const running = await this.#ready();
    await running.engine.reset();
    yield profile(running, signal);
  }
}

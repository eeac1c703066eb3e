/** Replays a plan in WebAssembly. Work is queued as on a GPU, and runs in slices so that the thread stays responsive. */

import type { Artifact } from "../artifact.ts";
import type { Call, LoadableDevice, Step } from "../device.ts";
import { ArtifactError, DeviceLostError, disposed, type KilnError, messageOf } from "../errors.ts";
import { type Launch, type Plan, STATE } from "../plan.ts";
import { droppable, Lock } from "../promises.ts";
import { type Port, spawn } from "../spawn.ts";
import type { Outcomes } from "../tuning/records.ts";
import { uploadWeights, type WeightSink } from "../weights.ts";
import { cannotCompile, describeWasm, labelOf, modulePath, type WasmInfo, type WasmOptions } from "./features.ts";
import { ALARM, CLOSED, Layout, THREADS, TRAPPED } from "./memory.ts";
import { instantiate, type Thread } from "./thread.ts";

export { describeWasm, type WasmOptions, wasmFiles } from "./features.ts";

const SLICE_MS = 20;

export class WasmDevice implements LoadableDevice, WeightSink {
  readonly info: WasmInfo;
  readonly #queue = new Lock();
  #helpers: Port[] = [];
  #layout: Layout | undefined;
  #thread: Thread | undefined;
  #failure: KilnError | undefined;

  constructor(private readonly options: WasmOptions) {
    this.info = describeWasm(options);
  }

  get failed(): boolean {
    return this.#failure !== undefined;
  }

  async start(artifact: Artifact, plan: Plan & { build?: string }): Promise<{ plan: Plan; choices: Outcomes }> {
    const { wasm } = this.options;
    if (wasm && labelOf(wasm).build !== plan.build) {
      throw new ArtifactError("The wasm option is a module of another model, or of an earlier compile of this one.");
    }
    this.#check();
    this.#layout = new Layout(plan, this.info.threads);
    await Promise.all([this.#startThreads(artifact, plan), uploadWeights(artifact, plan, this, Promise.resolve())]);
    return { plan, choices: {} };
  }

  write(buffer: string, offset: number, data: Uint8Array): void {
    this.#alive(this.#layout).buffer(buffer).set(data, offset);
  }

  submit(state: Int32Array<ArrayBuffer>, calls: Call[]): void {
    this.#check();
    const bytes = new Uint8Array(state.slice().buffer);
    droppable(this.#queue.run(() => this.#execute(bytes, calls)));
  }

  read(buffer: string, size: number, before?: Step): Promise<ArrayBuffer> {
    if (before) this.submit(...before);
    return this.#queue.run(async () => this.#alive(this.#layout).buffer(buffer).slice(0, size).buffer);
  }

  wait(): Promise<void> {
    return this.#queue.run(async () => this.#check());
  }

  close(): void {
    this.#end(disposed());
  }

  async #startThreads(artifact: Artifact, plan: Plan): Promise<void> {
    const module = this.options.wasm ?? (await compile(await artifact.read(modulePath(this.info))));
    const { memory, control, scratch } = this.#alive(this.#layout);
    const [own = 0, ...others] = scratch;
    const job = { module, memory, control, kernels: Object.keys(plan.kernels) };
    const thread = await instantiate({ ...job, scratch: own });
    this.#check();
    thread.control[THREADS] = scratch.length;
    this.#thread = thread;
    // Nothing waits for a helper: it takes tasks once it is there, and one that cannot start only costs speed.
    for (const scratch of others) {
      const helper = spawn("thread");
      this.#helpers.push(helper);
      helper.listen(Boolean, (error) => console.warn(`kilnlm is running on fewer threads. ${error.message}`));
      helper.post({ ...job, scratch });
    }
  }

  async #execute(state: Uint8Array, calls: Call[]): Promise<void> {
    // The last step's token goes on its way before this one takes the thread.
    await turn();
    this.write(STATE, 0, state);
    let until = Date.now() + SLICE_MS;
    for (const { launches, rows, tail = Infinity, unread = 0 } of calls) {
      const [count, skipped] = [BigInt(rows), BigInt(unread)];
      for (const [index, launch] of launches.entries()) {
        if (Date.now() > until) {
          await turn();
          until = Date.now() + SLICE_MS;
        }
        this.#launch(launch, count, index < tail ? 0n : skipped);
      }
    }
  }

  #launch(launch: Launch, rows: bigint, unread: bigint): void {
    const { control, run } = this.#alive(this.#thread);
    try {
      if (this.#helpers.length) Atomics.notify(control, ALARM);
      run(this.#alive(this.#layout).launch(launch), rows, unread);
      if (control[TRAPPED]) throw new Error("it trapped on another thread");
    } catch (cause) {
      this.#end(new DeviceLostError(`The kernel ${launch.kernel} failed: ${messageOf(cause)}.`, { cause }));
    }
  }

  /** A memory cannot be freed but by letting go of it, on every thread. */
  #end(failure: KilnError): void {
    if (this.#thread) {
      for (const word of [CLOSED, ALARM]) Atomics.store(this.#thread.control, word, 1);
      Atomics.notify(this.#thread.control, ALARM);
    }
    for (const helper of this.#helpers) helper.close();
    this.#failure ??= failure;
    [this.#helpers, this.#layout, this.#thread] = [[], undefined, undefined];
  }

  #alive<T>(part: T | undefined): T {
    if (part === undefined) throw this.#failure ?? new Error("The device has not been started.");
    return part;
  }

  #check(): void {
    if (this.#failure) throw this.#failure;
  }
}

function compile(code: BufferSource): Promise<WebAssembly.Module> {
  return WebAssembly.compile(code).catch((cause) => Promise.reject(cannotCompile(cause)));
}

/** Lets the event loop run. A timer would take 4 ms in a browser, and a second in a hidden tab. */
function turn(): Promise<void> {
  return new Promise((resolve) => {
    if (!globalThis.MessageChannel) return void setTimeout(resolve);
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(0);
  });
}

/** Replays a plan on WebGPU. Everything is built at load, so a step only records commands. */

import type { Artifact } from "../artifact.ts";
import type { Call, Device } from "../device.ts";
import { defined, disposed, KilnError, messageOf } from "../errors.ts";
import { type Launch, LOGITS, type Plan, SAMPLED, STATE } from "../plan.ts";
import { uploadWeights, type WeightSink } from "../weights.ts";
import { type BoundLaunch, bindLaunches } from "./kernels.ts";

const READS_IN_FLIGHT = { [SAMPLED]: 2, [LOGITS]: 1 };

export class WebGpuDevice implements Device, WeightSink {
  readonly #buffers = new Map<string, GPUBuffer>();
  /** For each buffer that is read back, the staging buffers that no read is using. */
  readonly #staging = new Map<string, GPUBuffer[]>();
  #launches = new Map<Launch, BoundLaunch>();
  /** WebGPU reports faults out of line and carries on with garbage, so the first one fails every later call. */
  #failure: KilnError | undefined;
  readonly #lost: Promise<void>;

  constructor(private readonly gpu: GPUDevice) {
    this.#lost = gpu.lost.then(({ reason, message }) => {
      this.#failure ??= new KilnError(`The GPU device was lost (${message || reason}). Load the model again.`);
    });
    gpu.addEventListener("uncapturederror", ({ error }) => this.#fail(error));
  }

  async load(artifact: Artifact, plan: Plan): Promise<void> {
    // Checked on its own first, so that a model which does not fit is refused before its download.
    await this.#checked(async () => this.#allocate(plan));
    await this.#checked(async () => {
      const binding = bindLaunches(this.gpu, plan, (name) => this.#buffer(name));
      [this.#launches] = await Promise.all([binding, uploadWeights(artifact, plan, this)]);
    });
  }

  write(buffer: string, offset: number, data: ArrayBufferView<ArrayBuffer>): void {
    this.#check();
    this.gpu.queue.writeBuffer(this.#buffer(buffer), offset, data);
  }

  submit(state: Int32Array<ArrayBuffer>, calls: Call[]): void {
    this.write(STATE, 0, state);
    let encoder = this.gpu.createCommandEncoder();
    let pass = encoder.beginComputePass();
    const flush = () => {
      pass.end();
      this.gpu.queue.submit([encoder.finish()]);
    };
    for (const { launches, rows } of calls) {
      for (const launch of launches) {
        const { pipeline, bindGroup } = defined(this.#launches.get(launch), launch.kernel);
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, bindGroup);
        pass.dispatchWorkgroups(launch.groups, Math.ceil(rows / launch.rows_per_group));
        if (launch.ends_submit) {
          flush();
          encoder = this.gpu.createCommandEncoder();
          pass = encoder.beginComputePass();
        }
      }
    }
    flush();
  }

  async read(buffer: string, size: number): Promise<ArrayBuffer> {
    this.#check();
    const ring = this.#staging.get(buffer);
    const staging = ring?.shift();
    if (!ring || !staging) throw new Error(`No staging buffer is free for ${buffer}.`);
    const encoder = this.gpu.createCommandEncoder();
    encoder.copyBufferToBuffer(this.#buffer(buffer), 0, staging, 0, size);
    this.gpu.queue.submit([encoder.finish()]);
    await this.#finish(staging.mapAsync(GPUMapMode.READ, 0, size));
    const data = staging.getMappedRange(0, size).slice(0);
    staging.unmap();
    ring.push(staging);
    return data;
  }

  wait(): Promise<void> {
    return this.#finish(this.gpu.queue.onSubmittedWorkDone());
  }

  close(): void {
    this.#failure = disposed();
    this.gpu.destroy();
  }

  #allocate(plan: Plan): void {
    const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
    for (const [label, { bytes }] of Object.entries(plan.buffers)) {
      this.#buffers.set(label, this.gpu.createBuffer({ label, size: bytes, usage: STORAGE | COPY_SRC | COPY_DST }));
    }
    for (const [name, length] of Object.entries(READS_IN_FLIGHT)) {
      const create = () => this.gpu.createBuffer({ size: this.#buffer(name).size, usage: MAP_READ | COPY_DST });
      this.#staging.set(name, Array.from({ length }, create));
    }
  }

  #buffer(name: string): GPUBuffer {
    return defined(this.#buffers.get(name), name);
  }

  /** Runs `work` and waits for WebGPU's verdict on it. A lack of memory is named first, as it causes other errors. */
  async #checked(work: () => Promise<void>): Promise<void> {
    this.gpu.pushErrorScope("validation");
    this.gpu.pushErrorScope("out-of-memory");
    await work();
    for (const scope of [this.gpu.popErrorScope(), this.gpu.popErrorScope()]) {
      await this.#finish(scope.then((error) => error && this.#fail(error)));
    }
  }

  async #finish(work: Promise<unknown>): Promise<void> {
    try {
      await work;
    } catch (error) {
      // Losing the device aborts a mapping, possibly before `lost` has given the reason.
      if (error instanceof DOMException && error.name === "AbortError") await this.#lost;
      this.#fail({ message: messageOf(error) });
    }
    this.#check();
  }

  #fail(error: GPUError): void {
    const cause = error instanceof GPUOutOfMemoryError ? "has too little free memory for this model" : "failed";
    this.#failure ??= new KilnError(`The GPU ${cause}: ${error.message}`);
  }

  #check(): void {
    if (this.#failure) throw this.#failure;
  }
}

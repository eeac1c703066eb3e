/** Replays a plan on WebGPU. Everything is built at load, so a step only records commands. */

import type { Artifact } from "../artifact.ts";
import type { Call, DeviceInfo, Gpu, LoadableDevice, Step } from "../device.ts";
import { DeviceError, defined, disposed, OutOfMemoryError } from "../errors.ts";
import { type Launch, LOGITS, type Plan, SAMPLED, STATE } from "../plan.ts";
import { chooseVariants, type Outcomes } from "../tuning/records.ts";
import { allLaunches, withVariants } from "../tuning/variants.ts";
import { uploadWeights, type WeightSink } from "../weights.ts";
import type { OpenGpu } from "./adapter.ts";
import { Faults } from "./faults.ts";
import { Kernels } from "./kernels.ts";

const READS_IN_FLIGHT = { [SAMPLED]: 2, [LOGITS]: 1 };

export class WebGpuDevice implements LoadableDevice, Gpu, WeightSink {
  readonly info: DeviceInfo;
  readonly identity: string;
  readonly features: ReadonlySet<string>;
  readonly software: boolean;
  private readonly gpu: GPUDevice;
  readonly #portable: boolean;
  readonly #buffers = new Map<string, GPUBuffer>();
  /** For each buffer that is read back, the staging buffers that no read is using. */
  readonly #staging = new Map<string, GPUBuffer[]>();
  #kernels: Kernels | undefined;
  /** What the start of the state buffer holds. */
  #written = new Int32Array();
  readonly #faults: Faults;

  constructor({ gpu, info, identity, features, portable }: OpenGpu) {
    [this.info, this.#portable] = [info, portable];
    [this.gpu, this.identity, this.features, this.software] = [gpu, identity, features, info.software];
    this.#faults = new Faults(gpu);
  }

  get failed(): boolean {
    return this.#faults.first !== undefined;
  }

  /** Chooses variants, binds the programs and uploads the weights. Resolves to the plan that is then ready to run. */
  async start(artifact: Artifact, plan: Plan): Promise<{ plan: Plan; choices: Outcomes }> {
    // Checked on its own first, so that a model which does not fit is refused before its download.
    await this.#faults.checked(() => this.#allocate(plan));
    const kernels = new Kernels(this.gpu, plan.kernels, (name) => this.#buffer(name));
    this.#kernels = kernels;
    const bind = async (choices: Outcomes) => {
      const picks = Object.entries(choices).map(([name, { variant }]) => [name, variant]);
      const chosen = withVariants(plan, Object.fromEntries(picks));
      const refusal = await kernels.load(allLaunches(chosen));
      if (refusal) throw new DeviceError(refusal);
      for (const { launches } of Object.values(chosen.stages).flat()) kernels.bind(launches);
      return { plan: chosen, choices };
    };
    return this.#faults.checked(async () => {
      const { sha256 } = artifact.entry("webgpu/plan.json");
      const choosing = this.#portable ? Promise.resolve({}) : chooseVariants(this, plan, sha256);
      const [started] = await Promise.all([choosing.then(bind), uploadWeights(artifact, plan, this, choosing)]);
      return started;
    });
  }

  load(launches: Launch[]): Promise<string | undefined> {
    return defined(this.#kernels, "kernels").load(launches);
  }

  clear(buffer: string): void {
    if (buffer === STATE) this.#written = new Int32Array();
    const encoder = this.gpu.createCommandEncoder();
    encoder.clearBuffer(this.#buffer(buffer));
    this.gpu.queue.submit([encoder.finish()]);
  }

  write(buffer: string, offset: number, data: ArrayBufferView<ArrayBuffer>): void {
    this.#faults.check();
    this.gpu.queue.writeBuffer(this.#buffer(buffer), offset, data);
  }

  submit(state: Int32Array<ArrayBuffer>, calls: Call[]): void {
    this.#writeState(state);
    this.#send(this.#record(calls, this.#send));
  }

  async run(state: Int32Array<ArrayBuffer>, launches: Launch[], rows: number): Promise<number> {
    const encoders: GPUCommandEncoder[] = [];
    encoders.push(this.#record([{ launches, rows }], (encoder) => encoders.push(encoder)));
    const commands = encoders.map((encoder) => encoder.finish());
    const started = performance.now();
    this.#writeState(state);
    for (const command of commands) this.gpu.queue.submit([command]);
    await this.wait();
    return (performance.now() - started) / 1000;
  }

  async read(buffer: string, size: number, before?: Step): Promise<ArrayBuffer> {
    this.#faults.check();
    const ring = this.#staging.get(buffer);
    // Only tuning reads any other buffer.
    const staging = ring ? ring.shift() : this.#createStaging(size);
    if (!staging) throw new Error(`No staging buffer is free for ${buffer}.`);
    if (before) this.#writeState(before[0]);
    const encoder = this.#record(before?.[1] ?? [], this.#send);
    encoder.copyBufferToBuffer(this.#buffer(buffer), 0, staging, 0, size);
    this.#send(encoder);
    await this.#faults.finish(staging.mapAsync(GPUMapMode.READ, 0, size));
    const data = staging.getMappedRange(0, size).slice(0);
    staging.unmap();
    if (ring) ring.push(staging);
    else staging.destroy();
    return data;
  }

  wait(): Promise<void> {
    return this.#faults.finish(this.gpu.queue.onSubmittedWorkDone());
  }

  close(): void {
    this.#faults.first ??= disposed();
    this.gpu.destroy();
  }

  /** Hands `full` each encoder that is to be submitted on its own, and returns the last, which has room for more. */
  #record(calls: Call[], full: (encoder: GPUCommandEncoder) => void): GPUCommandEncoder {
    const kernels = defined(this.#kernels, "kernels");
    let encoder = this.gpu.createCommandEncoder();
    let pass = encoder.beginComputePass();
    for (const { launches, rows } of calls) {
      for (const { pipeline, bindGroup, groups, rowsPerGroup, endsSubmit } of kernels.bind(launches)) {
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, bindGroup);
        pass.dispatchWorkgroups(groups, Math.ceil(rows / rowsPerGroup));
        if (!endsSubmit) continue;
        pass.end();
        full(encoder);
        encoder = this.gpu.createCommandEncoder();
        pass = encoder.beginComputePass();
      }
    }
    pass.end();
    return encoder;
  }

  readonly #send = (encoder: GPUCommandEncoder) => this.gpu.queue.submit([encoder.finish()]);

  #writeState(state: Int32Array<ArrayBuffer>): void {
    // From one token to the next, the unused rows and the page table at the end stay as they are.
    const written = this.#written;
    let end = state.length;
    while (end > 1 && state[end - 1] === written[end - 1]) end--;
    const changed = state.subarray(0, end);
    this.write(STATE, 0, changed);
    if (end > written.length) this.#written = changed.slice();
    else written.set(changed);
  }

  async #allocate(plan: Plan): Promise<void> {
    const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const verdicts = Object.entries(plan.buffers).map(async ([label, { bytes }]) => {
      this.gpu.pushErrorScope("out-of-memory");
      this.#buffers.set(label, this.gpu.createBuffer({ label, size: bytes, usage: STORAGE | COPY_SRC | COPY_DST }));
      return { bytes, granted: !(await this.gpu.popErrorScope()) };
    });
    let [needed, free] = [0, 0];
    for (const { bytes, granted } of await Promise.all(verdicts)) {
      needed += bytes;
      // WebGPU cannot be asked what is free, but this much was.
      if (granted) free += bytes;
    }
    if (free < needed) {
      const sizes = `the model needs ${Math.ceil(needed / 1e6)} MB, and ${Math.floor(free / 1e6)} MB is free`;
      throw new OutOfMemoryError(`The GPU has too little free memory: ${sizes}.`);
    }
    for (const [name, length] of Object.entries(READS_IN_FLIGHT)) {
      const create = () => this.#createStaging(this.#buffer(name).size);
      this.#staging.set(name, Array.from({ length }, create));
    }
  }

  #createStaging(size: number): GPUBuffer {
    return this.gpu.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  }

  #buffer(name: string): GPUBuffer {
    return defined(this.#buffers.get(name), name);
  }
}

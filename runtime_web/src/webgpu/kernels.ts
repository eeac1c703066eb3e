/** Builds a pipeline for each kernel and a bind group for each launch, once. */

import { defined, messageOf } from "../errors.ts";
import type { Kernel, Launch } from "../plan.ts";
import { droppable } from "../promises.ts";

interface Compiled {
  pipeline: GPUComputePipeline;
  layout: GPUBindGroupLayout;
}

export interface BoundLaunch {
  pipeline: GPUComputePipeline;
  bindGroup: GPUBindGroup;
}

export class Kernels {
  /** Each resolves to the reason why its kernel was refused, if it was. */
  readonly #attempts = new Map<string, Promise<string | undefined>>();
  readonly #compiled = new Map<string, Compiled>();
  readonly #bound = new WeakMap<Launch, BoundLaunch>();

  constructor(
    private readonly gpu: GPUDevice,
    private readonly kernels: Record<string, Kernel>,
    private readonly buffer: (name: string) => GPUBuffer,
  ) {}

  /** Resolves to a reason if the browser refuses one of their kernels. */
  async load(launches: Launch[]): Promise<string | undefined> {
    const attempts = launches.map(({ kernel }) => {
      if (!this.#attempts.has(kernel)) this.#attempts.set(kernel, this.#compile(kernel));
      return this.#attempts.get(kernel);
    });
    return (await Promise.all(attempts)).find(Boolean);
  }

  bind(launch: Launch): BoundLaunch {
    let bound = this.#bound.get(launch);
    if (!bound) {
      const { pipeline, layout } = defined(this.#compiled.get(launch.kernel), launch.kernel);
      const entries = launch.buffers.map((name, binding) => ({ binding, resource: { buffer: this.buffer(name) } }));
      bound = { pipeline, bindGroup: this.gpu.createBindGroup({ label: launch.kernel, layout, entries }) };
      this.#bound.set(launch, bound);
    }
    return bound;
  }

  async #compile(name: string): Promise<string | undefined> {
    const { gpu } = this;
    const { source, writes } = defined(this.kernels[name], name);
    // An automatic layout would leave out the bindings that a kernel never touches.
    const layout = gpu.createBindGroupLayout({
      entries: writes.map((written, binding) => ({
        binding,
        visibility: GPUShaderStage.COMPUTE,
        buffer: { type: written ? "storage" : "read-only-storage" },
      })),
    });
    // A bad module fails its pipeline below. It must not fail the device too, as another variant may serve.
    gpu.pushErrorScope("validation");
    const module = gpu.createShaderModule({ label: name, code: withPlainNames(source) });
    droppable(gpu.popErrorScope());
    try {
      const pipeline = await gpu.createComputePipelineAsync({
        label: name,
        layout: gpu.createPipelineLayout({ bindGroupLayouts: [layout] }),
        compute: { module, entryPoint: name },
      });
      this.#compiled.set(name, { pipeline, layout });
      return undefined;
    } catch (cause) {
      const error = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error");
      const reason = error ? `line ${error.lineNum}: ${error.message}` : messageOf(cause);
      return `The browser cannot compile the kernel ${name}: ${reason}`;
    }
  }
}

/** In a plan, `$` is a new variable, and `$n` the one that came `n` ago. */
function withPlainNames(source: string): string {
  let count = 0;
  return source.replace(/\$(\d*)/g, (_, back) => `v${back ? count - back : count++}`);
}

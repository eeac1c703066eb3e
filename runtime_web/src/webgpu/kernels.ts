/** Builds a pipeline for each kernel and a bind group for each launch, once. */

import { defined, messageOf } from "../errors.ts";
import type { Kernel, Launch } from "../plan.ts";
import { droppable } from "../promises.ts";

interface Compiled {
  pipeline: GPUComputePipeline;
  layout: GPUBindGroupLayout;
}

/** All of one shape, which keeps the loop over them quick. */
interface BoundLaunch {
  pipeline: GPUComputePipeline;
  bindGroup: GPUBindGroup;
  groups: number;
  rowsPerGroup: number;
  endsSubmit: boolean;
}

export class Kernels {
  /** Each resolves to the reason why its kernel was refused, if it was. */
  readonly #attempts = new Map<string, Promise<string | undefined>>();
  readonly #compiled = new Map<string, Compiled>();
  readonly #launches = new WeakMap<Launch, BoundLaunch>();
  readonly #programs = new WeakMap<Launch[], BoundLaunch[]>();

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

  bind(launches: Launch[]): BoundLaunch[] {
    return kept(this.#programs, launches, () => launches.map((one) => kept(this.#launches, one, this.#bind)));
  }

  readonly #bind = ({ kernel, buffers, groups, rows_per_group, ends_submit = false }: Launch): BoundLaunch => {
    const { pipeline, layout } = defined(this.#compiled.get(kernel), kernel);
    const entries = buffers.map((name, binding) => ({ binding, resource: { buffer: this.buffer(name) } }));
    const bindGroup = this.gpu.createBindGroup({ label: kernel, layout, entries });
    return { pipeline, bindGroup, groups, rowsPerGroup: rows_per_group, endsSubmit: ends_submit };
  };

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

function kept<K extends object, V>(values: WeakMap<K, V>, key: K, make: (key: K) => V): V {
  if (!values.has(key)) values.set(key, make(key));
  return values.get(key) as V;
}

/** In a plan, `$` is a new variable, and `$n` the one that came `n` ago. */
function withPlainNames(source: string): string {
  let count = 0;
  return source.replace(/\$(\d*)/g, (_, back) => `v${back ? count - back : count++}`);
}

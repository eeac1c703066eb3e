/** Builds a pipeline for each of a plan's kernels and a bind group for each of its launches. */

import { defined, KilnError, messageOf } from "../errors.ts";
import type { Kernel, Launch, Plan } from "../plan.ts";

export interface BoundLaunch {
  pipeline: GPUComputePipeline;
  bindGroup: GPUBindGroup;
}

export async function bindLaunches(
  gpu: GPUDevice,
  plan: Plan,
  buffer: (name: string) => GPUBuffer,
): Promise<Map<Launch, BoundLaunch>> {
  const compiling = Object.entries(plan.kernels).map(
    async ([name, kernel]) => [name, await compile(gpu, name, kernel)] as const,
  );
  const kernels = new Map(await Promise.all(compiling));
  const bind = (launch: Launch): BoundLaunch => {
    const { pipeline, layout } = defined(kernels.get(launch.kernel), launch.kernel);
    const entries = launch.buffers.map((name, binding) => ({ binding, resource: { buffer: buffer(name) } }));
    return { pipeline, bindGroup: gpu.createBindGroup({ label: launch.kernel, layout, entries }) };
  };
  const launches = Object.values(plan.stages).flatMap((programs) => programs.flatMap((program) => program.launches));
  return new Map(launches.map((launch) => [launch, bind(launch)]));
}

async function compile(gpu: GPUDevice, name: string, { source, writes }: Kernel) {
  // An automatic layout would leave out the bindings that a kernel never touches.
  const layout = gpu.createBindGroupLayout({
    entries: writes.map((written, binding) => ({
      binding,
      visibility: GPUShaderStage.COMPUTE,
      buffer: { type: written ? "storage" : "read-only-storage" },
    })),
  });
  const module = gpu.createShaderModule({ label: name, code: source });
  try {
    const pipeline = await gpu.createComputePipelineAsync({
      label: name,
      layout: gpu.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: name },
    });
    return { pipeline, layout };
  } catch (cause) {
    const error = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error");
    const reason = error ? `line ${error.lineNum}: ${error.message}` : messageOf(cause);
    throw new KilnError(`The browser cannot compile the kernel ${name}: ${reason}`, { cause });
  }
}

/** Which of a model's targets to run here, and what each of them needs. */

import type { Manifest } from "./artifact.ts";
import type { DeviceInfo, LoadableDevice } from "./device.ts";
import { ArtifactError, messageOf } from "./errors.ts";
import { describeWasm, WasmDevice, wasmFiles } from "./wasm/device.ts";
import { describeGpu, requestDevice } from "./webgpu/adapter.ts";
import { WebGpuDevice } from "./webgpu/device.ts";

export const DEVICES = ["auto", "webgpu", "wasm"] as const;

export interface DeviceOptions {
  /** `"auto"` takes a real GPU that can load the model, and otherwise wasm. */
  device?: (typeof DEVICES)[number];
  /** Whether to use the kernels that need no optional feature, unchecked and untimed, and try no others. */
  portable?: boolean;
  /** For wasm. A page has one unless it is cross-origin isolated. */
  threads?: number;
  /** One of the model's `wasm/*.wasm` files, imported, for a runtime that cannot compile bytes. */
  wasm?: WebAssembly.Module;
}

export interface Targets {
  /** In the order to try them. */
  devices: [DeviceInfo, ...DeviceInfo[]];
  /** Why `"auto"` passed over the GPU. */
  fallback?: string;
}

/** Without a manifest, for a model that has every target. */
export async function chooseTargets(options: DeviceOptions, manifest?: Manifest): Promise<Targets> {
  const { device = "auto" } = options;
  const describe = async (name: DeviceInfo["name"]) => {
    if (manifest?.targets.includes(name) === false) {
      throw new ArtifactError(`${manifest.name} has no ${name} target. Compile it with --target ${name}.`);
    }
    return name === "wasm" ? describeWasm(options) : describeGpu();
  };
  if (device !== "auto") return { devices: [await describe(device)] };
  const [gpu, wasm] = await Promise.allSettled([describe("webgpu"), describe("wasm")]);
  // A module that the caller handed in is not passed over in silence.
  if (options.wasm && wasm.status === "rejected") throw wasm.reason;
  if (gpu.status === "rejected") {
    if (wasm.status === "rejected") throw bothFailed(messageOf(gpu.reason), wasm.reason);
    return { devices: [wasm.value], fallback: messageOf(gpu.reason) };
  }
  if (wasm.status === "rejected") return { devices: [gpu.value] };
  if (gpu.value.software) return { devices: [wasm.value], fallback: "WebGPU has only a software adapter here." };
  return { devices: [gpu.value, wasm.value] };
}

/** The error of the last device, with the reason why the GPU was not used. */
export function bothFailed(fallback: string | undefined, error: Error): Error {
  if (fallback) error.message = `${fallback} ${error.message}`;
  return error;
}

export async function openDevice({ name }: DeviceInfo, options: DeviceOptions): Promise<LoadableDevice> {
  return name === "wasm" ? new WasmDevice(options) : new WebGpuDevice(await requestDevice(options.portable ?? false));
}

/** The files that the device reads. */
export function devicePaths(manifest: Manifest, { name }: DeviceInfo, options: DeviceOptions): string[] {
  const shards = new Set(Object.values(manifest.tensors).map(({ file }) => file));
  return [...(name === "wasm" ? wasmFiles(options) : [`${name}/plan.json`]), ...shards];
}

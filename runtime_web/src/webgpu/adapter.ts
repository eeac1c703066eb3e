import type { DeviceInfo } from "../device.ts";
import { KilnError, messageOf } from "../errors.ts";

/** Names the device that `load` would use, downloading nothing. Rejects if there is none. */
export async function detectDevice(): Promise<DeviceInfo> {
  return describe(await requestAdapter());
}

/** A device with exactly the default limits and no optional feature, which is all that the kernels need. */
export async function requestDevice(): Promise<{ gpu: GPUDevice; info: DeviceInfo }> {
  const adapter = await requestAdapter();
  try {
    return { gpu: await adapter.requestDevice(), info: describe(adapter) };
  } catch (cause) {
    throw new KilnError(`The browser could not open the GPU: ${messageOf(cause)}`, { cause });
  }
}

async function requestAdapter(): Promise<GPUAdapter> {
  if (!navigator.gpu) {
    throw new KilnError(
      globalThis.isSecureContext
        ? "This browser has no WebGPU. Use a current Chrome, Edge, Firefox or Safari."
        : "Browsers offer WebGPU only to secure pages. Open this one over HTTPS or on localhost.",
    );
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    throw new KilnError("This browser's WebGPU found no GPU that it can use. Is hardware acceleration turned on?");
  }
  return adapter;
}

function describe({ info }: GPUAdapter): DeviceInfo {
  // A browser may leave any of these strings empty.
  const description = info.description || `${info.vendor} ${info.architecture}`.trim() || "unnamed adapter";
  return { name: "webgpu", description, software: info.isFallbackAdapter === true };
}

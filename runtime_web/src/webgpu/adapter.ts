import type { DeviceInfo } from "../device.ts";
import { KilnError, messageOf } from "../errors.ts";

const OPTIONAL_FEATURES = ["shader-f16", "subgroups"] as const;

/** Names the device that `load` would use, downloading nothing. Rejects if there is none. */
export async function detectDevice(): Promise<DeviceInfo> {
  return describe(await requestAdapter());
}

export interface OpenGpu {
  gpu: GPUDevice;
  info: DeviceInfo;
  identity: string;
  features: Set<string>;
}

/** A device with the default limits. The portable kernels need no optional feature, and then it has none. */
export async function requestDevice(portable: boolean): Promise<OpenGpu> {
  const adapter = await requestAdapter();
  const requiredFeatures = OPTIONAL_FEATURES.filter((feature) => !portable && adapter.features.has(feature));
  const features = new Set<string>(requiredFeatures);
  if (navigator.gpu.wgslLanguageFeatures?.has("packed_4x8_integer_dot_product")) features.add("packed-dot");
  // Browsers do not name the driver. Their own version is the nearest thing, and it changes the shaders too.
  const { vendor, architecture, device, description } = adapter.info;
  const identity = [vendor, architecture, device, description, navigator.userAgent].join();
  try {
    return { gpu: await adapter.requestDevice({ requiredFeatures }), info: describe(adapter), identity, features };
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

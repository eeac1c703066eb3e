import type { DeviceInfo } from "../device.ts";
import { DeviceError, messageOf } from "../errors.ts";
import { IN_BROWSER } from "../host.ts";

const OPTIONAL_FEATURES = ["shader-f16", "subgroups"] as const;

export async function describeGpu(): Promise<DeviceInfo> {
  return describe(await requestAdapter());
}

export interface OpenGpu {
  gpu: GPUDevice;
  info: DeviceInfo;
  identity: string;
  features: Set<string>;
  portable: boolean;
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
    const gpu = await adapter.requestDevice({ requiredFeatures });
    return { gpu, info: describe(adapter), identity, features, portable };
  } catch (cause) {
    throw new DeviceError(`The browser could not open the GPU: ${messageOf(cause)}`, { cause });
  }
}

async function requestAdapter(): Promise<GPUAdapter> {
  if (!globalThis.navigator?.gpu) {
    if (!IN_BROWSER) throw new DeviceError("This runtime has no WebGPU.");
    throw new DeviceError(
      globalThis.isSecureContext
        ? "This browser has no WebGPU. Use a current Chrome, Edge, Firefox or Safari."
        : "Browsers offer WebGPU only to secure pages. Open this one over HTTPS or on localhost.",
    );
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
  if (!adapter) {
    throw new DeviceError("This browser's WebGPU found no GPU that it can use. Is hardware acceleration turned on?");
  }
  return adapter;
}

function describe({ info }: GPUAdapter): DeviceInfo {
  // A browser may leave any of these strings empty.
  const description = info.description || `${info.vendor} ${info.architecture}`.trim() || "unnamed adapter";
  return { name: "webgpu", description, software: info.isFallbackAdapter === true };
}

/** Which of a model's modules this engine runs best, and on how many threads. */

import type { DeviceInfo } from "../device.ts";
import { ArtifactError, DeviceError, messageOf } from "../errors.ts";
import { IN_BROWSER, nodeModule } from "../host.ts";
import { canSpawn } from "../spawn.ts";

export interface WasmOptions {
  threads?: number;
  /** One of the model's modules, for a runtime that cannot compile bytes. */
  wasm?: WebAssembly.Module;
  /** Whether to keep to plain SIMD, whose results are the same on every processor. */
  portable?: boolean;
}

export type WasmInfo = DeviceInfo & { threads: number; variant: string };

const BITSELECT = [0xfd, 0x52];
const RELAXED_DOT = [0xfd, 0x93, 0x02];
/** The probe's answer where each pair of products is cut to 16 bits, as x86 does without VNNI. */
const SATURATED = 2 * (2 ** 15 - 1);
/** Memory's speed gives out before more would help. */
const MOST_THREADS_BY_DEFAULT = 16;

export function describeWasm({ threads, wasm, portable }: WasmOptions): WasmInfo {
  const variant = wasm ? labelOf(wasm).variant : bestVariant(portable);
  const count = canSpawn() && (!IN_BROWSER || crossOriginIsolated) ? (threads ?? defaultThreads()) : 1;
  const kind = variant === "simd" ? "SIMD" : "relaxed SIMD";
  const description = `WebAssembly ${kind}, ${count} thread${count > 1 ? "s" : ""}`;
  return { name: "wasm", description, software: false, threads: count, variant };
}

export function wasmFiles(options: WasmOptions): string[] {
  return ["wasm/plan.json", ...(options.wasm ? [] : [modulePath(describeWasm(options))])];
}

export function modulePath({ variant }: WasmInfo): string {
  return `wasm/${variant}.wasm`;
}

/** What the compiler wrote on a module. */
export function labelOf(module: WebAssembly.Module): { variant: string; build: string } {
  const [section] = WebAssembly.Module.customSections(module, "kilnlm");
  if (!section) throw new ArtifactError("The wasm option is not a module from a compiled model's wasm folder.");
  return JSON.parse(new TextDecoder().decode(section));
}

function bestVariant(portable = false): string {
  if (!globalThis.WebAssembly?.validate(probe(BITSELECT))) {
    throw new DeviceError("This browser has no WebAssembly SIMD. It is too old, or a setting has turned it off.");
  }
  if (portable || !WebAssembly.validate(probe(RELAXED_DOT))) return "simd";
  try {
    const { exports } = new WebAssembly.Instance(new WebAssembly.Module(probe(RELAXED_DOT)));
    return (exports.f as () => number)() === SATURATED ? "relaxed-x86" : "relaxed";
  } catch (cause) {
    throw cannotCompile(cause);
  }
}

export function cannotCompile(cause: unknown): DeviceError {
  const remedy = IN_BROWSER ? "The page's policy must allow 'wasm-unsafe-eval'." : "Pass a module as the wasm option.";
  return new DeviceError(`WebAssembly cannot be compiled here (${messageOf(cause)}). ${remedy}`, { cause });
}

/** A module whose function `f` gives the first lane of that instruction, on bytes of 127, of 255 and of 0. */
function probe(instruction: number[]): Uint8Array<ArrayBuffer> {
  const splat = (...value: number[]) => [0x41, ...value, 0xfd, 0x0f];
  const sized = (...bytes: number[]) => [bytes.length, ...bytes];
  const body = sized(0, ...splat(0xff, 0), ...splat(0x7f), ...splat(0), ...instruction, 0xfd, 0x1b, 0, 0x0b);
  const [type, declaration, name] = [sized(1, 0x60, 0, 1, 0x7f), sized(1, 0), sized(1, 1, 0x66, 0, 0)];
  return Uint8Array.of(
    0,
    0x61,
    0x73,
    0x6d,
    1,
    0,
    0,
    0,
    1,
    ...type,
    3,
    ...declaration,
    7,
    ...name,
    10,
    ...sized(1, ...body),
  );
}

/** Past four, half of the processors that a machine reports are as a rule second threads of a core, or slow cores. */
function defaultThreads(): number {
  const os = nodeModule<{ availableParallelism(): number }>("node:os");
  const reported = os?.availableParallelism() ?? navigator.hardwareConcurrency ?? 1;
  return Math.min(reported, Math.max(4, reported >> 1), MOST_THREADS_BY_DEFAULT);
}

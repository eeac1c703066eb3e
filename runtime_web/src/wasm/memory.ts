/** One memory holds all of a model. This lays it out, to the binary interface of `kilnlm/devices/native.py`. */

import { defined, OutOfMemoryError } from "../errors.ts";
import type { Launch, Plan } from "../plan.ts";

const PAGE_BYTES = 2 ** 16;
const LIMIT_BYTES = 2 ** 32;
/** What the linker may use. */
const RESERVED_BYTES = 2 ** 17;
const ALIGNMENT = 128;
const LAUNCH_BYTES = 8 * 12;
const CONTROL_BYTES = 8 * 48;
const SCRATCH_BYTES = 4 * 2 ** 20;
const STACK_BYTES = 2 ** 16;

/** Kernels are numbered from here, since a pointer of zero means none. */
export const FIRST_KERNEL = 1;
/** In 32-bit words of the control block. The last three are in its gaps, and are known only to this side. */
export const THREADS = 0;
export const UNFINISHED = 64;
export const ALARM = 4;
export const CLOSED = 5;
export const TRAPPED = 6;

export class Layout {
  readonly memory: WebAssembly.Memory;
  readonly control: number;
  /** For each thread, where its stack ends and its scratch memory begins. */
  readonly scratch: number[];
  readonly #buffers = new Map<string, Uint8Array>();
  readonly #launches = new Map<Launch, bigint>();
  #end = RESERVED_BYTES;

  constructor(plan: Plan, threads: number) {
    const launches = Object.values(plan.stages).flatMap((programs) => programs.flatMap(({ launches }) => launches));
    this.control = this.#take(CONTROL_BYTES);
    this.scratch = Array.from({ length: threads }, () => this.#take(STACK_BYTES + SCRATCH_BYTES) + STACK_BYTES);
    const table = this.#take(launches.length * LAUNCH_BYTES);
    const places = Object.entries(plan.buffers).map(([name, { bytes }]) => ({ name, bytes, at: this.#take(bytes) }));
    this.memory = allocate(this.#end);

    const { buffer } = this.memory;
    for (const { name, bytes, at } of places) this.#buffers.set(name, new Uint8Array(buffer, at, bytes));
    const kernels = new Map(Object.keys(plan.kernels).map((name, index) => [name, FIRST_KERNEL + index]));
    launches.forEach((launch: Launch & { first_row?: number }, index) => {
      const { kernel, groups, rows_per_group, first_row = 0 } = launch;
      const addresses = launch.buffers.map((name) => this.buffer(name).byteOffset);
      const words = [defined(kernels.get(kernel), kernel), groups, rows_per_group, first_row, ...addresses];
      const at = table + index * LAUNCH_BYTES;
      new BigUint64Array(buffer, at, LAUNCH_BYTES / 8).set(words.map(BigInt));
      this.#launches.set(launch, BigInt(at));
    });
  }

  buffer(name: string): Uint8Array {
    return defined(this.#buffers.get(name), name);
  }

  /** Where the record of one of the plan's launches is. */
  launch(launch: Launch): bigint {
    return defined(this.#launches.get(launch), launch.kernel);
  }

  #take(bytes: number): number {
    const start = this.#end;
    this.#end += Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
    return start;
  }
}

/** Pages cost nothing until they are written, so the cache takes only what the conversation uses. */
function allocate(bytes: number): WebAssembly.Memory {
  const refusal = (reason: string, cause?: unknown) => {
    const advice = "Choose a smaller model, or compile this one with a shorter --context.";
    return new OutOfMemoryError(`The model needs ${Math.ceil(bytes / 1e6)} MB, ${reason}. ${advice}`, { cause });
  };
  if (bytes > LIMIT_BYTES) throw refusal("and WebAssembly can address only 4 GiB");
  const gibibytes = (globalThis.navigator as { deviceMemory?: number } | undefined)?.deviceMemory;
  if (gibibytes && bytes > gibibytes * 2 ** 30) throw refusal(`and this device has about ${gibibytes} GiB in all`);
  const pages = Math.ceil(bytes / PAGE_BYTES);
  try {
    return new WebAssembly.Memory({ initial: pages, maximum: pages, shared: true });
  } catch (cause) {
    throw refusal("which is more memory than is free", cause);
  }
}

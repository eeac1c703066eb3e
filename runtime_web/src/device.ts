/** What the engine asks of a device. */

import type { Artifact } from "./artifact.ts";
import type { Launch, Plan } from "./plan.ts";
import type { Outcomes } from "./tuning/records.ts";

export interface DeviceInfo {
  /** The target that it runs. */
  name: "webgpu" | "wasm";
  /** The hardware, for people. */
  description: string;
  /** Whether the processor stands in for a GPU, so that speeds say nothing about one. */
  software: boolean;
  /** On wasm: how many threads run it, and which build of the kernels. */
  threads?: number;
  variant?: string;
}

/** The launches of one program of the plan, over this many rows. */
export interface Call {
  launches: Launch[];
  rows: number;
  /** Launches from `tail` on may leave out the first `unread` rows, whose logits nobody wants. */
  tail?: number;
  unread?: number;
}

/** The arguments of `submit`. */
export type Step = [state: Int32Array<ArrayBuffer>, calls: Call[]];

export interface Device {
  /** Writes the first bytes of the state buffer, then queues the programs in order. */
  submit(state: Int32Array<ArrayBuffer>, calls: Call[]): void;
  /**
   * Queues a copy of a buffer's first bytes, in one submit with the step that comes `before` it.
   * Two reads of `sampled` may be in flight at once, and one of `logits`.
   */
  read(buffer: string, size: number, before?: Step): Promise<ArrayBuffer>;
  /** Resolves once everything queued so far is done. */
  wait(): Promise<void>;
  /** Frees the device's memory. Work in flight fails, and so does every later call. */
  close(): void;
}

/** What the loader asks of a device. */
export interface LoadableDevice extends Device {
  readonly info: DeviceInfo;
  /** Whether it has stopped working, so that only a new one can serve. */
  readonly failed: boolean;
  /** Takes all its memory, then the weights. Resolves to the plan that is then ready to run. */
  start(artifact: Artifact, plan: Plan): Promise<{ plan: Plan; choices: Outcomes }>;
}

/** What the tuner asks of a device. Everything takes effect in the order of the calls. */
export interface Gpu extends Pick<Device, "read"> {
  /** The adapter and whatever is known of its driver. */
  readonly identity: string;
  /** What a variant's `needs` are held against. */
  readonly features: ReadonlySet<string>;
  readonly software: boolean;
  /** Compiles their kernels. Resolves to a reason if one is refused. */
  load(launches: Launch[]): Promise<string | undefined>;
  write(buffer: string, offset: number, data: ArrayBufferView<ArrayBuffer>): void;
  clear(buffer: string): void;
  /** Writes the state buffer and runs the launches. Resolves to their seconds, without the host's preparation. */
  run(state: Int32Array<ArrayBuffer>, launches: Launch[], rows: number): Promise<number>;
}

/** What the engine asks of a device. */

import type { Launch } from "./plan.ts";

export interface DeviceInfo {
  /** The target that it runs. */
  name: "webgpu";
  /** The hardware, for people. */
  description: string;
  /** Whether the processor stands in for a GPU, so that speeds say nothing about one. */
  software: boolean;
}

/** The launches of one program of the plan, over this many rows. */
export interface Call {
  launches: Launch[];
  rows: number;
}

export interface Device {
  /** Writes the first bytes of the state buffer, then queues the programs in order. */
  submit(state: Int32Array<ArrayBuffer>, calls: Call[]): void;
  /** Queues a copy of a buffer's first bytes. Two reads of `sampled` may be in flight at once, and one of `logits`. */
  read(buffer: string, size: number): Promise<ArrayBuffer>;
  /** Resolves once everything queued so far is done. */
  wait(): Promise<void>;
  /** Frees the device's memory. Work in flight fails, and so does every later call. */
  close(): void;
}

/** Streams an artifact's shards into a device's buffers. */

import type { Artifact } from "./artifact.ts";
import { defined } from "./errors.ts";
import type { Plan } from "./plan.ts";

/** Each lane reuses one buffer. With the copy that hashing makes, that is at most three shards beside the model. */
const LANES = 2;
/** A browser keeps its own copy of each write until the device has taken it. */
const WRITE_BYTES = 2 ** 23;

export interface WeightSink {
  write(buffer: string, offset: number, data: Uint8Array<ArrayBuffer>): void;
  wait(): Promise<void>;
}

interface Copy {
  buffer: string;
  to: number;
  from: number;
  bytes: number;
}

/** The first shards download at once, but nothing is written until `ready` resolves. */
export async function uploadWeights(
  artifact: Artifact,
  plan: Plan,
  sink: WeightSink,
  ready: Promise<unknown>,
): Promise<void> {
  const copies = copiesByShard(artifact, plan);
  const largest = Math.max(0, ...[...copies.keys()].map((path) => artifact.entry(path).bytes));
  // The lanes share one iterator, so each takes the next shard that nobody has.
  const shards = copies.entries();
  const lane = async () => {
    let buffer: ArrayBuffer | undefined;
    for (const [path, each] of shards) {
      buffer ??= new ArrayBuffer(largest);
      const [shard] = await Promise.all([artifact.read(path, buffer), ready]);
      await artifact.copying.run(() => upload(shard, each, sink));
    }
  };
  await Promise.all(Array.from({ length: LANES }, lane));
}

async function upload(shard: Uint8Array<ArrayBuffer>, copies: Copy[], sink: WeightSink): Promise<void> {
  let queued = 0;
  for (const { buffer, to, from, bytes } of copies) {
    for (let at = 0; at < bytes; at += WRITE_BYTES) {
      const piece = shard.subarray(from + at, from + Math.min(bytes, at + WRITE_BYTES));
      sink.write(buffer, to + at, piece);
      queued += piece.length;
      if (queued < WRITE_BYTES) continue;
      queued = 0;
      await sink.wait();
    }
  }
  await sink.wait();
}

function copiesByShard({ manifest }: Artifact, plan: Plan): Map<string, Copy[]> {
  const shards = new Map<string, Copy[]>();
  for (const [buffer, { tensors }] of Object.entries(plan.buffers)) {
    let to = 0;
    for (const name of tensors) {
      const { file, offset, bytes } = defined(manifest.tensors[name], name);
      if (!shards.has(file)) shards.set(file, []);
      shards.get(file)?.push({ buffer, to, from: offset, bytes });
      to += bytes;
    }
  }
  return shards;
}

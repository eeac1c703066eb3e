/** Streams an artifact's shards into a device's buffers. */

import type { Artifact } from "./artifact.ts";
import { defined } from "./errors.ts";
import type { Plan } from "./plan.ts";

/** Enough to fill a connection, and the most shards that memory ever holds. */
const PARALLEL_SHARDS = 3;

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
  // The lanes share one iterator, so each takes the next shard that nobody has.
  const shards = copiesByShard(artifact, plan).entries();
  const upload = async (path: string, copies: Copy[]) => {
    const [shard] = await Promise.all([artifact.read(path), ready]);
    for (const { buffer, to, from, bytes } of copies) sink.write(buffer, to, shard.subarray(from, from + bytes));
  };
  const lane = async () => {
    for (const [path, copies] of shards) {
      await upload(path, copies);
      // The browser keeps its own copy of each write until the device has taken it.
      await sink.wait();
    }
  };
  await Promise.all(Array.from({ length: PARALLEL_SHARDS }, lane));
}

function copiesByShard({ manifest }: Artifact, plan: Plan): Map<string, Copy[]> {
  const shards = new Map<string, Copy[]>();
  for (const [buffer, { tensors }] of Object.entries(plan.buffers)) {
    let to = 0;
    for (const name of tensors) {
      const { file, offset, bytes } = defined(manifest.tensors[name], name);
      shards.set(file, [...(shards.get(file) ?? []), { buffer, to, from: offset, bytes }]);
      to += bytes;
    }
  }
  return shards;
}

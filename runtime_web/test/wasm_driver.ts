/** Runs kernel cases on the module at the path given: one JSON line in for each, and one out with its buffers. */

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { Layout, THREADS } from "../src/wasm/memory.ts";
import { instantiate } from "../src/wasm/thread.ts";

const module = new WebAssembly.Module(readFileSync(process.argv[2] ?? ""));

for await (const line of createInterface({ input: process.stdin })) {
  const { plan, contents, rows, wanted } = JSON.parse(line);
  // Every buffer lies past 2 GiB, where an address would be negative if anything took it as signed.
  const layout = new Layout({ ...plan, buffers: { gap: { bytes: 2 ** 31 }, ...plan.buffers } }, 1);
  for (const [name, data] of Object.entries<string>(contents)) layout.buffer(name).set(Buffer.from(data, "base64"));
  const { memory, control, scratch } = layout;
  const thread = await instantiate({
    module,
    memory,
    control,
    scratch: scratch[0] ?? 0,
    kernels: Object.keys(plan.kernels),
  });
  thread.control[THREADS] = 1;
  for (const launch of plan.stages.layers[0].launches) thread.run(layout.launch(launch), BigInt(rows));
  console.log(JSON.stringify(wanted.map((name: string) => Buffer.from(layout.buffer(name)).toString("base64"))));
}

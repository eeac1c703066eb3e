/** A thread's instance of the kernels, and the life of a helper thread. */

import { defined } from "../errors.ts";
import type { Port } from "../spawn.ts";
import { ALARM, CLOSED, FIRST_KERNEL, TRAPPED, UNFINISHED } from "./memory.ts";

export interface ThreadJob {
  module: WebAssembly.Module;
  memory: WebAssembly.Memory;
  kernels: string[];
  control: number;
  scratch: number;
}

export interface Thread {
  control: Int32Array;
  /** Does one launch, with whichever helpers are serving. It never blocks, so a page's own thread may call it. */
  run(launch: bigint, rows: bigint, unread?: bigint): void;
  /** Takes tasks until none has come for a moment. */
  serve(): void;
}

type Entry = (...addresses: bigint[]) => void;

export async function instantiate({ module, memory, kernels, ...job }: ThreadJob): Promise<Thread> {
  const { exports } = await WebAssembly.instantiate(module, { env: { memory } });
  (exports.__stack_pointer as WebAssembly.Global).value = job.scratch;
  const table = exports.__indirect_function_table as WebAssembly.Table;
  table.grow(kernels.length);
  for (const [index, name] of kernels.entries()) table.set(FIRST_KERNEL + index, defined(exports[name], name));
  const [run, serve] = [exports.kilnlm_run as Entry, exports.kilnlm_serve as Entry];
  const [control, scratch] = [BigInt(job.control), BigInt(job.scratch)];
  return {
    control: new Int32Array(memory.buffer, job.control, UNFINISHED + 1),
    run: (launch, rows, unread = 0n) => run(control, scratch, launch, 1n, rows, 0n, unread),
    serve: () => serve(control, scratch),
  };
}

/** Every launch rings the alarm, so a helper that falls asleep just as one begins misses only that one. */
export function serveThread(port: Port): void {
  port.listen(async (job: ThreadJob) => {
    const { control, serve } = await instantiate(job);
    try {
      while (!Atomics.load(control, CLOSED)) {
        serve();
        Atomics.wait(control, ALARM, 0);
      }
    } catch {
      // The launch would otherwise wait for ever for this task.
      Atomics.store(control, TRAPPED, 1);
      Atomics.sub(control, UNFINISHED, 1);
    }
  });
}

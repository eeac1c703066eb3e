/** The worker's side of a connection: one backend, answering its calls. */

import { Backend } from "./backend.ts";
import type { WorkerReply, WorkerRequest } from "./connection.ts";
import { KilnError } from "./errors.ts";

export function serve(): void {
  const send = (reply: WorkerReply) => postMessage(reply);
  let backend: Backend;

  const run = async ({ method, args }: WorkerRequest): Promise<unknown> => {
    if (method !== "load") return Reflect.apply(backend[method], backend, args);
    backend = await Backend.load(String(args[0]), args[1] === true, { onProgress: (progress) => send({ progress }) });
  };

  addEventListener("message", async ({ data: request }: MessageEvent<WorkerRequest>) => {
    const { id } = request;
    try {
      send({ id, value: await run(request) });
    } catch (error) {
      send(error instanceof KilnError ? { id, refusal: error.message } : { id, error });
    }
  });
}

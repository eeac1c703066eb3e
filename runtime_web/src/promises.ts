/** Settles as `work` does, or rejects as soon as `signal` aborts: queued GPU work cannot itself be called back. */
export function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal?.reason);
    if (signal?.aborted) abort();
    signal?.addEventListener("abort", abort);
    work.then(resolve, reject).finally(() => signal?.removeEventListener("abort", abort));
  });
}

/** Marks work that was started early and may never be awaited, so that its failure is not logged as unhandled. */
export function droppable<T>(work: Promise<T>): Promise<T> {
  work.catch(() => {});
  return work;
}

/** Runs jobs one at a time, in the order that they came. */
export class Lock {
  #last: Promise<unknown> = Promise.resolve();

  run<T>(job: () => Promise<T>): Promise<T> {
    const result = this.#last.then(job);
    this.#last = result.catch(() => {});
    return result;
  }
}

export function sleep(milliseconds: number, signal: AbortSignal): Promise<void> {
  let timer: ReturnType<typeof setTimeout>;
  const done = new Promise<void>((resolve) => {
    timer = setTimeout(resolve, milliseconds);
  });
  return unlessAborted(done, signal).finally(() => clearTimeout(timer));
}

/** WebGPU reports faults out of line and carries on with garbage, so the first one fails every later call. */

import { DeviceError, DeviceLostError, type KilnError, messageOf, OutOfMemoryError } from "../errors.ts";

export class Faults {
  first: KilnError | undefined;
  readonly #lost: Promise<void>;
  /** Each ends a wait. A driver that has hung may never answer for the work that it was given. */
  readonly #waits = new Set<() => void>();

  constructor(private readonly gpu: GPUDevice) {
    this.#lost = gpu.lost.then(({ reason, message }) => {
      this.first ??= new DeviceLostError(`The GPU device was lost (${message || reason}).`);
      for (const end of this.#waits) end();
    });
    gpu.addEventListener("uncapturederror", ({ error }) => this.#note(error));
  }

  check(): void {
    if (this.first) throw this.first;
  }

  /** Runs `work` and waits for WebGPU's verdict on it. A lack of memory is named first, as it causes other errors. */
  async checked<T>(work: () => Promise<T>): Promise<T> {
    this.gpu.pushErrorScope("validation");
    this.gpu.pushErrorScope("out-of-memory");
    const result = await work();
    for (const scope of [this.gpu.popErrorScope(), this.gpu.popErrorScope()]) {
      await this.finish(scope.then((error) => error && this.#note(error)));
    }
    return result;
  }

  /** Waits for something that was asked of the GPU, and rejects if there has been any fault. */
  async finish(work: Promise<unknown>): Promise<void> {
    let end = () => {};
    try {
      await new Promise<void>((resolve, reject) => {
        end = resolve;
        this.#waits.add(end);
        work.then(end, reject);
        if (this.first) end();
      });
    } catch (error) {
      // Losing the device aborts a mapping, possibly before `lost` has given the reason.
      if (error instanceof DOMException && error.name === "AbortError") await this.#lost;
      this.#note({ message: messageOf(error) });
    }
    this.#waits.delete(end);
    this.check();
  }

  #note(error: GPUError): void {
    this.first ??=
      error instanceof GPUOutOfMemoryError
        ? new OutOfMemoryError(`The GPU has too little free memory for this model: ${error.message}`)
        : new DeviceError(`The GPU failed: ${error.message}`);
  }
}

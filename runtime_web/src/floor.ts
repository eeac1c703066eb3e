/** Lets one stream run to its end while the others wait, since every switch computes a prompt again. */

import { Lock } from "./promises.ts";

/** A stream whose reader asks for nothing for this long gives way: it may have been dropped, or wait on another. */
const IDLE_MS = 250;

interface Claim {
  granted: Promise<void>;
  release(): void;
  jobs: number;
  timer?: ReturnType<typeof setTimeout>;
}

export class Floor {
  readonly #queue = new Lock();
  readonly #claims = new Map<number, Claim>();

  /** Jobs of one stream start in the order of the calls. */
  async run<T>(stream: number, job: () => Promise<T>): Promise<T> {
    const claim = this.#claims.get(stream) ?? this.#claim(stream);
    clearTimeout(claim.timer);
    claim.jobs++;
    try {
      return await claim.granted.then(job);
    } finally {
      if (!--claim.jobs && this.#claims.has(stream)) claim.timer = setTimeout(() => this.leave(stream), IDLE_MS);
    }
  }

  leave(stream: number): void {
    const claim = this.#claims.get(stream);
    this.#claims.delete(stream);
    clearTimeout(claim?.timer);
    claim?.release();
  }

  #claim(stream: number): Claim {
    let release = () => {};
    const released = new Promise<void>((resolve) => {
      release = resolve;
    });
    const claim = { granted: this.#queue.run(async () => {}), release, jobs: 0 };
    this.#queue.run(() => released);
    this.#claims.set(stream, claim);
    return claim;
  }
}

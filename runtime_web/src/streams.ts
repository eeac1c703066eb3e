/** Reads a backend's streams. It asks for several items at once, and they arrive as events. */

import type { Connection } from "./connection.ts";
import { droppable } from "./promises.ts";

/** A slow reader asks for no items this often, since a stream that asks nothing for long must give way to others. */
const REMINDER_MS = 50;

/** What has come for one stream. */
class Inbox {
  readonly items: unknown[] = [];
  /** Settled once nothing more will come, and rejected if the stream failed. */
  end?: Promise<unknown>;
  askedAt = 0;
  wake = () => {};

  constructor(readonly signal?: AbortSignal) {}

  handleEvent(): void {
    this.wake();
  }
}

export class Streams {
  readonly #inboxes = new Map<number, Inbox>();
  /** A generator that is dropped never runs its `finally`. Older settings of workerd have no registry. */
  readonly #dropped = globalThis.FinalizationRegistry && new FinalizationRegistry(this.#close.bind(this));

  /** `batch` is how many items to ask for at once. Up to twice that many are made before they are read. */
  constructor(
    private readonly call: Connection["call"],
    private readonly batch: number,
  ) {}

  deliver(stream: number, items: unknown[]): void {
    const inbox = this.#inboxes.get(stream);
    inbox?.items.push(...items);
    inbox?.wake();
  }

  /** `check` may throw, to end the stream ahead of the items that have come. */
  read<T>(stream: number, signal: AbortSignal | undefined, check: () => void): AsyncGenerator<T> {
    const items = this.#items<T>(stream, new Inbox(signal), check);
    this.#dropped?.register(items, stream);
    return items;
  }

  async *#items<T>(stream: number, inbox: Inbox, check: () => void): AsyncGenerator<T> {
    this.#inboxes.set(stream, inbox);
    inbox.signal?.addEventListener("abort", inbox);
    try {
      for (let asked = 0; ; ) {
        inbox.signal?.throwIfAborted();
        check();
        if (!inbox.end) asked += this.#ask(stream, inbox, asked < this.batch ? this.batch : 0);
        if (inbox.items.length) {
          asked--;
          yield inbox.items.shift() as T;
        } else if (inbox.end) return void (await inbox.end);
        else await new Promise<void>((resolve) => (inbox.wake = resolve));
      }
    } finally {
      this.#close(stream);
    }
  }

  #ask(stream: number, inbox: Inbox, count: number): number {
    // With fewer items than that in hand, a call is still under way.
    if (!count && (inbox.items.length < this.batch || Date.now() < inbox.askedAt + REMINDER_MS)) return 0;
    inbox.askedAt = Date.now();
    const pulled = this.call("pull", stream, count);
    const end = () => {
      inbox.end ??= pulled;
      inbox.wake();
    };
    pulled.then((more) => more || end(), end);
    return count;
  }

  #close(stream: number): void {
    const inbox = this.#inboxes.get(stream);
    inbox?.signal?.removeEventListener("abort", inbox);
    this.#inboxes.delete(stream);
    droppable(this.call("close", stream));
  }
}

/** Calls between a page and its worker, in both directions. */

import { ERROR_CLASSES, KilnError, messageOf } from "./errors.ts";
import type { Port } from "./spawn.ts";

/** A call with no id gets no answer. */
type Message = { id?: number } & (
  | { method: string; args: unknown[] }
  | { value: unknown }
  // Cloning an error drops its class, so it travels by name.
  | { error: { name: string; message: string; stack?: string } }
);

const moving = new WeakSet<object>();

/** Marks an argument or a result whose buffer is to be handed over, not copied. */
export function moved(bytes: Uint8Array): Uint8Array {
  moving.add(bytes);
  return bytes;
}

export class Channel {
  readonly #pending = new Map<number | undefined, { resolve(value: never): void; reject(error: unknown): void }>();
  #lastId = 0;
  #failure: KilnError | undefined;

  /** `answer` serves the other side's calls. */
  constructor(
    private readonly port: Port,
    private readonly answer: (method: string, args: unknown[]) => unknown,
  ) {
    port.listen(
      (message: Message) => this.#failure || this.#receive(message),
      (error) => this.close(error),
    );
  }

  call<T>(method: string, ...args: unknown[]): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.#failure) throw this.#failure;
      const id = ++this.#lastId;
      this.#post({ id, method, args });
      this.#pending.set(id, { resolve, reject });
    });
  }

  tell(method: string, ...args: unknown[]): void {
    this.port.post({ method, args });
  }

  /** Ends the worker. Calls that wait, and later ones, fail. */
  close(failure: KilnError): void {
    this.#failure ??= failure;
    this.port.close();
    for (const { reject } of this.#pending.values()) reject(failure);
    this.#pending.clear();
  }

  #receive(message: Message): void {
    const { id } = message;
    if ("method" in message) {
      if (id) this.#serve(id, message.method, message.args);
      else this.answer(message.method, message.args);
      return;
    }
    const caller = this.#pending.get(id);
    this.#pending.delete(id);
    if ("value" in message) caller?.resolve(message.value as never);
    else caller?.reject(Object.assign(new (ERROR_CLASSES[message.error.name] ?? Error)(), message.error));
  }

  async #serve(id: number, method: string, args: unknown[]): Promise<void> {
    try {
      this.#post({ id, value: await this.answer(method, args) });
    } catch (error) {
      const { name = "Error", stack } = error instanceof Error ? error : {};
      this.#post({ id, error: { name, message: messageOf(error), stack } });
    }
  }

  #post(message: Message): void {
    const parts = "args" in message ? message.args : Object.values(message);
    const buffers = parts.filter((part) => moving.has(part as object)).map((part) => (part as Uint8Array).buffer);
    try {
      this.port.post(message, buffers);
    } catch {
      try {
        this.port.post(withoutProxies(message));
      } catch (cause) {
        throw new KilnError(`A request must be plain data. ${messageOf(cause)}`, { cause });
      }
    }
  }
}

/** The reactive state of Vue and Svelte is made of proxies, which cannot be cloned. */
function withoutProxies(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(withoutProxies);
  if (!value || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value).map(([key, each]) => [key, withoutProxies(each)]));
}

/** Saved conversations. No tab overwrites what another wrote: where two continue one chat, it becomes two. */

import { read, readJson, watch, write } from "../common/storage.ts";

export interface Exchange {
  question: string;
  answer: string;
  model?: string;
  speed?: string;
  /** What the reader should know of the answer, such as why it is cut short. */
  note?: string;
  error?: string;
}

const KEY = /^chat-\w+$/;

/** By id, with those that the browser had no room for. */
export const chats = new Map<string, Chat>();
export const unsaved = new Set<Chat>();
let changed = () => {};

export class Chat {
  id = newId();
  updated = 0;
  /** Its text in storage when this tab last read or wrote it. */
  #known: string | null = null;

  constructor(readonly exchanges: Exchange[] = []) {}

  static read(id: string): Chat | undefined {
    const text = read(id);
    const stored = readJson<Chat>(text);
    if (typeof stored?.exchanges?.[0]?.question !== "string") return;
    const chat = Object.assign(new Chat(stored.exchanges), { id, updated: stored.updated });
    chat.#known = text;
    return chat;
  }

  save(): void {
    this.updated = Date.now();
    unsaved.add(this);
    flush();
  }

  remove(): void {
    write(this.id, null);
    chats.delete(this.id);
    unsaved.delete(this);
    flush();
  }

  /** Says whether there was room. */
  write(): boolean {
    const stored = read(this.id);
    if (stored !== null && stored !== this.#known) this.id = newId();
    chats.set(this.id, this);
    const text = JSON.stringify(this);
    if (!write(this.id, text)) return false;
    this.#known = text;
    return true;
  }
}

/** Reads the saved chats. `listener` hears of every change, from this tab or another. */
export function watchChats(listener: () => void): void {
  watch((id) => {
    if (!KEY.test(id)) return;
    const chat = Chat.read(id);
    if (chat) chats.set(id, chat);
    else chats.delete(id);
    flush();
  });
  changed = listener;
  addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
}

function flush(): void {
  for (const chat of unsaved) if (chat.write()) unsaved.delete(chat);
  changed();
}

/** `crypto.randomUUID` is missing on plain HTTP. */
function newId(): string {
  return `chat-${crypto.getRandomValues(new BigUint64Array(1))[0]?.toString(36)}`;
}

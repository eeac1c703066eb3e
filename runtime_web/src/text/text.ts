/** Turns a stream of token ids into pieces of text that join to the decoding of all the ids at once. */

import type { Tokenizer } from "./tokenizer.ts";

// A character is at most four bytes, so it reaches back at most four tokens.
const CONTEXT_TOKENS = 4;

/** Decodes each token behind the few before it, so that the cost of a token does not grow with the text. */
export class TextStream {
  readonly #tokenizer: Tokenizer;
  /** Some settled tokens, and then those that are not. */
  #ids: number[];
  /** How much of their text has been given out. */
  #sent: number;
  /** Whether that is all of it. */
  #whole = true;

  constructor(tokenizer: Tokenizer, after: number[] = []) {
    this.#tokenizer = tokenizer;
    this.#ids = [...after];
    this.#sent = this.#settled().length;
  }

  /** The text that this token settles, which may be none. */
  push(id: number): string {
    if (!this.#tokenizer.hasText(id)) return "";
    const plain = this.#whole && this.#tokenizer.plainText(id);
    if (plain) {
      [this.#ids, this.#sent] = [[], 0];
      return plain;
    }
    this.#ids.push(id);
    this.#whole = false;
    // One bad byte turns a whole run of fallback bytes into U+FFFD, so a run is settled only by its end.
    if (this.#tokenizer.isFallbackByte(id)) return "";
    const text = this.#settled().slice(this.#sent);
    this.#sent += text.length;
    // Only now and then, since it takes another decoding.
    if (this.#ids.length >= 2 * CONTEXT_TOKENS) {
      this.#ids = this.#ids.slice(-CONTEXT_TOKENS);
      this.#sent = this.#settled().length;
    }
    return text;
  }

  /** The text that was held back. Call it once, after the last token. */
  finish(): string {
    return this.#tokenizer.decode(this.#ids).slice(this.#sent);
  }

  /** A last U+FFFD may be a character whose other bytes are still to come. */
  #settled(): string {
    const text = this.#tokenizer.decode(this.#ids);
    this.#whole = !text.endsWith("\ufffd");
    return this.#whole ? text : text.slice(0, -1);
  }
}

/** The longest ending of the text that starts some stop string. */
interface State {
  length: number;
  next: Map<string, State>;
  shorter?: State;
  stopLength?: number;
}

/**
 * Lets text through up to the stop string that ends first, and holds back an ending that may grow into one.
 * It is Aho and Corasick's automaton, so a character costs the same however many and long the strings are.
 */
export class StopStrings {
  readonly #root: State = { length: 0, next: new Map() };
  #state = this.#root;
  #held = "";
  found = false;

  constructor(stops: readonly string[]) {
    for (const stop of stops) {
      let state = this.#root;
      for (const character of stop) {
        const longer = state.next.get(character) ?? { length: state.length + character.length, next: new Map() };
        state.next.set(character, longer);
        state = longer;
      }
      state.stopLength = stop.length;
    }
    const queue = [this.#root];
    for (const state of queue) {
      for (const [character, longer] of state.next) {
        longer.shorter = this.#step(state.shorter, character);
        longer.stopLength ??= longer.shorter.stopLength;
        queue.push(longer);
      }
    }
  }

  push(piece: string, last: boolean): string {
    const text = this.#held + piece;
    let end = this.#held.length;
    for (const character of piece) {
      end += character.length;
      this.#state = this.#step(this.#state, character);
      if (this.#state.stopLength) {
        this.found = true;
        return text.slice(0, end - this.#state.stopLength);
      }
    }
    if (!last) end -= this.#state.length;
    this.#held = text.slice(end);
    return text.slice(0, end);
  }

  #step(state: State | undefined, character: string): State {
    while (state && !state.next.has(character)) state = state.shorter;
    return state?.next.get(character) ?? this.#root;
  }
}

/** Turns a stream of token ids into pieces of text that join to the decoding of all the ids at once. */

import type { Tokenizer } from "./tokenizer.ts";

// A character is at most four bytes, so it reaches back at most four tokens.
const CONTEXT_TOKENS = 4;
const LAST_REPLACEMENT = /\ufffd$/;

/** Decodes each token behind the few before it, so that the cost of a token does not grow with the text. */
export class TextStream {
  readonly #tokenizer: Tokenizer;
  #context: number[] = [];
  #pending: number[] = [];

  constructor(tokenizer: Tokenizer) {
    this.#tokenizer = tokenizer;
  }

  /** The text that this token settles, which may be none. */
  push(id: number): string {
    if (!this.#tokenizer.hasText(id)) return "";
    this.#pending.push(id);
    // One bad byte turns a whole run of fallback bytes into U+FFFD, so a run is settled only by its end.
    if (this.#tokenizer.isFallbackByte(id)) return "";
    // A last U+FFFD may be a character whose other bytes are still to come.
    const text = this.#unsent().replace(LAST_REPLACEMENT, "");
    this.#context = this.#context.concat(this.#pending).slice(-CONTEXT_TOKENS);
    this.#pending = [];
    return text;
  }

  /** The text that was held back. Call it once, after the last token. */
  finish(): string {
    return this.#unsent();
  }

  #unsent(): string {
    const sent = this.#tokenizer.decode(this.#context).replace(LAST_REPLACEMENT, "");
    return this.#tokenizer.decode(this.#context.concat(this.#pending)).slice(sent.length);
  }
}

/** Lets text through up to the first stop string, and holds back an ending that may grow into one. */
export class StopStrings {
  readonly #stops: readonly string[];
  #held = "";
  found = false;

  constructor(stops: readonly string[]) {
    this.#stops = stops;
  }

  push(piece: string, last: boolean): string {
    const text = this.#held + piece;
    let starts = this.#stops.map((stop) => text.indexOf(stop)).filter((at) => at >= 0);
    this.found = starts.length > 0;
    if (!this.found && !last) {
      starts = [...Array(text.length).keys()].filter((at) => this.#stops.some((s) => s.startsWith(text.slice(at))));
    }
    const end = Math.min(text.length, ...starts);
    this.#held = text.slice(end);
    return text.slice(0, end);
  }
}

/** The ways in which models write tool calls, and a reader that picks the calls out of streamed text. */

import { randomId } from "../text/ids.ts";
import { isObject } from "../text/messages.ts";

/** Calls are written as `marker lead CALL between CALL ... close`, where a CALL is a JSON object. */
export interface CallFormat {
  marker: string;
  lead: string;
  between: string;
  close: string;
  key: string;
  /** A bare call is the whole reply, needs no marker, and is the only one. */
  bare?: boolean;
}

export const HERMES: CallFormat = {
  marker: "<tool_call>",
  lead: "\n",
  between: "\n</tool_call>\n<tool_call>\n",
  close: "\n</tool_call>",
  key: "arguments",
};
export const LLAMA = { marker: "<|python_tag|>", lead: "", between: "", close: "", key: "parameters", bare: true };
export const MISTRAL: CallFormat = { marker: "[TOOL_CALLS]", lead: "[", between: ", ", close: "]", key: "arguments" };
export const MISTRAL_SPACED = { ...MISTRAL, lead: " [" };
const END_MARKER = "</tool_call>";
export const MARKERS = [HERMES.marker, LLAMA.marker, MISTRAL.marker, END_MARKER];

const SPACE = " \t\r\n";
const OUTSIDE_STRINGS = `${SPACE}{}[]:,"0123456789+-.Eaeflnrstu`;

export interface ToolCall {
  index: number;
  id: string;
  type: "function";
  function: { name: string; arguments: string };
}

/** Holds back what may be a call. If it is not a whole call of a known tool, all of it goes out as text. */
export class CallParser {
  count = 0;
  #state: "start" | "text" | "lead" | "body" | "tail" = "start";
  #held = "";
  #partialMarker = "";
  #inList = false;
  #scanner = new ObjectScanner();
  #text = "";
  #calls: ToolCall[] = [];

  constructor(
    private readonly form: CallFormat,
    private readonly names: readonly unknown[],
    private readonly single: boolean,
  ) {}

  get done(): boolean {
    return this.single && this.count > 0;
  }

  /** The text and the calls that this piece settles. */
  push(piece: string, last: boolean): [text: string, calls: ToolCall[]] {
    [this.#text, this.#calls] = ["", []];
    this.#read(piece);
    if (last || this.done) {
      this.#release();
      this.#text += this.#partialMarker;
    }
    return [this.#text, this.#calls];
  }

  #read(piece: string): void {
    for (const character of piece) {
      if (this.#state === "body") this.#readBody(character);
      else if (!this.#readMarker(character)) this.#readOther(character);
    }
  }

  #readMarker(character: string): boolean {
    const closed = this.#state === "lead" || (this.#state === "text" && this.form.bare) || this.done;
    const marker = this.#state === "tail" ? END_MARKER : closed ? "" : this.form.marker;
    const seen = this.#partialMarker + character;
    this.#partialMarker = "";
    if (seen === marker) {
      if (this.#state !== "tail") [this.#held, this.#state, this.#inList] = [this.#held + marker, "lead", false];
    } else if (marker.startsWith(seen)) {
      this.#partialMarker = seen;
    } else if (seen === character) {
      return false;
    } else if (this.#state === "text") {
      this.#text += seen[0];
      this.#read(seen.slice(1));
    } else {
      this.#release();
      this.#read(seen);
    }
    return true;
  }

  #readOther(character: string): void {
    const state = this.#state;
    if (state === "text") {
      this.#text += character;
    } else if (state === "tail" && (SPACE.includes(character) || (this.#inList && character === "]"))) {
      this.#inList &&= character !== "]";
    } else if (state === "tail" && this.#inList && character === "," && !this.done) {
      [this.#held, this.#state] = [character, "lead"];
    } else if (SPACE.includes(character) || (state === "lead" && !this.#inList && character === "[")) {
      this.#held += character;
      this.#inList ||= character === "[";
    } else if (character === "{" && (state === "lead" || (state === "start" && this.form.bare))) {
      [this.#state, this.#scanner] = ["body", new ObjectScanner()];
      this.#readBody(character);
    } else {
      this.#release();
      this.#read(character);
    }
  }

  #readBody(character: string): void {
    if (!this.#scanner.take(character)) {
      this.#release();
      this.#read(character);
      return;
    }
    this.#held += character;
    if (this.#scanner.depth) return;
    const called = this.#function();
    if (called) {
      this.#calls.push({ index: this.count++, id: randomId(9), type: "function", function: called });
      [this.#state, this.#held] = ["tail", ""];
    } else {
      this.#release();
    }
  }

  #function(): ToolCall["function"] | undefined {
    const { length, inner } = this.#scanner;
    const source = this.#held.slice(-length);
    try {
      const { name, id: _, type: __, ...given } = JSON.parse(source);
      const keys = Object.keys(given);
      if (!this.names.includes(name)) return;
      if (keys.length === 0 && inner.length === 0) return { name, arguments: "{}" };
      if (keys.length !== 1 || !isObject(given.arguments ?? given.parameters) || inner.length !== 2) return;
      // As the model wrote them: parsing would round their numbers.
      return { name, arguments: source.slice(inner[0], Number(inner[1]) + 1) };
    } catch {
      return;
    }
  }

  #release(): void {
    this.#text += this.#held;
    [this.#state, this.#held] = ["text", ""];
  }
}

/** Finds where a JSON object ends, and where the objects and arrays directly inside it start and end. */
class ObjectScanner {
  length = 0;
  depth = 0;
  readonly inner: number[] = [];
  #inString = false;
  #escaped = false;

  /** False at a character that JSON cannot have there, so that an unclosed object does not swallow the rest. */
  take(character: string): boolean {
    if (this.#inString) {
      if (character < " ") return false;
      this.#inString = this.#escaped || character !== '"';
      this.#escaped = !this.#escaped && character === "\\";
    } else {
      if (!OUTSIDE_STRINGS.includes(character)) return false;
      this.#inString = character === '"';
      const before = this.depth;
      this.depth += Number("{[".includes(character)) - Number("}]".includes(character));
      if (before + this.depth === 3) this.inner.push(this.length);
    }
    this.length += character.length;
    return true;
  }
}

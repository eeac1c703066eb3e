/** Text to token ids and back, with control over which text may become a control token. */

import { KilnError } from "../errors.ts";
import { createLibrary, type Library } from "./library.ts";

// Far more than real text has, so that a text over the limit can be refused without the time to encode it.
const MAX_CHARACTERS_PER_TOKEN = 32;
// Text this short is quick to encode, and earns an error that counts its tokens.
const SHORT_TEXT = 1 << 15;
const BYTE_TOKEN = /^<0x[0-9A-Fa-f]{2}>$/;

interface Description {
  added_tokens: { content: string }[];
}

export class Tokenizer {
  readonly #library: Library;
  readonly #json: string;
  readonly #contextLength: number;
  readonly #specialIds: Set<number>;
  readonly #controls: Map<string, number>;
  readonly #controlPattern: RegExp;
  readonly #bos: number[];
  // Random, so that no message holds it, and all digits, so that a template's filters leave it as it is.
  readonly #tag = crypto.getRandomValues(new Uint32Array(4)).join("");
  #aliased?: Library;

  constructor(tokenizerJson: string, stopTokenIds: number[], contextLength: number) {
    try {
      this.#library = createLibrary(JSON.parse(tokenizerJson));
    } catch (cause) {
      throw new KilnError(`The model's tokenizer is damaged: ${cause}`, { cause });
    }
    this.#json = tokenizerJson;
    this.#contextLength = contextLength;
    const added = [...this.#library.get_added_tokens_decoder().values()];
    this.#specialIds = new Set(added.filter((token) => token.special).map((token) => token.id));
    const controls = added.filter((token) => token.special || stopTokenIds.includes(token.id));
    this.#controls = new Map(controls.map((token) => [token.content, token.id]));
    const longestFirst = [...this.#controls.keys()].sort((a, b) => b.length - a.length);
    this.#controlPattern = new RegExp(longestFirst.map((name) => name.replace(/\W/g, "\\$&")).join("|") || "(?!)", "g");
    // What the tokenizer puts in front of a text: its BOS, or nothing.
    const bare = ids(this.#library, "a");
    const framed = this.#library.encode("a").ids;
    this.#bos = bare[0] === undefined ? framed : framed.slice(0, framed.indexOf(bare[0]));
  }

  /** The ids of a prompt, with one BOS if the model uses one. Control tokens in the text count as tokens. */
  encode(text: string): number[] {
    this.#check(text);
    return this.#withBos(ids(this.#library, text));
  }

  /** Swap the control tokens in a text for placeholders, which `encodeEscaped` reads as plain characters. */
  escape(text: string): string {
    return text.replace(this.#controlPattern, (name) => `${this.#tag}:${this.#controls.get(name)};`);
  }

  /** As `encode`, except that only the control tokens spelled out in the text count as tokens. */
  encodeEscaped(text: string): number[] {
    this.#check(text);
    if (!text.includes(this.#tag) && !this.#normalizingAddsControls(text)) {
      return this.#withBos(ids(this.#library, text));
    }
    const unescaped = text
      .replace(this.#controlPattern, `${this.#tag}$&`)
      .replace(new RegExp(`${this.#tag}:(\\d+);`, "g"), (_, id) => this.#name(Number(id)));
    this.#aliased ??= this.#alias();
    const encoding = this.#aliased.encode(unescaped, { add_special_tokens: false });
    for (const name of encoding.tokens) {
      if (this.#controls.has(name) && name !== this.#library.model?.unk_token) {
        throw new KilnError(`A message holds ${name}, which this tokenizer can read only as a control token.`);
      }
    }
    return this.#withBos(encoding.ids);
  }

  /** The text of ids for which `hasText` holds. */
  decode(tokenIds: number[]): string {
    return tokenIds.length === 0 ? "" : this.#library.decode(tokenIds);
  }

  /** False for a special token, and for the spare ids with which models pad their vocabulary. */
  hasText(id: number): boolean {
    return !this.#specialIds.has(id) && this.#name(id) !== "";
  }

  isFallbackByte(id: number): boolean {
    return BYTE_TOKEN.test(this.#name(id));
  }

  #name(id: number): string {
    return this.#library.id_to_token(id) ?? "";
  }

  /**
   * The same tokenizer with its control tokens renamed, so that their usual names are ordinary text.
   * Encoding the pieces between control tokens apart would not do: the spaces that a piece gains or loses depend on
   * its neighbours.
   */
  #alias(): Library {
    const description: Description = JSON.parse(this.#json);
    for (const token of description.added_tokens) {
      if (this.#controls.has(token.content)) {
        Object.assign(token, { content: this.#tag + token.content, normalized: false });
      }
    }
    return createLibrary(description);
  }

  /** Whether a look-alike, such as a name in full-width letters, would turn into a control token. */
  #normalizingAddsControls(text: string): boolean {
    const find = (within: string) => String(within.match(this.#controlPattern));
    return find(this.#library.normalizer?.normalize(text) ?? text) !== find(text);
  }

  #withBos(encoded: number[]): number[] {
    const complete = encoded.length === 0 || this.#bos.every((id, index) => encoded[index] === id);
    return complete ? encoded : this.#bos.concat(encoded);
  }

  #check(text: string): void {
    if (text.length > Math.max(SHORT_TEXT, MAX_CHARACTERS_PER_TOKEN * this.#contextLength)) {
      throw new KilnError(`The prompt is far longer than the model's context of ${this.#contextLength} tokens.`);
    }
    if (!text.isWellFormed()) throw new KilnError("The prompt is not valid Unicode: it holds a lone surrogate.");
  }
}

function ids(library: Library, text: string): number[] {
  return library.encode(text, { add_special_tokens: false }).ids;
}

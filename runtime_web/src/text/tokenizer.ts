/** Text to token ids and back. */

import { ContextLengthError, KilnError } from "../errors.ts";
import { createLibrary, decodesByBytes, type Library } from "./library.ts";

// Far more than real text has, so that a text over the limit can be refused without the time to encode it.
const MAX_CHARACTERS_PER_TOKEN = 32;
// Text this short is quick to encode, and earns an error that counts its tokens.
const SHORT_TEXT = 1 << 15;
const BYTE_TOKEN = /^<0x[0-9A-Fa-f]{2}>$/;
const ASCII_AND_SPACES = /^[!-~Ġ]+$/;

export class Tokenizer {
  readonly library: Library;
  readonly json: string;
  readonly maxCharacters: number;
  /** The names of the tokens that are matched whole. */
  readonly added: string[];
  readonly controls: Set<string>;
  /** What the tokenizer puts in front of a text: its BOS, or nothing. */
  readonly bos: number[];
  readonly #contextLength: number;
  readonly #specialIds: Set<number>;

  constructor(tokenizerJson: string, stopTokenIds: number[], contextLength: number) {
    try {
      this.library = createLibrary(JSON.parse(tokenizerJson));
    } catch (cause) {
      throw new KilnError(`The model's tokenizer is damaged: ${cause}`, { cause });
    }
    this.json = tokenizerJson;
    this.maxCharacters = Math.max(SHORT_TEXT, MAX_CHARACTERS_PER_TOKEN * contextLength);
    this.#contextLength = contextLength;
    const added = [...this.library.get_added_tokens_decoder().values()];
    this.added = added.map((token) => token.content);
    this.#specialIds = new Set(added.filter((token) => token.special).map((token) => token.id));
    const controls = added.filter((token) => token.special || stopTokenIds.includes(token.id));
    this.controls = new Set(controls.map((token) => token.content));
    const bare = encodeText(this.library, "a");
    const framed = this.library.encode("a").ids;
    this.bos = bare[0] === undefined ? framed : framed.slice(0, framed.indexOf(bare[0]));
  }

  /** The ids of a prompt, with one BOS if the model uses one. Control tokens in the text count as tokens. */
  encode(text: string): number[] {
    this.check(text);
    return this.withBos(encodeText(this.library, text));
  }

  /** The text of ids for which `hasText` holds. */
  decode(tokenIds: number[]): string {
    return tokenIds.length === 0 ? "" : this.library.decode(tokenIds);
  }

  /** The text of a token that needs no decoder, as most of a byte-level vocabulary's do not. */
  plainText(id: number): string | undefined {
    const name = this.name(id);
    return decodesByBytes(this.library) && ASCII_AND_SPACES.test(name) ? name.replaceAll("Ġ", " ") : undefined;
  }

  /** False for a special token, and for the spare ids with which models pad their vocabulary. */
  hasText(id: number): boolean {
    return !this.#specialIds.has(id) && this.name(id) !== "";
  }

  /** The special tokens among these. They give no text, so they can stop a reply only by their ids. */
  specialIds(names: string[]): number[] {
    return [...this.#specialIds].filter((id) => names.includes(this.name(id)));
  }

  isFallbackByte(id: number): boolean {
    return BYTE_TOKEN.test(this.name(id));
  }

  /** As the vocabulary spells it. Empty for a spare id. */
  name(id: number): string {
    return this.library.id_to_token(id) ?? "";
  }

  withBos(encoded: number[]): number[] {
    const complete = encoded.length === 0 || this.bos.every((id, index) => encoded[index] === id);
    return complete ? encoded : this.bos.concat(encoded);
  }

  check(text: string): void {
    this.checkLength(text.length);
    if (!text.isWellFormed()) throw new KilnError("The prompt is not valid Unicode: it holds a lone surrogate.");
  }

  checkLength(characters: number): void {
    if (characters > this.maxCharacters) {
      throw new ContextLengthError(
        `The prompt is far longer than the model's context of ${this.#contextLength} tokens.`,
      );
    }
  }
}

export function encodeText(library: Library, text: string): number[] {
  return library.encode(text, { add_special_tokens: false }).ids;
}

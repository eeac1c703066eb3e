/** The exact bytes of each token, which need not be whole characters. */

import type { Draw } from "../sampling.ts";
import type { Tokenizer } from "./tokenizer.ts";

// Byte-level vocabularies spell a printable byte as itself, and the others, in order, from U+0100.
let unprintable = 256;
export const BYTE_SPELLINGS = Array.from({ length: 256 }, (_, byte) =>
  String.fromCharCode((byte > 32 && byte < 127) || (byte > 160 && byte !== 173) ? byte : unprintable++),
);
const BYTE_OF = new Map(BYTE_SPELLINGS.map((spelling, byte) => [spelling, byte]));
// OpenAI's stand-in for minus infinity, which JSON lacks.
const LEAST_LOGPROB = -9999;

export interface Candidate {
  id: number;
  token: string;
  bytes: number[];
  logprob: number;
}

export interface Logprobs extends Candidate {
  top_logprobs: Candidate[];
}

export class Vocabulary {
  /** Some ordinary text, behind which a token keeps the space that it would lose at the start of a text. */
  readonly word: number[];
  readonly #tokenizer: Tokenizer;
  readonly #byteLevel: boolean;
  readonly #encoder = new TextEncoder();
  readonly #decoder = new TextDecoder("utf-8", { ignoreBOM: true });

  constructor(tokenizer: Tokenizer) {
    this.#tokenizer = tokenizer;
    this.word = tokenizer.encode("a").slice(-1);
    this.#byteLevel = tokenizer.encode("a a").some((id) => tokenizer.name(id).includes("Ġ"));
  }

  /** What the token adds to a text: nothing, if it is special. */
  bytesOf(id: number): number[] {
    const name = this.#tokenizer.name(id);
    if (!this.#tokenizer.hasText(id)) return [];
    if (this.#byteLevel) {
      const bytes = Array.from(name, (spelling) => BYTE_OF.get(spelling) ?? -1);
      return bytes.includes(-1) ? [...this.#encoder.encode(name)] : bytes;
    }
    if (this.#tokenizer.isFallbackByte(id)) return [Number(name.slice(1, 5))];
    return [...this.#encoder.encode(name.replaceAll("▁", " "))];
  }

  /** OpenAI's log-probabilities of a token and its rivals, each with its id too. */
  describe({ token, logprob = 0, top = [] }: Draw): Logprobs {
    return { ...this.#candidate(token, logprob), top_logprobs: top.map((rival) => this.#candidate(...rival)) };
  }

  #candidate(id: number, logprob: number): Candidate {
    const bytes = this.bytesOf(id);
    const token = this.#decoder.decode(new Uint8Array(bytes)) || this.#tokenizer.name(id);
    return { id, token, bytes, logprob: Math.max(logprob, LEAST_LOGPROB) };
  }
}

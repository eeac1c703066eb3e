/** Builds a JavaScript tokenizer that agrees with Python's `tokenizers` where the two differ by default. */

import { BPE, ByteFallbackDecoder, ByteLevelDecoder, SequenceDecoder, Tokenizer } from "@huggingface/tokenizers";

export type Library = Tokenizer;

/** A symbol of a word that is being merged, as the library has it. */
interface Piece {
  token: string;
  next: Piece;
  bias: number;
}

export function createLibrary(description: object): Library {
  const given = (description as { model?: { merges?: unknown[] } }).model;
  const merges = typeof given?.merges?.[0] === "string" && given.merges;
  const lighter = merges ? { ...description, model: { ...given, merges: [] } } : description;
  const library = new Tokenizer(lighter, { clean_up_tokenization_spaces: false });
  const { model, decoder } = library;
  if (model instanceof BPE && merges) rankByText(model, merges);
  if (model instanceof BPE && !model.unk_token && !model.byte_fallback) {
    // Both drop a character that the vocabulary lacks, but Python drops it first, so that its neighbours can merge.
    const merge = model.bpe.bind(model);
    model.bpe = (word) => merge([...word].filter((character) => model.tokens_to_ids.has(character)).join(""));
  }
  for (const step of decoder instanceof SequenceDecoder ? decoder.decoders : [decoder]) {
    if (step instanceof ByteFallbackDecoder) Object.assign(step, { text_decoder: { decode: decodeByteRun } });
  }
  return library;
}

/** Whether a token's bytes are the same whatever is around it. */
export function decodesByBytes({ decoder }: Library): boolean {
  return decoder instanceof ByteLevelDecoder && !decoder.end_of_word_suffix;
}

/** The library would split each merge and key it by its JSON, which takes most of the time of its start. */
function rankByText(model: BPE, merges: unknown[]): void {
  const ranks = new Map<unknown, number>();
  for (let rank = 0; rank < merges.length; rank++) ranks.set(merges[rank], rank);
  const add_node = (queue: Piece[], piece: Piece) => {
    const rank = ranks.get(`${piece.token} ${piece.next.token}`);
    if (rank !== undefined) queue.push(Object.assign(piece, { score: rank + piece.bias }));
  };
  Object.assign(model, { add_node });
}

/** Python's rule for fallback bytes: the run is text if all of it is UTF-8, and else one U+FFFD for each byte. */
function decodeByteRun(bytes: Uint8Array): string {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return "\ufffd".repeat(bytes.length);
  }
}

/** Builds a JavaScript tokenizer that agrees with Python's `tokenizers` where the two differ by default. */

import { BPE, ByteFallbackDecoder, SequenceDecoder, Tokenizer } from "@huggingface/tokenizers";

export type Library = Tokenizer;

export function createLibrary(description: object): Library {
  const library = new Tokenizer(description, { clean_up_tokenization_spaces: false });
  const { model, decoder } = library;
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

/** Python's rule for fallback bytes: the run is text if all of it is UTF-8, and else one U+FFFD for each byte. */
function decodeByteRun(bytes: Uint8Array): string {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return "\ufffd".repeat(bytes.length);
  }
}

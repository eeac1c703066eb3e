/** From a prompt and options to chunks of text, over any source of token ids. */

import type { Manifest } from "../artifact.ts";
import { KilnError } from "../errors.ts";
import type { Draw, Request } from "../sampling.ts";
import { describe, type GenerateOptions, inRange, resolveOptions, type Settings } from "./options.ts";
import { ChatTemplate, type Message } from "./template.ts";
import { StopStrings, TextStream } from "./text.ts";
import { Tokenizer } from "./tokenizer.ts";

export type { GenerateOptions, Message };

export type TokenIds = readonly number[] | Int32Array | Uint32Array;

export interface Chunk {
  text: string;
  token_ids: number[];
  finish_reason: "stop" | "length" | null;
}

export interface TokenSource {
  generate(request: Request): AsyncIterable<Draw>;
}

export class Generator {
  readonly #manifest: Manifest;
  readonly #tokenizer: Tokenizer;
  readonly #chatTemplate: string | null;
  readonly #source: TokenSource;
  #template?: ChatTemplate;

  constructor(manifest: Manifest, tokenizerJson: string, chatTemplate: string | null, source: TokenSource) {
    this.#manifest = manifest;
    this.#tokenizer = new Tokenizer(tokenizerJson, manifest.stop_token_ids, manifest.context_length);
    this.#chatTemplate = chatTemplate;
    this.#source = source;
  }

  get template(): ChatTemplate {
    if (this.#chatTemplate === null) {
      throw new KilnError("This model has no chat template, so it cannot chat. It can still continue a plain prompt.");
    }
    this.#template ??= new ChatTemplate(this.#chatTemplate, this.#manifest.special_tokens, this.#tokenizer);
    return this.#template;
  }

  encodeChat(messages: readonly Message[]): number[] {
    return this.template.encode(messages);
  }

  /** A copy of the ids, if they are in the vocabulary and fit the context. */
  checkIds(ids: TokenIds): number[] {
    const { context_length, spec } = this.#manifest;
    if (!(Array.isArray(ids) || ids instanceof Int32Array || ids instanceof Uint32Array)) {
      throw new KilnError(`Expected a list of token ids, not ${describe(ids)}.`);
    }
    if (ids.length === 0) throw new KilnError("The prompt is empty.");
    if (ids.length > context_length) {
      throw new KilnError(`The prompt has ${ids.length} tokens, but the model's context holds ${context_length}.`);
    }
    const highest = spec.vocab_size - 1;
    const isToken = inRange(Number.isInteger, 0, highest);
    for (const id of ids) {
      if (!isToken(id)) throw new KilnError(`A token id must be an integer from 0 to ${highest}, not ${describe(id)}.`);
    }
    return [...ids];
  }

  /** The ids of a prompt that leaves room for a reply. */
  encodePrompt(textOrIds: string | TokenIds): number[] {
    const ids = this.checkIds(typeof textOrIds === "string" ? this.#tokenizer.encode(textOrIds) : textOrIds);
    if (ids.length === this.#manifest.context_length) {
      throw new KilnError(`The prompt fills the model's context of ${ids.length} tokens, leaving no room for a reply.`);
    }
    return ids;
  }

  /** Bad input throws here, not at the first chunk. */
  generate(textOrIds: string | TokenIds, options: GenerateOptions = {}): AsyncGenerator<Chunk> {
    const settings = resolveOptions(options, this.#manifest.sampling);
    return this.#chunks(this.encodePrompt(textOrIds), settings);
  }

  async *#chunks(prompt: number[], settings: Settings): AsyncGenerator<Chunk> {
    const limit = Math.min(settings.max_tokens, this.#manifest.context_length - prompt.length);
    const stopIds = settings.ignore_eos ? [] : this.#manifest.stop_token_ids;
    const stream = new TextStream(this.#tokenizer);
    const stops = new StopStrings(settings.ignore_eos ? [] : (this.#manifest.stop_strings ?? []));
    let count = 0;
    const request = { prompt, sampling: settings.sampling, maxTokens: limit, stopIds };
    for await (const { token: id } of this.#source.generate(request)) {
      const ended = stopIds.includes(id);
      const piece = ended ? "" : stream.push(id);
      const last = ended || ++count === limit;
      const text = stops.push(last ? piece + stream.finish() : piece, last);
      if (ended || stops.found) {
        yield { text, token_ids: [], finish_reason: "stop" };
        return;
      }
      yield { text, token_ids: [id], finish_reason: last ? "length" : null };
    }
  }
}

/** From a prompt and options to chunks of text, over any source of token ids. */

import type { Manifest } from "../artifact.ts";
import { ContextLengthError, ERROR_CLASSES, KilnError } from "../errors.ts";
import type { Draw, Request } from "../sampling.ts";
import { importPart } from "../spawn.ts";
import type { StructuredOptions } from "../structured/shape.ts";
import type Structured from "../structured.ts";
import type { Structure } from "../structured.ts";
import { describe, inRange, resolveOptions, type GenerateOptions as SamplerOptions } from "./options.ts";
import { type Chunk, Reply } from "./reply.ts";
import { ChatTemplate, checkMessages, type Message, type Templates, type Turn, type Variables } from "./template.ts";
import { Tokenizer } from "./tokenizer.ts";
import { Vocabulary } from "./vocabulary.ts";

export type { Chunk, Message };

export type TokenIds = readonly number[] | Int32Array | Uint32Array;
export type Input = string | TokenIds | { messages: readonly Message[] };

export interface GenerateOptions extends SamplerOptions, StructuredOptions {
  /** Variables for the chat template, such as Qwen3's `enable_thinking`. */
  chat_template_kwargs?: Variables;
}

export interface TokenSource {
  generate(request: Request): AsyncIterable<Draw>;
}

export class Generator {
  readonly #manifest: Manifest;
  readonly #tokenizer: Tokenizer;
  readonly #vocabulary: Vocabulary;
  readonly #chatTemplate: Templates | null;
  readonly #source: TokenSource;
  #template?: ChatTemplate;
  #structured?: Structured;

  constructor(manifest: Manifest, tokenizerJson: string, chatTemplate: Templates | null, source: TokenSource) {
    this.#manifest = manifest;
    this.#tokenizer = new Tokenizer(tokenizerJson, manifest.stop_token_ids, manifest.context_length);
    this.#vocabulary = new Vocabulary(this.#tokenizer);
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

  /** A copy of the ids, if they are in the vocabulary and fit the context. */
  checkIds(ids: TokenIds): number[] {
    const { context_length, spec } = this.#manifest;
    if (!(Array.isArray(ids) || ids instanceof Int32Array || ids instanceof Uint32Array)) {
      throw new KilnError(`Expected a list of token ids, not ${describe(ids)}.`);
    }
    if (ids.length === 0) throw new KilnError("The prompt is empty.");
    if (ids.length > context_length) {
      throw new ContextLengthError(
        `The prompt has ${ids.length} tokens, but the model's context holds ${context_length}.`,
      );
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
      throw new ContextLengthError(
        `The prompt fills the model's context of ${ids.length} tokens, leaving no room for a reply.`,
      );
    }
    return ids;
  }

  /** Bad input fails here, not at the first chunk. */
  open(input: Input, options: GenerateOptions = {}): Promise<{ prompt: number[]; chunks: AsyncGenerator<Chunk> }> {
    return this.#open(input, options).catch(rethrow);
  }

  async #open(input: Input, options: GenerateOptions) {
    if (typeof options !== "object" || options === null) throw new KilnError("The options must be an object.");
    const { response_format, tools, tool_choice, parallel_tool_calls, chat_template_kwargs, ...rest } = options;
    const { sampling, spec, context_length, stop_token_ids, stop_strings = [] } = this.#manifest;
    const settings = resolveOptions(rest, sampling, spec.vocab_size);
    const turns = isChat(input) ? checkMessages(input.messages) : undefined;
    for (const [name, value] of Object.entries({ tools, chat_template_kwargs })) {
      if (!turns && value != null) {
        throw new KilnError(`${name} goes through the chat template, so it needs messages and not a plain prompt.`);
      }
    }
    const structure = await this.#structure({ response_format, tools, tool_choice, parallel_tool_calls }, turns);
    const { parser, markers, constrain } = structure;
    const prompt = this.encodePrompt(
      isChat(input) ? this.template.encode(structure.turns ?? [], structure.tools, chat_template_kwargs) : input,
    );
    if (settings.ignore_eos && constrain) {
      throw new KilnError("ignore_eos cannot be combined with a schema, because nothing may follow its JSON.");
    }
    (await constrain?.())?.dispose();
    const request = {
      prompt,
      sampling: settings.sampling,
      maxTokens: Math.min(settings.max_tokens, context_length - prompt.length),
      stopIds: [...(settings.ignore_eos ? [] : stop_token_ids), ...this.#tokenizer.specialIds(settings.stop)],
    };
    // The model's own stop strings would cut JSON short that happens to hold one.
    const stops = [...settings.stop, ...(structure.mayBeProse && !settings.ignore_eos ? stop_strings : [])];
    const continuesText = !turns && !constrain && this.#tokenizer.hasText(prompt.at(-1) as number);
    const reply = new Reply(request, this.#tokenizer, this.#vocabulary, stops, continuesText, parser, markers);
    return { prompt, chunks: this.#chunks(request, reply, constrain) };
  }

  async #structure(options: StructuredOptions, turns?: Turn[]): Promise<Structure> {
    const hasCalls = turns?.some((turn) => turn.role === "tool" || turn.tool_calls);
    if (!hasCalls && Object.values(options).every((value) => value == null)) return { turns, mayBeProse: true };
    const Part = await importPart("structured");
    this.#structured ??= new Part(this.#manifest, this.#tokenizer, this.#vocabulary, () => importPart("xgrammar"));
    return this.#structured.read(options, turns && { template: this.template, turns });
  }

  /** The constraint holds wasm memory, so a stream that is never read never makes one. */
  async *#chunks(request: Request, reply: Reply, constrain: Structure["constrain"]): AsyncGenerator<Chunk> {
    const constraint = await constrain?.().catch(rethrow);
    try {
      for await (const draw of this.#source.generate({ ...request, constraint })) {
        const chunk = reply.push(draw);
        yield chunk;
        if (chunk.finish_reason) return;
      }
    } catch (error) {
      rethrow(error);
    } finally {
      constraint?.dispose();
    }
  }
}

function isChat(input: Input): input is { messages: readonly Message[] } {
  return "messages" in Object(input);
}

/** structured.js has its own copy of the error classes. */
function rethrow(error: unknown): never {
  const Own = error instanceof Error && !(error instanceof KilnError) && ERROR_CLASSES[error.name];
  throw Own ? new Own(error.message, { cause: error.cause }) : error;
}

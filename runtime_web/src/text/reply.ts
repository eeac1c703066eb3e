/** Turns one request's draws into chunks of text and tool calls. */

import type { Draw, Request } from "../sampling.ts";
import type { CallParser, ToolCall } from "../structured/calls.ts";
import { StopStrings, TextStream } from "./text.ts";
import type { Tokenizer } from "./tokenizer.ts";
import type { Logprobs, Vocabulary } from "./vocabulary.ts";

export interface Chunk {
  text: string;
  token_ids: number[];
  finish_reason: "stop" | "length" | "tool_calls" | "abort" | null;
  logprobs: Logprobs[];
  /** Each call comes whole, in one chunk: only its end shows that it is a call and not text. */
  tool_calls: ToolCall[];
}

/** The whole reply. */
export function joinChunks(chunks: readonly Chunk[]): Chunk {
  return {
    text: chunks.map((chunk) => chunk.text).join(""),
    token_ids: chunks.flatMap((chunk) => chunk.token_ids),
    finish_reason: chunks.at(-1)?.finish_reason ?? null,
    logprobs: chunks.flatMap((chunk) => chunk.logprobs),
    tool_calls: chunks.flatMap((chunk) => chunk.tool_calls),
  };
}

/** Push each of the request's draws, until a chunk has a `finish_reason`. That may be before the last draw. */
export class Reply {
  readonly #stops: StopStrings;
  #stream: TextStream;
  #count = 0;

  constructor(
    private readonly request: Request,
    private readonly tokenizer: Tokenizer,
    private readonly vocabulary: Vocabulary,
    stops: readonly string[],
    continuesText: boolean,
    private readonly parser?: CallParser,
    /** Some models mark their calls with special tokens, which would otherwise leave no text. */
    private readonly markers: readonly string[] = [],
  ) {
    this.#stream = new TextStream(tokenizer, continuesText ? vocabulary.word : []);
    this.#stops = new StopStrings(stops);
  }

  push(draw: Draw): Chunk {
    const { parser, request } = this;
    const ended = Boolean(request.stopIds?.includes(draw.token));
    const last = ended || ++this.#count === request.maxTokens;
    const piece = ended ? "" : this.#decode(draw.token);
    const passed = this.#stops.push(last ? piece + this.#stream.finish() : piece, last);
    const stopped = ended || this.#stops.found;
    const [text, tool_calls] = parser?.push(passed, last || stopped) ?? [passed, []];
    const called = parser?.done || (stopped && parser?.count);
    return {
      text,
      token_ids: stopped ? [] : [draw.token],
      finish_reason: called ? "tool_calls" : stopped ? "stop" : last ? "length" : null,
      logprobs: stopped || draw.logprob === undefined ? [] : [this.vocabulary.describe(draw)],
      tool_calls,
    };
  }

  #decode(id: number): string {
    const name = this.tokenizer.name(id);
    if (!this.markers.includes(name)) return this.#stream.push(id);
    const text = this.#stream.finish();
    this.#stream = new TextStream(this.tokenizer, this.vocabulary.word);
    return text + name;
  }
}

/** OpenAI's chat and text completions, over streams of chunks. */

import { Choices, type CommonRequest, type Open, type Usage } from "./choices.ts";
import type { ToolCall } from "./structured/calls.ts";
import type { Input, Message, TokenIds } from "./text/generation.ts";
import { randomId } from "./text/ids.ts";
import { type Chunk, joinChunks } from "./text/reply.ts";
import type { Logprobs } from "./text/vocabulary.ts";

export type { Usage };

export interface ChatCompletionRequest extends CommonRequest {
  messages: readonly Message[];
}

/** Log-probabilities are asked for, and given, as in a chat. That is WebLLM's way. */
export interface CompletionRequest extends CommonRequest {
  prompt: string | TokenIds;
}

export interface RequestOptions {
  signal?: AbortSignal;
}

interface Choice {
  index: number;
  logprobs: { content: Logprobs[] } | null;
  finish_reason: Chunk["finish_reason"];
}

interface Envelope<Kind extends string, Content> {
  id: string;
  object: Kind;
  created: number;
  model: string;
  choices: (Choice & Content)[];
  usage?: Usage | null;
}

/** A whole response has at least one choice. */
type Whole<R extends { choices: unknown[] }> = R & { usage: Usage; choices: { 0: R["choices"][number] } };

export type ChatCompletion = Whole<
  Envelope<
    "chat.completion",
    { message: { role: "assistant"; content: string | null; tool_calls?: Omit<ToolCall, "index">[] } }
  >
>;
export type ChatCompletionChunk = Envelope<
  "chat.completion.chunk",
  { delta: { role?: "assistant"; content?: string; tool_calls?: ToolCall[] } }
>;
export type CompletionChunk = Envelope<"text_completion", { text: string }>;
export type Completion = Whole<CompletionChunk>;

/** What sets the two kinds of completion apart. */
interface Kind {
  prefix: string;
  whole: string;
  piece: string;
  message(reply: Chunk): object;
  delta(chunk: Chunk, isFirst: boolean): object;
}

const CHAT: Kind = {
  prefix: "chatcmpl",
  whole: "chat.completion",
  piece: "chat.completion.chunk",
  message({ text, tool_calls }) {
    const calls = tool_calls.map(({ index: _, ...call }) => call);
    const said = calls.length ? { content: text || null, tool_calls: calls } : { content: text };
    return { message: { role: "assistant", ...said } };
  },
  delta: ({ text, tool_calls }, isFirst) => ({
    delta: { ...(isFirst && { role: "assistant" }), content: text, ...(tool_calls.length > 0 && { tool_calls }) },
  }),
};
const TEXT: Kind = {
  prefix: "cmpl",
  whole: "text_completion",
  piece: "text_completion",
  message: ({ text }) => ({ text }),
  delta: ({ text }) => ({ text }),
};

abstract class Endpoint<Request extends CommonRequest, Result, Piece> {
  constructor(
    private readonly modelName: string,
    private readonly open: Open,
  ) {}

  protected abstract split(request: Request): [Kind, Input, CommonRequest];

  create(request: Request & { stream: true }, options?: RequestOptions): Promise<AsyncGenerator<Piece>>;
  create(request: Request & { stream?: false | null }, options?: RequestOptions): Promise<Result>;
  create(request: Request, options?: RequestOptions): Promise<Result | AsyncGenerator<Piece>>;
  async create(request: Request, { signal }: RequestOptions = {}): Promise<unknown> {
    const [kind, input, parameters] = this.split({ ...request });
    const choices = new Choices();
    const chunks = await choices.start(this.open, input, parameters, signal);
    const head = {
      id: `${kind.prefix}-${randomId(24)}`,
      object: request.stream ? kind.piece : kind.whole,
      created: Math.floor(Date.now() / 1000),
      model: this.modelName,
    };
    const choice = (index: number, { logprobs, finish_reason }: Chunk, content: object) => ({
      index,
      ...content,
      logprobs: request.logprobs ? { content: logprobs } : null,
      finish_reason,
    });

    async function* streamed(withUsage: boolean) {
      let current = -1;
      for await (const [index, chunk] of chunks) {
        const delta = choice(index, chunk, kind.delta(chunk, index > current));
        current = index;
        yield { ...head, choices: [delta], ...(withUsage && { usage: null }) };
      }
      if (withUsage) yield { ...head, choices: [], usage: choices.usage() };
    }
    if (request.stream) return streamed(Boolean(request.stream_options?.include_usage));

    const replies: Chunk[][] = [];
    for await (const [index, chunk] of chunks) {
      replies[index] ??= [];
      replies[index].push(chunk);
    }
    const whole = replies.map(joinChunks).map((reply, index) => choice(index, reply, kind.message(reply)));
    return { ...head, choices: whole, usage: choices.usage() };
  }
}

export class Completions extends Endpoint<ChatCompletionRequest, ChatCompletion, ChatCompletionChunk> {
  protected split({ messages, ...parameters }: ChatCompletionRequest): [Kind, Input, CommonRequest] {
    return [CHAT, { messages }, parameters];
  }
}

export class TextCompletions extends Endpoint<CompletionRequest, Completion, CompletionChunk> {
  protected split({ prompt, ...parameters }: CompletionRequest): [Kind, Input, CommonRequest] {
    return [TEXT, prompt, parameters];
  }
}

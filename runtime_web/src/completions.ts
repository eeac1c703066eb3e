/** OpenAI's chat completions, over a stream of chunks. */

import { KilnError } from "./errors.ts";
import type { StreamOptions } from "./model.ts";
import type { Chunk, GenerateOptions, Message } from "./text/generation.ts";

export interface ChatCompletionRequest extends GenerateOptions {
  messages: readonly Message[];
  /** Only a label: the loaded model answers. */
  model?: string | null;
  max_completion_tokens?: number | null;
  stream?: boolean | null;
  stream_options?: { include_usage?: boolean } | null;
}

export interface RequestOptions {
  signal?: AbortSignal;
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
}

interface Reply {
  id: string;
  created: number;
  model: string;
}

interface Choice {
  index: 0;
  logprobs: null;
  finish_reason: Chunk["finish_reason"];
}

export interface ChatCompletion extends Reply {
  object: "chat.completion";
  choices: [Choice & { message: { role: "assistant"; content: string } }];
  usage: Usage;
}

export interface ChatCompletionChunk extends Reply {
  object: "chat.completion.chunk";
  choices: (Choice & { delta: { role?: "assistant"; content?: string } })[];
  usage?: Usage | null;
}

/** Parameters that are not supported, with the value at which each one changes nothing. */
const NEUTRAL: Record<string, unknown> = { n: 1, frequency_penalty: 0, presence_penalty: 0, logprobs: false };

export class Completions {
  constructor(
    private readonly modelName: string,
    private readonly encode: (messages: readonly Message[]) => Promise<number[]>,
    private readonly open: (prompt: number[], options: StreamOptions) => Promise<AsyncIterable<Chunk>>,
  ) {}

  create(
    request: ChatCompletionRequest & { stream: true },
    options?: RequestOptions,
  ): Promise<AsyncGenerator<ChatCompletionChunk>>;
  create(request: ChatCompletionRequest & { stream?: false | null }, options?: RequestOptions): Promise<ChatCompletion>;
  async create(request: ChatCompletionRequest, { signal }: RequestOptions = {}) {
    const { messages, model: _, stream, stream_options, ...parameters } = request;
    const prompt = await this.encode(messages);
    const chunks = await this.open(prompt, { signal, ...generateOptions(parameters) });
    const id = `chatcmpl-${crypto.randomUUID()}`;
    const reply = { id, created: Math.floor(Date.now() / 1000), model: this.modelName };
    return stream
      ? streamed(reply, chunks, prompt.length, stream_options?.include_usage ?? false)
      : collected(reply, chunks, prompt.length);
  }
}

/** Whatever is left that generation does not know, it refuses by name. */
function generateOptions(parameters: Omit<ChatCompletionRequest, "messages">): GenerateOptions {
  const given = Object.entries(parameters).filter(([name, value]) => value != null && value !== NEUTRAL[name]);
  const { max_completion_tokens, ...options }: typeof parameters = Object.fromEntries(given);
  const max_tokens = options.max_tokens ?? max_completion_tokens;
  if (max_completion_tokens !== undefined && max_completion_tokens !== max_tokens) {
    throw new KilnError("max_tokens and max_completion_tokens differ. Give one of them.");
  }
  return { ...options, max_tokens };
}

async function collected(reply: Reply, chunks: AsyncIterable<Chunk>, promptTokens: number): Promise<ChatCompletion> {
  let content = "";
  let count = 0;
  let finish_reason: Chunk["finish_reason"] = null;
  for await (const chunk of chunks) {
    content += chunk.text;
    count += chunk.token_ids.length;
    finish_reason = chunk.finish_reason;
  }
  return {
    ...reply,
    object: "chat.completion",
    choices: [{ index: 0, message: { role: "assistant", content }, logprobs: null, finish_reason }],
    usage: usage(promptTokens, count),
  };
}

async function* streamed(
  reply: Reply,
  chunks: AsyncIterable<Chunk>,
  promptTokens: number,
  includeUsage: boolean,
): AsyncGenerator<ChatCompletionChunk> {
  const common = { ...reply, object: "chat.completion.chunk", ...(includeUsage && { usage: null }) } as const;
  let role: { role?: "assistant" } = { role: "assistant" };
  let count = 0;
  for await (const { text, token_ids, finish_reason } of chunks) {
    count += token_ids.length;
    yield { ...common, choices: [{ index: 0, delta: { ...role, content: text }, logprobs: null, finish_reason }] };
    role = {};
  }
  if (includeUsage) yield { ...common, choices: [], usage: usage(promptTokens, count) };
}

function usage(prompt_tokens: number, completion_tokens: number): Usage {
  return { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens };
}

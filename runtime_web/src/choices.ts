/** Runs the choices of one of OpenAI's requests, one after another, and counts what they use. */

import { KilnError, messageOf } from "./errors.ts";
import type { StreamOptions } from "./model.ts";
import type { Chunk, GenerateOptions, Input } from "./text/generation.ts";
import { inRange } from "./text/options.ts";

export type Open = (
  input: Input,
  options: StreamOptions,
) => Promise<{ promptTokens: number; chunks: AsyncIterable<Chunk> }>;

export interface CommonRequest extends Omit<GenerateOptions, "response_format"> {
  n?: number | null;
  max_completion_tokens?: number | null;
  stream?: boolean | null;
  stream_options?: { include_usage?: boolean | null } | null;
  /** WebLLM's form, with the schema as a string, works too. */
  response_format?: GenerateOptions["response_format"] | { type: "json_object"; schema: string };
  /** WebLLM's way to set a variable of the template. */
  extra_body?: { enable_thinking?: boolean | null } | null;
  /** Only a label: the loaded model answers. */
  model?: string | null;
  user?: string | null;
  metadata?: Record<string, string> | null;
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  /** WebLLM's timings. Prompt tokens that were cached count as read. */
  extra: Record<
    | "e2e_latency_s"
    | "time_to_first_token_s"
    | "time_per_output_token_s"
    | "prefill_tokens_per_s"
    | "decode_tokens_per_s",
    number
  >;
}

const MAX_CHOICES = 128;
/** No value of these changes the reply. */
const LABELS = /^(model|user|metadata|safety_identifier|service_tier|prediction|prompt_cache_(key|options|retention))$/;
/** Parameters that are not supported, with the JSON of the value at which each changes nothing. */
const NEUTRAL: Record<string, string> = {
  store: "false",
  modalities: '["text"]',
  verbosity: '"medium"',
  echo: "false",
  best_of: "1",
  suffix: '""',
};

export class Choices {
  readonly #started = performance.now();
  #firstToken = this.#started;
  #promptTokens = 0;
  #tokens = 0;

  /** Bad input fails here. The result gives each chunk with the index of its choice. */
  async start(open: Open, input: Input, parameters: CommonRequest, signal?: AbortSignal) {
    const n = parameters.n ?? 1;
    if (!inRange(Number.isInteger, 1, MAX_CHOICES)(n)) throw new KilnError(`n must be from 1 to ${MAX_CHOICES}.`);
    const options = { ...generateOptions(parameters), signal };
    const first = await open(input, options);
    this.#promptTokens = first.promptTokens;
    return this.#run(
      n,
      async (index) => (index ? await open(input, { ...options, seed: laterSeed(options.seed, index) }) : first).chunks,
    );
  }

  usage(): Usage {
    const now = performance.now();
    const [waited, decoded] = [(this.#firstToken - this.#started) / 1000, (now - this.#firstToken) / 1000];
    const later = Math.max(this.#tokens - 1, 0);
    return {
      prompt_tokens: this.#promptTokens,
      completion_tokens: this.#tokens,
      total_tokens: this.#promptTokens + this.#tokens,
      extra: {
        e2e_latency_s: waited + decoded,
        time_to_first_token_s: waited,
        time_per_output_token_s: later && decoded / later,
        prefill_tokens_per_s: waited && this.#promptTokens / waited,
        decode_tokens_per_s: decoded && later / decoded,
      },
    };
  }

  async *#run(n: number, open: (index: number) => Promise<AsyncIterable<Chunk>>): AsyncGenerator<[number, Chunk]> {
    for (let index = 0; index < n; index++) {
      for await (const chunk of await open(index)) {
        const interrupted = chunk.finish_reason === "abort";
        if (!interrupted && this.#tokens++ === 0) this.#firstToken = performance.now();
        yield [index, chunk];
        if (interrupted) return;
      }
    }
  }
}

/** Counting on from the seed would repeat the choices of the next seed. */
function laterSeed(seed: GenerateOptions["seed"], index: number): number | null {
  return seed == null ? null : Number(BigInt.asUintN(53, BigInt(seed) + BigInt(index) * 0x9e3779b97f4a7c15n));
}

/** Whatever is left that generation does not know, it refuses by name. */
function generateOptions(parameters: CommonRequest): GenerateOptions {
  const { n: _, stream, stream_options: __, max_completion_tokens, response_format, extra_body, ...rest } = parameters;
  if (typeof (stream ?? false) !== "boolean") throw new KilnError("stream must be true or false.");
  const { enable_thinking, ...extras } = extra_body ?? {};
  const given = Object.entries({ ...extras, ...rest }).filter(([name, value]) => {
    if (value == null || LABELS.test(name)) return false;
    if (!Object.hasOwn(NEUTRAL, name)) return true;
    if (JSON.stringify(value) !== NEUTRAL[name]) throw new KilnError(`${name} can only be ${NEUTRAL[name]}.`);
    return false;
  });
  const options: GenerateOptions = Object.fromEntries(given);
  options.max_tokens ??= max_completion_tokens;
  if ((max_completion_tokens ?? options.max_tokens) !== options.max_tokens) {
    throw new KilnError("max_tokens and max_completion_tokens differ. Give one of them.");
  }
  if (enable_thinking != null) options.chat_template_kwargs = { enable_thinking, ...options.chat_template_kwargs };
  return { ...options, response_format: responseFormat(response_format) };
}

function responseFormat(given: CommonRequest["response_format"]): GenerateOptions["response_format"] {
  const { schema, ...rest } = Object(given);
  if (rest.type !== "json_object" || typeof schema !== "string") return given;
  try {
    return { ...rest, type: "json_schema", json_schema: { schema: JSON.parse(schema) } };
  } catch (cause) {
    throw new KilnError(`response_format.schema is not JSON: ${messageOf(cause)}`, { cause });
  }
}

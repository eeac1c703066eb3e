/** A model that `kilnlm serve` runs. */

import type { Listing } from "../common/listings.ts";
import type { Piece, Turn } from "./reply.ts";
import { type Options, openSettings, settings } from "./settings.ts";

/** While the server finds the chat too long, asks again without a quarter of what is left. */
export async function* askServer(
  { name, api }: Listing,
  messages: Turn[],
  options: Options,
  signal: AbortSignal,
): AsyncGenerator<Piece> {
  const system = messages.filter(({ role }) => role === "system");
  const turns = messages.slice(system.length);
  for (let dropped = 0; ; dropped += 2 * Math.ceil((turns.length - dropped) / 8)) {
    const request = { model: name, messages: [...system, ...turns.slice(dropped)], ...options };
    const response = await fetch(`${api}chat/completions`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(settings.key && { Authorization: `Bearer ${settings.key}` }) },
      body: JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } }),
      signal,
    }).catch(() => Promise.reject(new Error("The server cannot be reached.")));
    if (response.ok && response.body) {
      yield { dropped };
      return yield* pieces(response.body);
    }
    const { error } = await response.json().catch(() => ({}));
    if (response.status === 401) {
      openSettings("key");
      throw new Error(settings.key ? "The server refused this API key." : "The server needs an API key.");
    }
    const tooLong = error?.code === "context_length_exceeded" || response.status === 413;
    if (!tooLong || dropped + 1 >= turns.length) {
      throw new Error(error?.message ?? `The server answered ${response.status}.`);
    }
  }
}

async function* pieces(body: ReadableStream<Uint8Array<ArrayBuffer>>): AsyncGenerator<Piece> {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({ value: undefined }));
    if (value === undefined) throw new Error("The connection broke before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const { error, choices, usage } = JSON.parse(line.slice(5));
      if (error) throw new Error(error.message);
      yield { text: choices[0]?.delta.content, finish: choices[0]?.finish_reason, tokens: usage?.completion_tokens };
    }
  }
}

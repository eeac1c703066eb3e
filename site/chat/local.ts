/** A model that runs in this tab. */

import type { Model } from "../kilnlm.js";
import type { Piece, Turn } from "./reply.ts";
import type { Options } from "./settings.ts";

/** The share of the context that is kept free for the reply. */
const REPLY_SHARE = 1 / 4;

export async function* askLocally(
  model: Model,
  messages: Turn[],
  options: Options,
  signal: AbortSignal,
): AsyncGenerator<Piece> {
  const context = model.info.context_length;
  const room = context - Math.min(Math.ceil(context * REPLY_SHARE), options.max_tokens ?? context);
  const kept = await model.template.fit(messages, room);
  const prompt = await model.template.encode(kept);
  yield { dropped: messages.length - kept.length };
  let tokens = 0;
  for await (const { text, token_ids, finish_reason } of model.generate(prompt, { ...options, signal })) {
    tokens += token_ids.length;
    yield { text, tokens, finish: finish_reason };
  }
}

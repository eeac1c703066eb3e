/** Streams one answer into a chat. */

import { announce, messageOf } from "../common/dom.ts";
import { keepForOffline } from "../common/offline.ts";
import type { Chat, Exchange } from "./chats.ts";
import { askLocally } from "./local.ts";
import { chosenModel, loadModel, showModel, unload } from "./picker.ts";
import { askServer } from "./server.ts";
import { samplingOptions, settings } from "./settings.ts";
import type { ExchangeView } from "./transcript.ts";

const SAVE_MILLISECONDS = 1000;

export interface Turn {
  role: "system" | "user" | "assistant";
  content: string;
}

export interface Piece {
  /** How many of the oldest messages the model was not given. */
  dropped?: number;
  text?: string;
  /** Of the reply so far. */
  tokens?: number;
  finish?: string | null;
}

/** Answers the chat's last question. An earlier answer to it stays until there is a new one. */
export async function reply(chat: Chat, view: ExchangeView, signal: AbortSignal): Promise<void> {
  const [{ exchange }, model, options, messages] = [view, chosenModel(), samplingOptions(), messagesOf(chat)];
  const notes: string[] = [];
  let [first, saved, count, cutShort] = [0, 0, 0, false];
  exchange.error = undefined;
  view.start();
  try {
    const pieces = model.api
      ? askServer(model, messages, options, signal)
      : askLocally(await loadModel(signal), messages, options, signal);
    for await (const { dropped, text, tokens, finish } of pieces) {
      if (dropped) notes.push(`The context is full, so the model did not see the ${dropped} oldest messages.`);
      count = tokens ?? count;
      cutShort ||= finish === "length";
      if (!text) continue;
      const now = performance.now();
      if (!first) {
        first = now;
        Object.assign(exchange, { answer: "", model: model.name, speed: undefined });
        showModel();
        keepForOffline();
      }
      exchange.answer += text;
      exchange.note = notes[0];
      // The first token's time is mostly the prompt's, so the rate leaves it out.
      if (count > 1 && now > first) exchange.speed = speed(count - 1, now - first);
      view.append(text);
      if (now - saved < SAVE_MILLISECONDS) continue;
      saved = now;
      chat.save();
    }
    if (first && count > 1 && model.api) exchange.speed = speed(count - 1, performance.now() - first);
    const limit = count === options.max_tokens ? "the limit in Settings" : "the end of the context";
    if (cutShort) notes.push(`The reply reached ${limit}.`);
    if (!first) exchange.error = "The model said nothing.";
  } catch (error) {
    if (signal.aborted) notes.push("Stopped.");
    else exchange.error = messageOf(error);
    // Its worker may have died, so the next message loads the model afresh.
    if (exchange.error && (error as Error).name !== "ContextLengthError") await unload();
  }
  if (first || !exchange.answer) exchange.note = notes.join(" ");
  chat.save();
  await view.finish();
  announce(`${first ? view.spoken : ""} ${notes.join(" ")}`);
}

/** An earlier question that got no answer is left out, since many templates want the roles to alternate. */
function messagesOf({ exchanges }: Chat): Turn[] {
  const turns = ({ question, answer }: Exchange): Turn[] => [
    { role: "user", content: question },
    { role: "assistant", content: answer },
  ];
  const kept = exchanges.filter((exchange) => exchange.answer || exchange === exchanges.at(-1));
  const system: Turn[] = settings.system ? [{ role: "system", content: settings.system }] : [];
  return [...system, ...kept.flatMap(turns).slice(0, -1)];
}

function speed(tokens: number, milliseconds: number): string {
  const rate = (1000 * tokens) / milliseconds;
  return `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`;
}

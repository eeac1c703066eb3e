/** `model.template`: the chat template, asked from the thread that has no tokenizer. */

import type { ChatTemplate, Message, Tools, Variables } from "./text/template.ts";

export type TemplateMethod = "encode" | "render" | "fit" | "prefix" | "suffix";
export type TemplateTraits = Pick<ChatTemplate, "family" | "takesSystem" | "takesTools">;

export interface ModelTemplate extends TemplateTraits {
  /** The token ids of the prompt that asks for the assistant's next turn. */
  encode(messages: readonly Message[], tools?: Tools, variables?: Variables): Promise<number[]>;
  /** That prompt as text. */
  render(messages: readonly Message[], tools?: Tools, variables?: Variables): Promise<string>;
  /** The system messages and the latest turns whose prompt has at most `room` tokens. */
  fit<M extends Message>(messages: readonly M[], room: number, tools?: Tools, variables?: Variables): Promise<M[]>;
  /** What the template writes before a message's content. `after` is the role before it, if there is one. */
  prefix(role: string, after?: string | null): Promise<string>;
  suffix(role: string, after?: string | null): Promise<string>;
}

export function modelTemplate(
  traits: TemplateTraits,
  ask: (method: TemplateMethod, args: unknown[]) => Promise<unknown>,
): ModelTemplate {
  const methods = (["encode", "render", "fit", "prefix", "suffix"] as const).map((method) => [
    method,
    (...args: unknown[]) => ask(method, args),
  ]);
  return { ...traits, ...Object.fromEntries(methods) };
}

/** Turns chat messages into a prompt through the model's own Jinja template. */

import { Template } from "@huggingface/jinja";
import { KilnError } from "../errors.ts";
import type { Tokenizer } from "./tokenizer.ts";

export interface Message {
  role: string;
  content: string;
}

// Templates build control tokens out of the role, and drop or mislabel roles that they do not know.
const ROLES = ["system", "user", "assistant"];

export class ChatTemplate {
  readonly #template: Template;
  readonly #specialTokens: Record<string, string>;
  readonly #tokenizer: Tokenizer;

  constructor(source: string, specialTokens: Record<string, string>, tokenizer: Tokenizer) {
    try {
      // Python's Jinja reads every kind of line end in a template as "\n".
      this.#template = new Template(source.replace(/\r\n?/g, "\n"));
    } catch (cause) {
      throw new KilnError(`The model's chat template is not valid: ${cause}`, { cause });
    }
    this.#specialTokens = specialTokens;
    this.#tokenizer = tokenizer;
  }

  /** The prompt as text, up to where the assistant's reply starts. */
  render(messages: readonly Message[]): string {
    return this.#render(checkMessages(messages));
  }

  /** The prompt's token ids. Text in a message never becomes a control token. */
  encode(messages: readonly Message[]): number[] {
    const escaped = checkMessages(messages).map((turn) => ({ ...turn, content: this.#tokenizer.escape(turn.content) }));
    return this.#tokenizer.encodeEscaped(this.#render(escaped));
  }

  #render(messages: Message[]): string {
    const request = { messages, add_generation_prompt: true, tools: null, documents: null };
    try {
      return this.#template.render({ ...this.#specialTokens, ...request });
    } catch (cause) {
      throw new KilnError(`The chat template refused these messages: ${(cause as Error).message}`, { cause });
    }
  }
}

function checkMessages(messages: unknown): Message[] {
  if (!Array.isArray(messages) || messages.length === 0) {
    throw new KilnError("messages must be a list of at least one message.");
  }
  return Array.from(messages, (message, index) => {
    const { role, content, ...others } = message ?? {};
    if (!ROLES.includes(role)) throw new KilnError(`messages[${index}] must have a role, one of ${ROLES.join(", ")}.`);
    if (typeof content !== "string") throw new KilnError(`messages[${index}] must have a string as its content.`);
    const extra = Object.keys(others).find((key) => others[key] !== undefined && others[key] !== null);
    if (extra) throw new KilnError(`messages[${index}] has '${extra}', but a message takes only role and content.`);
    return { role, content };
  });
}

/** Learns what a chat template does by rendering made-up conversations. */

import { KilnError } from "../errors.ts";
import { type Call, ROLES, type Turn } from "./messages.ts";

// The first whose texts are all in the template's source.
const FAMILIES = {
  chatml: ["<|im_start|>"],
  llama3: ["<|start_header_id|>"],
  gemma: ["<start_of_turn>"],
  llama2: ["<<SYS>>"],
  mistral: ["[INST]"],
  phi3: ["<|assistant|>", "<|end|>"],
  zephyr: ["<|assistant|>"],
};
// No template holds these. Mistral's want an id of nine characters.
export const WORD = "Zqx";
const OTHER_WORD = "Zqy";
const CALL_ID = "aaaaaaaaa";
// What must come before a role in a conversation.
const LEADS: Record<string, string[]> = { assistant: ["user"], tool: ["user", "assistant"] };

export function familyOf(source: string): string {
  return Object.entries(FAMILIES).find(([, texts]) => texts.every((text) => source.includes(text)))?.[0] ?? "other";
}

export function tools(name = "a"): object[] {
  return [{ type: "function", function: { name, description: "a", parameters: { type: "object", properties: {} } } }];
}

/** Whether WORD gets into the prompt. */
export function shows(render: () => string): boolean {
  try {
    return render().includes(WORD);
  } catch {
    return false;
  }
}

/** A conversation with WORD in its last message but one, and OTHER_WORD in the last. */
export function sample(roles: string[]): Turn[] {
  return roles.map((role, index) => {
    const content = [OTHER_WORD, WORD][roles.length - 1 - index] ?? "a";
    if (role === "assistant" && roles[index + 1] === "tool") return { role, content: "", tool_calls: [call(content)] };
    return { role, content, tool_call_id: role === "tool" ? CALL_ID : undefined };
  });
}

/** The message's shape, without anything that its sender chose. */
export function outline({ role, tool_calls, ...texts }: Turn): Turn {
  const fields = Object.fromEntries(Object.entries(texts).map(([key, text]) => [key, text && CALL_ID]));
  return { content: "", ...fields, role, ...(tool_calls && { tool_calls: tool_calls.map(() => call("a")) }) };
}

/** The roles of a short conversation that ends with these two. */
export function lead(after: string | null, role: string): string[] {
  const roles = after === null ? [role] : [after, role];
  if (!roles.every((name) => ROLES.includes(name))) throw new KilnError(`A role must be one of ${ROLES.join(", ")}.`);
  return (LEADS[after ?? ""] ?? []).concat(roles).map((name) => (name === "developer" ? "system" : name));
}

/** The text between the last two messages, cut where the earlier one ends. */
export function seam(render: (turns: Turn[]) => string, pieces: (text: string) => string[], roles: string[]) {
  const messages = sample(roles);
  const earlier = messages.slice(0, -1);
  // Some templates write a system message only with a user's after it, and treat a last reply apart.
  if (/system|assistant/.test(String(roles.at(-1)))) messages.push({ role: "user", content: "a" });
  const [before = "", found] = render(messages).split(OTHER_WORD);
  const gap = earlier.length ? before.split(WORD)[1] : before;
  if (found === undefined || gap === undefined) {
    throw new KilnError(`The chat template has no place for the roles ${roles.join(", ")}.`);
  }
  const ending = pieces((earlier.length && render(earlier).split(WORD)[1]) || "");
  const opening = pieces(gap);
  const cut = [...opening, null].findIndex((piece, index) => piece !== ending[index]);
  return { closing: opening.splice(0, cut).join(""), opening: opening.join("") };
}

function call(text: string): Call {
  return { id: CALL_ID, type: "function", function: { name: "a", arguments: { a: text } } };
}

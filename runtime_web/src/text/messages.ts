/** Checks OpenAI's messages, and puts them in the form that chat templates are written for. */

import { KilnError } from "../errors.ts";

export interface Message {
  role: string;
  content?: string | readonly { type: "text"; text: string }[] | null;
  name?: string | null;
  tool_calls?:
    | readonly { id?: string; type?: string; function: { name: string; arguments?: string | object } }[]
    | null;
  tool_call_id?: string | null;
  reasoning_content?: string | null;
}

export interface Call {
  id?: string;
  type: "function";
  function: { name: string; arguments: object };
}

/** A message that has been checked. */
export interface Turn extends Message {
  content: string;
  tool_calls?: Call[];
}

// Templates build control tokens out of the role, and drop or mislabel roles that they do not know.
export const ROLES = ["system", "developer", "user", "assistant", "tool"];
export const MAX_MESSAGES = 4096;
const MAX_DEPTH = 64;
const TEXT_FIELDS = ["name", "tool_call_id", "reasoning_content"];
// OpenAI's clients add these to a reply, which programs then send back whole.
const ECHOED_FIELDS = ["annotations", "parsed"];

/** Each content becomes a string, each call's arguments an object, and the developer's role the system's. */
export function checkMessages(messages: unknown, most = MAX_MESSAGES): Turn[] {
  if (!Array.isArray(messages) || messages.length === 0) {
    throw new KilnError("messages must be a list of at least one message.");
  }
  if (messages.length > most) throw new KilnError(`There are ${messages.length} messages, and the limit is ${most}.`);
  return Array.from(messages, (message, index) => {
    const where = `messages[${index}]`;
    const { role, content, ...others } = message ?? {};
    if (!ROLES.includes(role)) throw new KilnError(`${where} must have a role, one of ${ROLES.join(", ")}.`);
    const text = textOf(content ?? (role === "assistant" ? "" : null), where);
    const turn: Turn = { role: role === "developer" ? "system" : role, content: text };
    for (const [key, value] of Object.entries(others)) {
      if (value === null || value === undefined || ECHOED_FIELDS.includes(key)) continue;
      if (TEXT_FIELDS.includes(key) && typeof value === "string") {
        Object.assign(turn, { [key]: value });
      } else if (key === "tool_calls" && role === "assistant" && Array.isArray(value)) {
        // Templates take the key itself to mean that there is a call.
        if (value.length) turn[key] = Array.from(value, (call, at) => checkCall(call, `${where}.${key}[${at}]`));
      } else {
        throw new KilnError(`${where} has '${key}', which is unknown for its role or of the wrong type.`);
      }
    }
    return turn;
  });
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === "[object Object]";
}

/** A copy of a JSON value with each string and key changed. Nothing but JSON gets through to a template. */
export function mapStrings<T>(value: T, change: (text: string) => string, where: string, depth = 0): T {
  if (depth > MAX_DEPTH) throw new KilnError(`${where} is nested more than ${MAX_DEPTH} deep.`);
  const inner = (item: unknown) => mapStrings(item, change, where, depth + 1);
  if (typeof value === "string") return change(value) as T;
  if (Array.isArray(value)) return Array.from(value, inner) as T;
  if (isObject(value)) {
    const entries = Object.entries(value).filter(([, item]) => item !== undefined);
    return Object.fromEntries(entries.map(([key, item]) => [change(key), inner(item)])) as T;
  }
  if (value === null || typeof value === "boolean" || Number.isFinite(value)) return value;
  throw new KilnError(`${where} must hold only JSON values.`);
}

/** Each system message from `start` on joins the next user turn, or else the end of the conversation. */
export function joinSystem(messages: Turn[], start: number): Turn[] {
  const joined = messages.slice(0, start);
  const waiting: string[] = [];
  for (const turn of messages.slice(start)) {
    if (turn.role === "user") joined.push({ ...turn, content: [...waiting.splice(0), turn.content].join("\n\n") });
    else if (turn.role !== "system") joined.push(turn);
    else if (turn.content) waiting.push(turn.content);
  }
  if (waiting.length || !joined.length) {
    const last = joined.at(-1)?.role === "user" ? joined.splice(-1).map((turn) => turn.content) : [];
    joined.push({ role: "user", content: [...last, ...waiting].join("\n\n") });
  }
  return joined;
}

function textOf(content: unknown, where: string): string {
  if (typeof content === "string") return content;
  if (Array.isArray(content) && content.every((part) => part?.type === "text" && typeof part.text === "string")) {
    return content.map((part) => part.text).join("");
  }
  throw new KilnError(`${where} must have a string or a list of text parts as its content.`);
}

function checkCall(call: { id?: unknown; function?: Record<string, unknown> } | null, where: string): Call {
  const id = call?.id ?? undefined;
  let { name, arguments: given } = call?.function ?? {};
  if (typeof name !== "string") throw new KilnError(`${where} must have a function with a name.`);
  if (id !== undefined && typeof id !== "string") throw new KilnError(`${where}.id must be a string.`);
  given ??= "";
  try {
    if (typeof given === "string") given = JSON.parse(given || "{}");
  } catch {
    // It is still a string, and so is refused.
  }
  if (!isObject(given)) throw new KilnError(`${where} must have a JSON object as its arguments.`);
  return { id, type: "function", function: { name, arguments: mapStrings(given, String, where) } };
}

/** Tells a model of its tools and of earlier calls: through its own template if that can, and else as plain text. */

import type { Turn } from "../text/messages.ts";
import type { ChatTemplate } from "../text/template.ts";
import { type CallFormat, HERMES, LLAMA, MISTRAL, MISTRAL_SPACED } from "./calls.ts";
import type { Tool } from "./shape.ts";

const instructions = (listed: string) => `You can call these functions:
${listed}

To call one, reply with its name and arguments in this form:
<tool_call>
{"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}
</tool_call>`;
// Without this, SmolLM2 repeats the result or the call.
const AFTER_RESULTS = "Use this result to answer my question in your own words.";
const PROBE_TOOLS: Tool[] = [{ type: "function", function: { name: "f", description: "TOOL_PROBE" } }];
const PROBE = [
  { role: "user", content: "a" },
  { role: "assistant", tool_calls: [{ id: "000000000", function: { name: "f", arguments: {} } }] },
  { role: "tool", tool_call_id: "000000000", content: "RESULT_PROBE" },
];

/** How the template writes a call, if in a known way, and if it can list these tools: Hermes's fails on a null. */
export function nativeFormat(template: ChatTemplate, tools: Tool[]): CallFormat | undefined {
  const offered = tools.length > 0;
  let text: string;
  try {
    text = template.render(PROBE, offered ? [...completeTools(PROBE_TOOLS), ...tools] : null);
  } catch {
    return;
  }
  if (!text.includes("RESULT_PROBE") || (offered && !text.includes("TOOL_PROBE"))) return;
  return [HERMES, MISTRAL, MISTRAL_SPACED, LLAMA].find((form: CallFormat) =>
    text.includes(`${form.bare ? "" : form.marker + form.lead}{"name": "f", "${form.key}": {}`),
  );
}

/** Hermes's template fails on a tool that leaves out what OpenAI lets it. */
export function completeTools(tools: Tool[]): Tool[] {
  return tools.map(({ type, function: { strict: _, ...given } }) => {
    const { description = "", parameters = { type: "object" } } = given;
    const completed = { ...parameters, properties: parameters.properties ?? {} };
    return { type, function: { ...given, description, parameters: completed } };
  });
}

/** Mistral's templates take only ids of nine letters and digits. Others get a number, the same on every turn. */
export function withShortIds(turns: Turn[]): Turn[] {
  const numbers = new Map<string, string>();
  const short = (id = "") => {
    if (/^[A-Za-z0-9]{9}$/.test(id)) return id;
    if (!numbers.has(id)) numbers.set(id, `call${String(numbers.size).padStart(5, "0")}`);
    return numbers.get(id);
  };
  return turns.map((turn) => {
    if (turn.tool_calls)
      return { ...turn, tool_calls: turn.tool_calls.map((call) => ({ ...call, id: short(call.id) })) };
    return turn.role === "tool" ? { ...turn, tool_call_id: short(turn.tool_call_id ?? "") } : turn;
  });
}

/** The conversation in the roles that every template has, with calls as Hermes writes them. */
export function asPlainText(turns: Turn[], tools: Tool[]): Turn[] {
  const plain: { role: string; parts: string[] }[] = [];
  for (const [index, { role, content, tool_calls = [] }] of turns.entries()) {
    const calls = tool_calls.map((call) => HERMES.marker + HERMES.lead + json(call.function) + HERMES.close);
    const parts = role === "tool" ? [`Function result: ${content}`] : [content, ...calls].filter(Boolean);
    if (role === "tool" && (turns[index + 1]?.role ?? "assistant") === "assistant") parts.push(AFTER_RESULTS);
    // Some templates insist that the user and the assistant take turns.
    if (/user|tool/.test(role) && turns[index - 1]?.role === "tool") plain.at(-1)?.parts.push(...parts);
    else plain.push({ role: role === "tool" ? "user" : role, parts });
  }
  if (tools.length > 0) {
    if (plain[0]?.role !== "system") plain.unshift({ role: "system", parts: [] });
    const listed = tools.map((tool) => json(tool.function)).join("\n");
    plain[0]?.parts.push((plain[0].parts.length ? "\n" : "") + instructions(listed));
  }
  return plain.map(({ role, parts }) => ({ role, content: parts.join("\n") }));
}

/** With a space after each comma and colon, as models have seen it from Python. */
function json(value: object): string {
  return JSON.stringify(value, null, 1).replace(/(,?)\n */g, (_, comma) => comma && ", ");
}

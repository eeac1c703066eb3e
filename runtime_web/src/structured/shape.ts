/** Checks `response_format` and the options for tools, and says what a reply may be. */

import { KilnError } from "../errors.ts";
import { isObject } from "../text/messages.ts";
import type { Keywords } from "./schema.ts";
import { plainCopy } from "./values.ts";

export interface Tool {
  type: "function";
  function: { name: string; description?: string; parameters?: Record<string, unknown>; strict?: boolean | null };
}

export type ResponseFormat =
  | { type: "text" | "json_object" }
  | {
      type: "json_schema";
      json_schema: { name?: string; description?: string; schema: Record<string, unknown>; strict?: boolean | null };
    };

export interface StructuredOptions {
  response_format?: ResponseFormat | null;
  tools?: readonly Tool[] | null;
  tool_choice?: "none" | "auto" | "required" | { type: "function"; function: { name: string } } | null;
  parallel_tool_calls?: boolean | null;
}

export interface Shape {
  /** What the prompt tells the model of. */
  tools: Tool[];
  /** The tools that may be called, each with the schema that its arguments are held to. */
  arguments: Map<string, Keywords>;
  mustCall: boolean;
  singleCall: boolean;
  /** What a reply that is not a call is held to. */
  answer?: Keywords;
  needsGrammar: boolean;
  mayBeProse: boolean;
}

const MAX_TOOLS = 128;
const ANY_OBJECT = { type: "object" };

export function readShape(options: StructuredOptions): Shape {
  const answer = readAnswer(options.response_format);
  const choice = options.tool_choice ?? "auto";
  const tools = readTools(options.tools ?? []).filter(() => choice !== "none");
  checkFlag(options.parallel_tool_calls, "parallel_tool_calls");
  let functions = tools.map((tool) => tool.function);
  const named = choice !== "none" && choice !== "auto" && choice !== "required";
  if (named) {
    if (!isObject(choice)) fail("tool_choice must be none, auto, required or an object that names a function.");
    const { name } = functionOf(choice, "tool_choice", ["name"]);
    functions = functions.filter((one) => one.name === name);
    if (functions.length === 0) fail(`tool_choice names '${name}', which is not among the tools.`);
  } else if (choice === "required" && tools.length === 0) {
    fail("tool_choice is required, but there are no tools.");
  }
  const mustCall = named || choice === "required";
  return {
    tools,
    arguments: new Map(functions.map((one) => [one.name, mustCall || one.strict ? argumentsOf(one) : ANY_OBJECT])),
    mustCall,
    singleCall: named || options.parallel_tool_calls === false,
    answer,
    needsGrammar: mustCall || Boolean(answer) || functions.some((one) => one.strict),
    mayBeProse: !mustCall && !answer,
  };
}

function readAnswer(form: unknown): Keywords | undefined {
  if (form === undefined || form === null) return;
  const kind = isObject(form) && form.type;
  if (kind !== "text" && kind !== "json_object" && kind !== "json_schema") {
    fail("response_format must be an object whose type is text, json_object or json_schema.");
  }
  const { json_schema } = fields(form, "response_format", kind === "json_schema" ? ["type", kind] : ["type"]);
  if (kind !== "json_schema") return kind === "json_object" ? ANY_OBJECT : undefined;
  const where = "response_format.json_schema";
  const { schema } = fields(json_schema, where, ["name", "description", "schema", "strict"]);
  if (!isObject(schema)) fail(`${where}.schema must be an object.`);
  return plainCopy(schema, "The schema of response_format");
}

function readTools(tools: unknown): Tool[] {
  if (!Array.isArray(tools) || tools.length > MAX_TOOLS) fail(`tools must be a list of at most ${MAX_TOOLS} tools.`);
  const names = new Set();
  return Array.from(tools, (tool, index) => {
    const where = `tools[${index}]`;
    const given = functionOf(plainCopy(tool ?? null, where), where, ["name", "description", "parameters", "strict"]);
    const { name, description = "", parameters = {}, strict } = given;
    checkFlag(strict, `${where}.function.strict`);
    if (typeof description !== "string") fail(`${where}.function.description must be a string.`);
    if (!isObject(parameters) || ("type" in parameters && parameters.type !== "object")) {
      fail(`${where}.function.parameters must be the schema of an object.`);
    }
    if (names.has(name)) fail(`Two tools are named '${name}'.`);
    names.add(name);
    return { type: "function", function: given };
  });
}

function argumentsOf({ parameters = { properties: {} } }: Tool["function"]): Keywords {
  const { properties, required }: Keywords = parameters;
  const takesNone = isObject(properties) && Object.keys(properties).length === 0 && !required?.length;
  return { ...ANY_OBJECT, ...(takesNone && { additionalProperties: false }), ...parameters };
}

function functionOf(value: unknown, where: string, allowed: string[]): Tool["function"] {
  if (!isObject(value) || value.type !== "function") fail(`${where} must be an object whose type is function.`);
  const given = fields(fields(value, where, ["type", "function"]).function, `${where}.function`, allowed);
  // Templates write the name into JSON as it is.
  if (typeof given.name !== "string" || !/^[\w.-]{1,128}$/.test(given.name)) {
    fail(`${where}.function.name must be 1 to 128 letters, digits, '_', '-' or '.'.`);
  }
  return given as Tool["function"];
}

/** The members of an object that are not null. */
function fields(value: unknown, where: string, allowed: string[]): Record<string, unknown> {
  if (!isObject(value)) fail(`${where} must be an object.`);
  const given = Object.entries(value).filter(([, member]) => member !== null && member !== undefined);
  for (const [name] of given) {
    if (!allowed.includes(name)) fail(`${where} has '${name.slice(0, 30)}', but takes only ${allowed.join(", ")}.`);
  }
  return Object.fromEntries(given);
}

function checkFlag(value: unknown, where: string): void {
  if (typeof (value ?? false) !== "boolean") fail(`${where} must be true or false.`);
}

function fail(message: string): never {
  throw new KilnError(message);
}

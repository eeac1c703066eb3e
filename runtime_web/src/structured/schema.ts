/** Checks a JSON Schema, and answers questions about its parts. */

import { KilnError, messageOf } from "../errors.ts";

/** The keywords that restrict a value and that can be enforced. Most others only annotate. */
export interface Keywords {
  $ref?: string;
  anyOf?: Schema[];
  oneOf?: Schema[];
  allOf?: Schema[];
  const?: unknown;
  enum?: unknown[];
  type?: string | string[];
  properties?: Record<string, Schema>;
  required?: string[];
  additionalProperties?: Schema;
  prefixItems?: Schema[];
  /** Before 2020, it could be a list. */
  items?: Schema | Schema[];
  additionalItems?: Schema;
  minItems?: number;
  maxItems?: number;
  pattern?: string;
  format?: string;
  minLength?: number;
  maxLength?: number;
  minimum?: number;
  maximum?: number;
  exclusiveMinimum?: number | boolean;
  exclusiveMaximum?: number | boolean;
}

export type Schema = Keywords | boolean;

const MAX_CHARACTERS = 100_000;
const MAX_NESTING = 64;
const MAX_REFERENCES = 200;
const MAX_LEAST = 10_000;

const TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"];
const UNSUPPORTED =
  /^(not|if|then|else|(min|max)?[cC]ontains|uniqueItems|propertyNames|dependent(Required|Schemas)|dependencies|unevaluated(Items|Properties)|\$(dynamic|recursive)Ref|multipleOf|(pattern|min|max)Properties)$/;

type Check = (value: unknown) => boolean;
const isString: Check = (value) => typeof value === "string";
const isSchema: Check = (value) => typeof value === "boolean" || isObject(value);
const isCount: Check = (value) => Number.isInteger(value) && Number(value) >= 0;
const isBound: Check = (value) => typeof value === "number" || typeof value === "boolean";
const listOf = (check: Check) => (value: unknown) => Array.isArray(value) && value.every(check);

/** The values that each keyword takes, and the type that it is about. */
export const KEYWORDS: Record<keyof Keywords, [accepts: Check, about?: string]> = {
  $ref: [isString],
  anyOf: [listOf(isSchema)],
  oneOf: [listOf(isSchema)],
  allOf: [listOf(isSchema)],
  const: [() => true],
  enum: [Array.isArray],
  type: [(value) => [value].flat().every((name) => TYPES.includes(name as string))],
  properties: [(value) => isObject(value) && Object.values(value).every(isSchema), "object"],
  required: [listOf(isString), "object"],
  additionalProperties: [isSchema, "object"],
  prefixItems: [listOf(isSchema), "array"],
  items: [(value) => [value].flat().every(isSchema), "array"],
  additionalItems: [isSchema, "array"],
  minItems: [isCount, "array"],
  maxItems: [isCount, "array"],
  pattern: [isString, "string"],
  format: [isString, "string"],
  minLength: [isCount, "string"],
  maxLength: [isCount, "string"],
  minimum: [Number.isFinite, "number"],
  maximum: [Number.isFinite, "number"],
  exclusiveMinimum: [isBound, "number"],
  exclusiveMaximum: [isBound, "number"],
};

/** Why a schema cannot be enforced. Whoever knows which schema it is turns this into a `KilnError`. */
export class Unenforceable extends Error {}

export function refuse(reason: string): never {
  throw new Unenforceable(reason);
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** A copy of a JSON value that is within the limits of size and nesting. */
export function plainCopy<T>(value: T, where: string): T {
  const tooLong = () => new KilnError(`${where} is longer than ${MAX_CHARACTERS} characters.`);
  let level: unknown[] = [value];
  for (let depth = 0, count = 0; level.length > 0; depth++) {
    const nested = level.filter((item) => typeof item === "object" && item !== null);
    if (depth === MAX_NESTING && nested.length) throw new KilnError(`${where} is nested more than ${depth} deep.`);
    level = nested.flatMap((item) => {
      const members = Object.values(item);
      count += members.length;
      if (count > MAX_CHARACTERS) throw tooLong();
      return members;
    });
  }
  let text: string;
  try {
    text = JSON.stringify(value, (key, item) => {
      if (typeof item === "number" && !Number.isFinite(item)) throw new Error(`it holds ${item}`);
      if (!(key + (isString(item) ? item : "")).isWellFormed()) throw new Error("it holds a lone surrogate");
      return item;
    });
  } catch (cause) {
    throw new KilnError(`${where} is not JSON: ${messageOf(cause)}.`, { cause });
  }
  if (text.length > MAX_CHARACTERS) throw tooLong();
  return JSON.parse(text);
}

/** Checks every part of a schema, and gives the one that each `$ref` names. */
export function checkSchema(root: Keywords): Map<string, Schema> {
  const targets = new Map<string, Schema>();
  const nodes = new Set([root]);
  for (const node of nodes) {
    checkKeywords(node);
    const children = [Object.values(node.properties ?? {}), node.anyOf, node.oneOf, node.allOf, node.prefixItems];
    const all = [...children, node.items, node.additionalItems, node.additionalProperties].flat();
    if (node.$ref !== undefined) targets.set(node.$ref, resolve(root, node.$ref));
    for (const child of [...all, targets.get(node.$ref ?? "")]) if (isObject(child)) nodes.add(child);
  }
  if (targets.size > MAX_REFERENCES) refuse(`'$ref' names more than ${MAX_REFERENCES} places`);
  if (targets.size && [...nodes].slice(1).some((node) => "$id" in node)) {
    refuse("'$id' below the root changes what '$ref' means");
  }
  checkFinite(targets);
  return targets;
}

/** The keywords of a schema that restrict its values. */
export function keywordsOf(node: Keywords): (keyof Keywords)[] {
  return Object.keys(node).filter((name): name is keyof Keywords => Object.hasOwn(KEYWORDS, name));
}

/** The types that are written for a schema. If it names none, they are those that its keywords are about. */
export function typesOf(node: Keywords): string[] {
  const implied = keywordsOf(node).flatMap((name) => KEYWORDS[name][1] ?? []);
  return [...new Set([node.type ?? (implied.length ? implied : TYPES)].flat())];
}

function checkKeywords(node: Keywords): void {
  for (const [name, value] of Object.entries(node)) {
    if (UNSUPPORTED.test(name) && !(name === "uniqueItems" && value === false)) refuse(`'${name}' is not supported`);
  }
  for (const name of keywordsOf(node)) {
    if (!KEYWORDS[name][0](node[name])) refuse(`'${name}' has the wrong type`);
    if (/^min(Items|Length)/.test(name) && Number(node[name]) > MAX_LEAST) refuse(`'${name}' is over ${MAX_LEAST}`);
    if (/^(const|enum)/.test(name) && hasLongInteger(node[name])) refuse(`'${name}' holds an integer beyond 2^53`);
  }
}

function hasLongInteger(value: unknown): boolean {
  if (typeof value === "object") return Object.values(value ?? {}).some(hasLongInteger);
  return Number.isInteger(value) && !Number.isSafeInteger(value);
}

function resolve(root: Keywords, reference: string): Schema {
  const [start, ...steps] = reference.split("/");
  let target: unknown = start === "#" ? root : undefined;
  for (const step of steps) {
    const decoded = step.replace(/(%[\da-f]{2})+/gi, (bytes) => new URLSearchParams(`a=${bytes}`).get("a") ?? "");
    const key = decoded.replaceAll("~1", "/").replaceAll("~0", "~");
    target = Object.getOwnPropertyDescriptor(target ?? {}, key)?.value;
  }
  return isSchema(target)
    ? (target as Schema)
    : refuse(`'$ref' to ${reference.slice(0, 100)} names no place in this schema`);
}

/** A schema that must always hold itself would have the model write until the context is full. */
function checkFinite(targets: Map<string, Schema>): void {
  const endless = new Map(targets);
  const ends = (node: Schema | undefined): boolean => {
    if (typeof node !== "object") return true;
    const needs: Record<string, (Schema | undefined)[] | undefined> = {
      object: node.required?.map((name) => node.properties?.[name] ?? node.additionalProperties),
      array: node.minItems ? [...(node.prefixItems ?? []), node.items].flat().slice(0, node.minItems) : [],
    };
    return (
      !endless.has(node.$ref ?? "") &&
      [node.anyOf, node.oneOf, node.allOf].every((choice) => !choice?.length || choice.some(ends)) &&
      typesOf(node).some((type) => needs[type]?.every(ends) ?? true)
    );
  };
  for (let before = Infinity; endless.size < before; ) {
    before = endless.size;
    for (const [name, target] of endless) if (ends(target)) endless.delete(name);
  }
  for (const name of endless.keys()) refuse(`'$ref' to ${name.slice(0, 100)} recurs without end`);
}

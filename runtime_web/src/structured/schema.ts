/** Checks a JSON Schema, and answers questions about its parts. */

import { isObject } from "../text/messages.ts";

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

// Well past these, XGrammar runs out of stack, and does not recover.
const MAX_PARTS = 1000;
const MAX_REFERENCE_DEPTH = 250;
const LONGEST = { enum: 2000, pattern: 1000 };
const MAX_LEAST = 10_000;

const TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"];
const UNSUPPORTED =
  /^(not|if|then|else|(min|max)?[cC]ontains|uniqueItems|propertyNames|dependent(Required|Schemas)|dependencies|unevaluated(Items|Properties)|\$(dynamic|recursive)Ref|multipleOf|(pattern|min|max)Properties)$/;
/** The JSON of a value at which such a keyword restricts nothing. zod gives every record the second. */
const NEUTRAL: Record<string, string> = { uniqueItems: "false", propertyNames: '{"type":"string"}' };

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

/** Checks every part of a schema, and gives the one that each `$ref` names. */
export function checkSchema(root: Keywords): Map<string, Schema> {
  const targets = new Map<string, Schema>();
  const nodes = new Set([root]);
  let parts = 0;
  for (const node of nodes) {
    checkKeywords(node);
    const children = childrenOf(node);
    const unlisted = node.required?.filter((name) => !Object.hasOwn(node.properties ?? {}, name));
    parts += children.length + new Set(unlisted).size;
    if (parts > MAX_PARTS) refuse(`it has more than ${MAX_PARTS} parts`);
    if (node.$ref !== undefined) targets.set(node.$ref, resolve(root, node.$ref));
    for (const child of [...children, targets.get(node.$ref ?? "")]) if (isObject(child)) nodes.add(child);
  }
  if ([...targets.values()].reduce((sum, target) => sum + referenceDepth(target), 0) > MAX_REFERENCE_DEPTH) {
    refuse(`'$ref' may lead more than ${MAX_REFERENCE_DEPTH} deep`);
  }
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
    if (UNSUPPORTED.test(name) && JSON.stringify(value) !== NEUTRAL[name]) refuse(`'${name}' is not supported`);
  }
  for (const name of keywordsOf(node)) {
    if (!KEYWORDS[name][0](node[name])) refuse(`'${name}' has the wrong type`);
    if ((name === "enum" || name === "pattern") && Number(node[name]?.length) > LONGEST[name]) {
      refuse(`'${name}' is longer than ${LONGEST[name]}`);
    }
    if (/^min(Items|Length)/.test(name) && Number(node[name]) > MAX_LEAST) refuse(`'${name}' is over ${MAX_LEAST}`);
    if (/^(const|enum)/.test(name) && hasLongInteger(node[name])) refuse(`'${name}' holds an integer beyond 2^53`);
  }
}

function childrenOf(node: Keywords): Schema[] {
  const lists = [Object.values(node.properties ?? {}), node.anyOf, node.oneOf, node.allOf, node.prefixItems];
  const children = [...lists, node.items, node.additionalItems, node.additionalProperties].flat();
  return children.filter((child) => child !== undefined);
}

/** How many levels down a schema's deepest `$ref` lies, or 0. No chain of references is deeper than their sum. */
function referenceDepth(node: Schema): number {
  if (typeof node === "boolean") return 0;
  const below = Math.max(0, ...childrenOf(node).map(referenceDepth));
  return below || "$ref" in node ? below + 1 : 0;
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

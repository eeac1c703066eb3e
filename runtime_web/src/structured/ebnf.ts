/**
 * Writes the grammar of a JSON Schema, in XGrammar's EBNF.
 *
 * XGrammar's own converter lets through too much that is not valid: 1.5 for a `maximum` of 1, a raw quote for a
 * `pattern`'s dot, and anything at all for `allOf`.
 */

import { boundedNumber } from "./numbers.ts";
import { boundedString } from "./patterns.ts";
import { literal, QUOTE, type Rules } from "./rules.ts";
import { checkSchema, KEYWORDS, type Keywords, keywordsOf, refuse, type Schema, typesOf } from "./schema.ts";

const COMMA = '", "';
const LONGEST_SHARED_START = 64;

/** Adds the rules of one schema. */
export class SchemaWriter {
  readonly #targets: Map<string, Schema>;
  readonly #references = new Map<string, string>();
  /** A schema may be needed in several places, at each level of nesting. */
  readonly #written = new Map<Schema, Record<string, string>>();
  readonly root: string;

  constructor(
    private readonly rules: Rules,
    schema: Keywords,
  ) {
    this.#targets = checkSchema(schema);
    this.root = this.#value(schema);
  }

  /** `within` holds the types that an enclosing schema allows. */
  #value(schema: Schema, within?: string[]): string {
    const written = this.#written.get(schema) ?? {};
    this.#written.set(schema, written);
    written[`${within}`] ??= this.#write(schema, within);
    return `${written[`${within}`]}`;
  }

  #write(schema: Schema, within?: string[]): string {
    const node = schema === true ? {} : schema || refuse("a value is needed where the schema is false");
    const keywords = keywordsOf(node);
    if (keywords.length === 0 && !within) return "any";
    const types = node.type === undefined ? within : common([node.type].flat(), within);
    const whole = keywords.find((name) => name !== "type" && !KEYWORDS[name][1]);
    if (!whole) return this.#choice((types ?? typesOf(node)).map((type) => this.#typed(node, type)));
    const about = (name: keyof Keywords) => !types || types.includes(KEYWORDS[name][1] ?? "");
    const twin = (name: string) => `${whole} ${name}`.match(/const enum|enum const/);
    const rival = keywords.find(
      (name) => ![whole, "type"].includes(name) && !twin(name) && (name !== "format" || about(name)),
    );
    if (rival) refuse(`'${rival}' is not supported beside '${whole}'`);
    if (node.$ref !== undefined) return this.#reference(node.$ref, types);
    const values = valuesOf(node)?.filter((value) => common([typeOf(value)], types).includes(typeOf(value)));
    if (values) return this.#choice(values.map((value) => literal(JSON.stringify(value))));
    const branches = node.anyOf ?? node.oneOf ?? node.allOf ?? [];
    if (node.allOf && branches.length > 1) refuse("'allOf' is supported with only one schema");
    if (node.oneOf?.some((one, at) => branches.slice(0, at).some((other) => !this.#disjoint(one, other)))) {
      refuse("'oneOf' has schemas that may overlap; use 'anyOf'");
    }
    return this.#choice(branches.filter(Boolean).map((branch) => this.#value(branch, types)));
  }

  #choice(choices: string[]): string {
    if (choices.length === 0) refuse("no value fits the schema");
    const chosen = choices.length === 1 ? `${choices}` : this.rules.choice(choices);
    return /^\w+$/.test(chosen) ? chosen : this.rules.add(chosen);
  }

  #reference(reference: string, types?: string[]): string {
    const key = `${types} ${reference}`;
    const write = (name: string) => {
      this.#references.set(key, name);
      return this.#value(this.#targets.get(reference) ?? false, types);
    };
    return this.#references.get(key) ?? this.rules.define(write);
  }

  #typed(node: Keywords, type: string): string {
    if (!keywordsOf(node).some((name) => KEYWORDS[name][1] === type.replace("integer", "number"))) return type;
    if (type === "object") return this.#object(node);
    if (type === "array") return this.#array(node);
    return type === "string" ? boundedString(this.rules, node) : this.#choice(boundedNumber(node, type === "integer"));
  }

  /** Small models run on if they may invent properties, so they may only where the schema asks for it. */
  #object({ properties = {}, required = [], additionalProperties }: Keywords): string {
    const members = new Map(Object.entries(properties));
    const needed = new Set(required);
    const others = additionalProperties ?? (members.size === 0 || required.some((name) => !members.has(name)));
    for (const name of needed) if (!members.has(name)) members.set(name, others);
    const keys = [...members.keys()].map((name) => JSON.stringify(name).slice(1));
    const other = others && `${QUOTE} ${this.#otherKey(keys, 0)} ": " ${this.#value(others)}`;
    // From the last member back: the ways to go on with one of those so far, and whether the object may end instead.
    let next = other ? this.rules.add(`${other} (${COMMA} ${other})*`) : undefined;
    let optional = "?";
    for (const [name, schema] of [...members].reverse()) {
      if (schema === false && !needed.has(name)) continue;
      const key = literal(`${JSON.stringify(name)}: `);
      const member = `${key} ${this.#value(schema)} ${next ? `(${COMMA} ${next})${optional}` : ""}`;
      next = this.rules.add(next && !needed.has(name) ? `${member} | ${next}` : member);
      if (needed.has(name)) optional = "";
    }
    return `"{" ${next ? next + optional : ""} "}"`;
  }

  /** The rest of a key that is none of these, whose values have schemas of their own. */
  #otherKey(keys: string[], at: number): string {
    if (keys.length === 0) return "string_rest";
    const next = new Set(keys.map((key) => key[at]));
    const printable = Array.from({ length: 95 }, (_, code) => String.fromCharCode(32 + code));
    const plain = printable.filter((character) => !'"\\'.includes(character));
    const unused = plain
      .filter((character) => !next.has(character))
      .map((one) => `\\x${one.charCodeAt(0).toString(16)}`);
    const shared = plain.filter((character) => next.has(character) && at < LONGEST_SHARED_START);
    const onward = (character: string) =>
      this.#otherKey(
        keys.filter((key) => key[at] === character),
        at + 1,
      );
    return this.rules.add(
      [
        ...(unused.length ? [`[${unused.join("")}] string_rest`] : []),
        ...(next.has('"') ? [] : [QUOTE]),
        ...shared.map((character) => `${literal(character)} ${onward(character)}`),
      ].join(" | "),
    );
  }

  #array({ prefixItems = [], items = true, additionalItems = true, minItems = 0, maxItems }: Keywords): string {
    const [listed, others] = Array.isArray(items) ? [items, additionalItems] : [prefixItems, items];
    const leading = listed.length ? listed : [others];
    const most = Math.min(maxItems ?? Infinity, ...[[...leading, others].indexOf(false)].filter((at) => at >= 0));
    if (minItems > most) refuse("no array has 'minItems' items");
    const more = [Math.max(minItems - leading.length, 0), most - leading.length] as const;
    let rest = most > leading.length ? this.rules.repeat(`${COMMA} ${this.#value(others)}`, ...more) : '""';
    for (const [at, schema] of [...leading.slice(0, most).entries()].reverse()) {
      rest = this.rules.add(`${at ? COMMA : ""} ${this.#value(schema)} ${rest}${at < minItems ? "" : ' | ""'}`);
    }
    return `"[" ${rest} "]"`;
  }

  /** True only if it is plain that no value fits both: by their types, their values, or a property that tags them. */
  #disjoint(left: Schema | undefined, right: Schema | undefined, byProperties = true): boolean {
    const [one, other] = [this.#resolved(left), this.#resolved(right)];
    const [ours, theirs] = [valuesOf(one), valuesOf(other)];
    if (ours && theirs) {
      const taken = new Set(theirs);
      return ours.every((value) => (value === null || typeof value !== "object") && !taken.has(value));
    }
    if (one.type === undefined || other.type === undefined) return false;
    const shared = common(typesOf(one), typesOf(other));
    const tags = byProperties && `${shared}` === "object" ? (one.required ?? []) : [];
    const tells = (name: string) =>
      other.required?.includes(name) && this.#disjoint(one.properties?.[name], other.properties?.[name], false);
    return shared.length === 0 || tags.some(tells);
  }

  #resolved(schema: Schema | undefined): Keywords {
    if (typeof schema !== "object") return {};
    return typeof schema.$ref === "string" ? this.#resolved(this.#targets.get(schema.$ref)) : schema;
  }
}

function valuesOf(node: Keywords): unknown[] | undefined {
  if (!("const" in node)) return node.enum;
  return (node.enum ?? [node.const]).filter((value) => JSON.stringify(value) === JSON.stringify(node.const));
}

function typeOf(value: unknown): string {
  return value === null ? "null" : Array.isArray(value) ? "array" : Number.isInteger(value) ? "integer" : typeof value;
}

/** The types that are in both lists, where an integer is a number too. */
function common(types: string[], others = types): string[] {
  const has = (list: string[], type: string) => list.includes(type) || (type === "integer" && list.includes("number"));
  return [...new Set([...types, ...others])].filter((type) => has(types, type) && has(others, type));
}

/** Jinja as transformers sets it up, with limits, and with Python's behaviour where the library has another. */

import { Environment, Interpreter, parse, tokenize } from "@huggingface/jinja";
import { KilnError, messageOf } from "../errors.ts";

// A pass of a loop is one step.
const MAX_STEPS = 2_000_000;
const CALL_STEPS = 10;
const MAX_SIZE = 1 << 26;
const MAX_RANGE = 100_000;
// Python's spaces are JavaScript's, but for a few.
// biome-ignore lint/suspicious/noControlCharactersInRegex: they are among the few.
const SPACE = /[^\S\ufeff]|[\x1c-\x1f\x85]/;

// biome-ignore lint/suspicious/noExplicitAny: the library exports neither its syntax tree nor its values.
type Loose = any;

/** A function of the template's variables. `mark` changes each text that is the template's own. */
export function compileTemplate(source: string, specialTokens: Record<string, string>, mark: (text: string) => string) {
  let program: Loose;
  try {
    // Python's Jinja reads every kind of line end in a template as "\n".
    const tokens = tokenize(source.replace(/\r\n?/g, "\n"), { lstrip_blocks: true, trim_blocks: true });
    for (const token of tokens) if (["Text", "StringLiteral"].includes(token.type)) token.value = mark(token.value);
    program = parse(tokens);
  } catch (cause) {
    throw new KilnError(`The chat template is not valid: ${cause}`, { cause });
  }
  const own = Object.fromEntries(Object.entries(specialTokens).map(([name, token]) => [name, mark(token)]));
  return (variables: object): string => {
    const scope = new Environment();
    const all = { add_generation_prompt: true, documents: null, ...own, ...variables, ...GLOBALS };
    for (const [name, value] of Object.entries(all)) scope.setVariable(name, wrap(value));
    try {
      return new Sandbox().evaluate(program, scope).value;
    } catch (cause) {
      throw new KilnError(`The chat template refused these messages: ${messageOf(cause)}`, { cause });
    }
  };
}

const GLOBALS = {
  ...{ true: true, false: false, none: null, True: true, False: false, None: null },
  raise_exception: refuse,
  range(first: number, last?: number, step = 1) {
    const [start, stop] = last === undefined ? [0, first] : [first, last];
    const length = Math.ceil((stop - start) / step);
    return length > MAX_RANGE ? refuse("Range too big") : Array.from({ length }, (_, index) => start + index * step);
  },
  // The library's own names the month in the reader's language.
  strftime_now(pattern: string) {
    const now = new Date();
    const [a, b, d, Y, H, M, S] = String(now).split(/[ :]/);
    const long = (part: string) => now.toLocaleString("en", { [part]: "long" });
    const m = String(now.getMonth() + 101).slice(1);
    const fields: Loose = { a, b, d, Y, H, M, S, m, A: long("weekday"), B: long("month"), "%": "%" };
    return pattern.replace(/%(.)/g, (whole, letter) => fields[letter] ?? whole);
  },
};

class Sandbox extends (Interpreter as Loose) {
  #steps = 0;
  #jump?: string;

  evaluate(node: Loose, scope: Environment): Loose {
    const result = node?.get ? node.get(scope) : this.#adjusted(node, scope);
    if (result?.value?.length > MAX_SIZE) refuse("it makes too large a value");
    return result;
  }

  /** The library's own `break` and `continue` lose what their pass through the loop has written. */
  renderBlock(statements: Loose[], scope: Environment): string {
    let text = "";
    for (const node of statements) {
      if (/^(Break|Continue)$/.test(node.type)) this.#jump ??= node.type;
      if (this.#jump) break;
      text += /^(Macro|Comment|Set)$/.test(node.type)
        ? super.renderBlock([node], scope)
        : written(this.evaluate(node, scope));
    }
    return text;
  }

  renderFor(node: Loose, scope: Environment): string {
    const { type, lhs, test } = node.iterable;
    const given = this.evaluate(type === "SelectExpression" ? lhs : node.iterable, scope);
    const items = known(/^(Undefined|String)/.test(given.type) ? wrap([...(given.value ?? "")]) : given);
    this.#spend(given.value?.length ?? given.value?.size ?? 0);
    let broken = false;
    const get = (inner: Environment) => {
      const text = broken ? "" : this.renderBlock(node.body, inner);
      broken ||= this.#jump === "Break";
      this.#jump = undefined;
      return wrap(text);
    };
    const iterable = type === "SelectExpression" ? { type, lhs: items, test } : items;
    return super.renderFor({ ...node, iterable, body: [{ get }] }, scope);
  }

  #adjusted(node: Loose, scope: Environment): Loose {
    const get = (inner: Loose) => this.evaluate(inner, scope);
    const usual = (changes = {}) => super.evaluate(node && { ...node, ...changes }, scope);
    switch (node?.type) {
      case "CallExpression": {
        this.#spend(CALL_STEPS);
        const method = node.callee.property?.value;
        if (!/^[lr]?strip$/.test(method)) break;
        return wrap(strip(get(node.callee.object).value, method, get(node.args[0]).value));
      }
      case "FilterExpression": {
        const { value, callee, args = [] } = node.filter;
        const filter = value ?? callee.value;
        const operand = get(node.operand);
        if (operand.type === "UndefinedValue" && filter === "items") return wrap([]);
        if (operand.type === "UndefinedValue" && filter === "length") return wrap(0);
        if (filter === "string") return wrap(written(operand));
        if (filter === "trim") return wrap(strip(written(operand), "strip", get(args[0]).value));
        if (["select", "reject"].includes(filter)) {
          const [name, other] = args.map(get);
          const holds = name ? (scope.tests.get(name.value) as Loose) : (item: Loose) => item.__bool__().value;
          const value = operand.value.filter((item: Loose) => holds(item, other) === (filter === "select"));
          return Object.assign(wrap([]), { value });
        }
        const result = usual({ operand: known(operand) });
        return filter === "tojson" ? wrap(result.value.replace(/"(?:\\.|[^"\\])*"|[\d.][\d.e+-]*/g, number)) : result;
      }
      case "MemberExpression": {
        const owner = get(node.object);
        if (owner.type === "UndefinedValue") refuse("it reads a member of an undefined value");
        const object = known(owner);
        if (!node.computed || node.property.type === "SliceExpression") return usual({ object });
        // A key of any other type is simply not there.
        const key = get(node.property);
        return usual({ object, property: known(["string", "number"].includes(typeof key.value) ? key : wrap("\0")) });
      }
      case "TestExpression": {
        if (node.test.value !== "iterable") break;
        return wrap(/^(Array|Tuple|String|Object|Undefined)/.test(get(node.operand).type) !== node.negate);
      }
      case "BinaryExpression": {
        if (!["==", "!="].includes(node.operator.value)) break;
        return wrap(equal(get(node.left), get(node.right)) === (node.operator.value === "=="));
      }
    }
    return usual();
  }

  #spend(steps: number): void {
    this.#steps += steps;
    if (this.#steps > MAX_STEPS) refuse("it takes too many steps");
  }
}

function wrap(value: unknown): Loose {
  return new Environment().set("value", value);
}

/** A node whose value has been worked out already. */
function known(value: Loose): object {
  return { get: () => value };
}

function written(value: Loose): string {
  if (value.type === "BooleanValue") return value.value ? "True" : "False";
  return value.type === "NullValue" ? "None" : value.type === "UndefinedValue" ? "" : String(value);
}

function equal({ value: a, type }: Loose, { value: b, type: other }: Loose): boolean {
  if (a === undefined) return type === other;
  if (a instanceof Map && b instanceof Map) {
    return a.size === b.size && [...a].every(([key, item]) => equal(item, b.get(key) ?? {}));
  }
  if (Array.isArray(a) && Array.isArray(b)) return a.length === b.length && a.every((item, at) => equal(item, b[at]));
  return (typeof a === "boolean" ? Number(a) : a) === (typeof b === "boolean" ? Number(b) : b);
}

function strip(text: string, method: string, characters?: string): string {
  const goes = (at: number) => characters?.includes(text.charAt(at)) ?? SPACE.test(text.charAt(at));
  let [start, end] = [0, text.length];
  while (method !== "rstrip" && start < end && goes(start)) start++;
  while (method !== "lstrip" && start < end && goes(end - 1)) end--;
  return text.slice(start, end);
}

/** Python writes a small number with an exponent, of two digits at least. Anything else passes. */
function number(text: string): string {
  const value = Number(text);
  return value > 0 && value < 1e-4 ? value.toExponential().replace(/-(\d)$/, "-0$1") : text;
}

function refuse(reason: string): never {
  throw new Error(reason);
}

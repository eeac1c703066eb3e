import { readFileSync } from "node:fs";
import type { Request } from "../src/sampling.ts";
import { Generator, type TokenSource } from "../src/text/generation.ts";

// XGrammar asks where it is. The build answers that for it, but these tests run the source.
globalThis.location ??= { href: import.meta.url };

export const CONFORMANCE = new URL("../../tests/conformance/", import.meta.url);
export const readJson = (path: string) => JSON.parse(readFileSync(new URL(path, CONFORMANCE), "utf8"));
const [models, formats] = [readJson("models.json"), readJson("formats.json")];

/** Stands in for the engine: gives a fixed reply, or nothing if the constraint forbids it, and keeps the request. */
export class ScriptedSource implements TokenSource {
  request?: Request;
  open = false;

  constructor(public reply: number[] = []) {}

  async *generate(request: Request) {
    const { constraint, maxTokens, sampling, stopIds } = request;
    [this.request, this.open] = [request, true];
    try {
      for (const token of constraint ? this.reply : []) {
        if (!isSet(await constraint.mask(), token)) return;
        if (stopIds.includes(token)) break;
        constraint.accept(token);
      }
      for (const token of this.reply.slice(0, maxTokens)) {
        yield sampling.logprobs ? { token, logprob: -0.5, top: [[token, -Infinity]] } : { token };
      }
    } finally {
      this.open = false;
    }
  }
}

export function isSet(mask: Int32Array, token: number): boolean {
  return Boolean((mask[token >> 5] >> token) & 1);
}

/** The manifest, tokenizer and template of a conformance case. */
export function toyFiles(model: string, item = {}) {
  const form = formats[item.format] ?? {};
  const tokenizer = readJson(`tokenizers/${model}.json`);
  const added = tokenizer.added_tokens;
  for (const content of form.special ?? []) added.push({ ...added[0], id: added.at(-1).id + 1, content });
  const manifest = { ...models[model].manifest, ...form.manifest, ...item.manifest };
  return [manifest, JSON.stringify(tokenizer), { ...models[model], ...form, ...item }.template];
}

export function toyGenerator(model: string, source: TokenSource = new ScriptedSource(), item = {}): Generator {
  return new Generator(...toyFiles(model, item), source);
}

/** Tokens for exactly this text. SentencePiece would add spaces to it, so there it goes letter by letter. */
export function spell(reference, text: string): number[] {
  const id = (name: string) => reference.token_to_id(name);
  if (id("▁") === undefined) return reference.encode(text).ids;
  const added = [...reference.get_added_tokens_decoder().values()].map((one) => one.content.replace(/[[\]|]/g, "\\$&"));
  const byte = (value: number) => id(`<0x${value.toString(16).toUpperCase().padStart(2, "0")}>`);
  const pieces = text.replaceAll(" ", "▁").match(new RegExp([...added, "."].join("|"), "gsu")) ?? [];
  return pieces.flatMap((piece) => id(piece) ?? Array.from(Buffer.from(piece), byte));
}

export async function collect<T>(stream: AsyncIterable<T>): Promise<T[]> {
  const items = [];
  for await (const item of stream) items.push(item);
  return items;
}

/** Numbers from 0 up to 1, the same for each seed. */
export function seeded(seed: number): () => number {
  let state = seed + 1;
  return () => {
    state = (state * 48271) % 0x7fffffff;
    return state / 0x7fffffff;
  };
}

/**
 * Keeps track of who wrote each control token of a prompt.
 * A mark goes in front of each one in the template, and passes through rendering with it. Only names with that mark
 * become tokens, so it does not matter how a template cuts or joins the text of messages.
 */

import { KilnError } from "../errors.ts";
import { createLibrary, type Library } from "./library.ts";
import { encodeText, type Tokenizer } from "./tokenizer.ts";

export class Controls {
  readonly #tokenizer: Tokenizer;
  readonly #tags: string[];
  readonly #names: Set<string>;
  readonly #pattern: RegExp;
  // Random, so that no message holds it, and all digits, so that a template's filters leave it as it is.
  readonly #tag = crypto.getRandomValues(new Uint32Array(4)).join("");
  readonly #token = `${this.#tag}1`;
  readonly #text = `${this.#tag}0`;
  #aliased?: Library;

  constructor(tokenizer: Tokenizer, templates: string) {
    const { added } = tokenizer;
    // Some tokenizers do not mark names such as `<|user|>` as special, even where they open a turn.
    const controls = new Set(added.filter((name) => tokenizer.controls.has(name) || /^<[|\uff5c].+>$/.test(name)));
    this.#tokenizer = tokenizer;
    // Tokens such as `<think>` are not special, because the model writes them, but they steer it all the same.
    this.#tags = added.filter(
      (name) => /^(<.+>|\[.+\])$/.test(name) && !controls.has(name) && templates.includes(name),
    );
    this.#names = new Set([...this.#tags, ...controls]);
    const longestFirst = [...this.#names].sort((a, b) => b.length - a.length);
    this.#pattern = new RegExp(longestFirst.map(literal).join("|") || "(?!)", "g");
  }

  /** Mark every control token that has no mark yet as a token. */
  trust(text: string): string {
    return text.replace(this.#pattern, (name, at) => (this.#isMarked(text, at) ? name : this.#token + name));
  }

  /** Mark every control token as text, except for the tags in what the model wrote. */
  escape(text: string, fromModel = false): string {
    const isTag = (name: string) => fromModel && this.#tags.includes(name);
    return text.replace(this.#pattern, (name) => (isTag(name) ? this.#token : this.#text) + name);
  }

  /** The control tokens that were put together from pieces, as one text. */
  unmarked(text: string): string {
    return [...text.matchAll(this.#pattern)].filter(({ index }) => !this.#isMarked(text, index)).join();
  }

  removeMarks(text: string): string {
    return text.replace(new RegExp(`${this.#tag}[01]`, "g"), "");
  }

  /** Whole control tokens, and single characters between them. */
  pieces(text: string): string[] {
    return text.match(new RegExp(`${this.#pattern.source}|.`, "gs")) ?? [];
  }

  /** The ids of a rendered prompt, with one BOS if the model uses one. */
  encode(rendered: string): number[] {
    const tokenizer = this.#tokenizer;
    const { library, bos } = tokenizer;
    const opening = bos[0] === undefined ? "(?!)" : this.#token + literal(tokenizer.name(bos[0]));
    const marked = rendered.replace(new RegExp(`^(?:\\s*(${opening}))+`), "$1");
    const text = this.removeMarks(marked);
    tokenizer.check(text);
    // A look-alike, such as a name in full-width letters, may turn into a control token.
    const normalized = library.normalizer?.normalize(marked) ?? marked;
    const kept = String(normalized.match(this.#pattern)) === String(marked.match(this.#pattern));
    if (this.trust(text) === marked && kept && !this.unmarked(normalized)) {
      return tokenizer.withBos(encodeText(library, text));
    }
    // A template that changes a name leaves its mark behind.
    const aliases = marked.replace(new RegExp(`${this.#text}|${this.#token}(?!${this.#pattern.source})`, "g"), "");
    this.#aliased ??= this.#alias();
    const { tokens, ids } = this.#aliased.encode(aliases, { add_special_tokens: false });
    const name = tokens.find((token) => tokenizer.controls.has(token) && token !== library.model?.unk_token);
    if (name) throw new KilnError(`A message holds ${name}, which this tokenizer can read only as a control token.`);
    return tokenizer.withBos(ids);
  }

  #isMarked(text: string, at: number): boolean {
    return text.endsWith(this.#token, at) || text.endsWith(this.#text, at);
  }

  /**
   * The same tokenizer with the mark as a part of each name, so that the bare names are ordinary text.
   * Encoding the pieces between control tokens apart would not do: the spaces that a piece gains or loses depend on
   * its neighbours.
   */
  #alias(): Library {
    const description: { added_tokens: { content: string }[] } = JSON.parse(this.#tokenizer.json);
    for (const token of description.added_tokens) {
      if (this.#names.has(token.content)) {
        Object.assign(token, { content: this.#token + token.content, normalized: false });
      }
    }
    return createLibrary(description);
  }
}

function literal(text: string): string {
  return text.replace(/\W/g, "\\$&");
}

/** Holds a reply to its shape, through XGrammar. */

import type * as XGrammar from "@mlc-ai/web-xgrammar";
import { KilnError, messageOf } from "../errors.ts";
import type { Constraint } from "../sampling.ts";
import type { Tokenizer } from "../text/tokenizer.ts";
import { BYTE_SPELLINGS, type Vocabulary } from "../text/vocabulary.ts";
import { type CallFormat, MARKERS } from "./calls.ts";
import { CountedStrings, PROBE } from "./counting.ts";
import { SchemaWriter } from "./ebnf.ts";
import { literal, Rules } from "./rules.ts";
import { type Keywords, Unenforceable } from "./schema.ts";
import type { Shape } from "./shape.ts";

export type Library = typeof XGrammar;

// A program tends to ask for the same few schemas again and again.
const KEPT_GRAMMARS = 8;

/** `spaced` is for SentencePiece, which starts a reply with a space that decoding drops. */
export function writeGrammar(shape: Shape, form: CallFormat, spaced: boolean): string {
  const rules = new Rules();
  const json = (schema: Keywords, where: string) => {
    try {
      return new SchemaWriter(rules, schema).root;
    } catch (cause) {
      if (!(cause instanceof Unenforceable)) throw cause;
      throw new KilnError(`The schema of ${where} cannot be enforced: ${cause.message}.`);
    }
  };
  const starts = shape.answer ? [json(shape.answer, "response_format")].filter(() => !shape.mustCall) : [];
  if (shape.arguments.size > 0) {
    const choices = [...shape.arguments].map(
      ([name, schema]) => `${literal(`"${name}", "${form.key}": `)} ${json(schema, `the tool '${name}'`)}`,
    );
    const call = rules.add(`${literal('{"name": ')} ${rules.choice(choices)} "}"`);
    const more = shape.singleCall || form.bare ? "" : `(${literal(form.between)} ${call})*`;
    const calls = rules.add(`${literal(form.lead)} ${call} ${more} ${literal(form.close)}`);
    const marked = `${literal(form.marker)}${form.bare ? "?" : ""} ${calls}`;
    if (shape.mayBeProse && form.bare) {
      return rules.grammar(String.raw`[ \t\r\n]{0,2} (([^ \t\r\n{<] | "<" [^|]) [^]* | ${marked})?`);
    }
    if (shape.mayBeProse) {
      const ending = "stop_eos=true, stop_str=(), loop_after_dispatch=false";
      return rules.grammar(`TagDispatch((${literal(form.marker)}, ${calls}), ${ending})`);
    }
    starts.push(marked);
  }
  return rules.grammar(`${spaced ? '" "?' : ""} ${rules.choice(starts)}`);
}

/** A model's vocabulary as XGrammar wants it, and the grammars that were last compiled for it. */
export class Grammars {
  readonly #compiled = new Map<string, XGrammar.CompiledGrammar>();

  private constructor(
    private readonly library: Library,
    private readonly compiler: XGrammar.GrammarCompiler,
    private readonly counted: CountedStrings,
  ) {}

  static async create(library: Library, tokenizer: Tokenizer, vocabulary: Vocabulary, size: number, stopIds: number[]) {
    if (stopIds.length === 0) {
      throw new KilnError("This model has no stop token, so it cannot end a reply that is held to a schema.");
    }
    const tokens = Array.from({ length: size }, (_, id) => {
      const name = tokenizer.name(id);
      // Markers count as text here, as they do for the reader of calls.
      const bytes = MARKERS.includes(name) ? [...new TextEncoder().encode(name)] : vocabulary.bytesOf(id);
      return stopIds.includes(id) || bytes.includes(PROBE.charCodeAt(0)) ? [] : bytes;
    });
    const spelled = tokens.map((bytes, id) =>
      stopIds.includes(id) ? "<stop>" : bytes.map((byte) => BYTE_SPELLINGS[byte]).join(""),
    );
    const info = await library.TokenizerInfo.createTokenizerInfo(spelled, "byte_level", false, size, stopIds);
    // Its own cache never forgets.
    const compiler = await library.GrammarCompiler.createGrammarCompiler(info, false);
    info.dispose();
    return new Grammars(library, compiler, new CountedStrings(tokens));
  }

  /** Calls must not overlap. */
  async constraint(ebnf: string): Promise<Grammar> {
    const compiled = this.#compiled.get(ebnf) ?? (await this.#compile(ebnf));
    this.#compiled.delete(ebnf);
    this.#compiled.set(ebnf, compiled);
    for (const [oldest, unused] of [...this.#compiled].slice(0, -KEPT_GRAMMARS)) {
      this.#compiled.delete(oldest);
      unused.dispose();
    }
    return new Grammar(await this.library.GrammarMatcher.createGrammarMatcher(compiled), this.counted);
  }

  async #compile(ebnf: string): Promise<XGrammar.CompiledGrammar> {
    try {
      const grammar = await this.library.Grammar.fromEBNF(ebnf);
      return await this.compiler.compileGrammar(grammar).finally(() => grammar.dispose());
    } catch (cause) {
      throw new KilnError(`The schema cannot be enforced: XGrammar failed with ${messageOf(cause)}`, { cause });
    }
  }
}

/** One reply's constraint. */
export class Grammar implements Constraint {
  constructor(
    private readonly matcher: XGrammar.GrammarMatcher,
    private readonly counted: CountedStrings,
  ) {}

  async mask(): Promise<Int32Array> {
    const mask = this.counted.mask(this.matcher) ?? (await this.matcher.getNextTokenBitmask());
    if (!mask.some(Boolean)) throw new KilnError("The schema cannot be enforced: no token of this model fits next.");
    return mask;
  }

  accept(token: number): void {
    if (!this.matcher.acceptToken(token)) throw new KilnError(`The schema does not allow token ${token}.`);
  }

  dispose(): void {
    this.matcher.dispose();
  }
}

/** Tools and structured output, built as structured.js. kilnlm.js imports it when a request first needs it. */

import type { Manifest } from "./artifact.ts";
import { Lock } from "./promises.ts";
import { type CallFormat, CallParser, HERMES, MARKERS, MISTRAL } from "./structured/calls.ts";
import { type Grammar, Grammars, type Library, writeGrammar } from "./structured/grammar.ts";
import { asPlainText, completeTools, nativeFormat, withShortIds } from "./structured/prompt.ts";
import { readShape, type StructuredOptions, type Tool } from "./structured/shape.ts";
import type { Turn } from "./text/messages.ts";
import type { ChatTemplate } from "./text/template.ts";
import type { Tokenizer } from "./text/tokenizer.ts";
import type { Vocabulary } from "./text/vocabulary.ts";

/** What a request's tools and `response_format` mean for its prompt and its reply. */
export interface Structure {
  turns?: Turn[];
  tools?: Tool[];
  mayBeProse: boolean;
  parser?: CallParser;
  markers?: string[];
  /** Each call gives a new constraint, which the caller disposes of. */
  constrain?: () => Promise<Grammar>;
}

export default class Structured {
  readonly #lock = new Lock();
  #grammars?: Grammars;

  constructor(
    private readonly manifest: Manifest,
    private readonly tokenizer: Tokenizer,
    private readonly vocabulary: Vocabulary,
    private readonly importLibrary: () => Promise<Library>,
  ) {}

  read(options: StructuredOptions, chat?: { template: ChatTemplate; turns: Turn[] }): Structure {
    const shape = readShape(options);
    let [turns, tools] = [chat?.turns, completeTools(shape.tools)];
    let native: CallFormat | undefined;
    if (chat && (tools.length || chat.turns.some((turn) => turn.role === "tool" || turn.tool_calls))) {
      native = nativeFormat(chat.template, tools);
      if (!native) [turns, tools] = [asPlainText(chat.turns, tools), []];
      else if (native.marker === MISTRAL.marker) turns = withShortIds(chat.turns);
    }
    // A model that has not learned to call tools has not learned to stop calling them.
    shape.singleCall ||= !native && !options.parallel_tool_calls;
    const form = native ?? HERMES;
    const names = [...shape.arguments.keys()];
    const ebnf = shape.needsGrammar && writeGrammar(shape, form, this.#dropsFirstSpace());
    return {
      turns,
      tools,
      mayBeProse: shape.mayBeProse,
      parser: names.length ? new CallParser(form, names, shape.singleCall || Boolean(form.bare)) : undefined,
      markers: names.length || ebnf ? MARKERS : [],
      constrain: ebnf ? () => this.#lock.run(() => this.#constraint(ebnf)) : undefined,
    };
  }

  #dropsFirstSpace(): boolean {
    const ids = this.tokenizer.encode("a a").filter((id) => this.tokenizer.hasText(id));
    const spaced = ids.slice(ids.findLastIndex((id) => this.vocabulary.bytesOf(id)[0] === 32));
    return this.tokenizer.decode(spaced) === "a";
  }

  async #constraint(ebnf: string): Promise<Grammar> {
    const { spec, stop_token_ids } = this.manifest;
    const library = await this.importLibrary();
    this.#grammars ??= await Grammars.create(library, this.tokenizer, this.vocabulary, spec.vocab_size, stop_token_ids);
    return this.#grammars.constraint(ebnf);
  }
}

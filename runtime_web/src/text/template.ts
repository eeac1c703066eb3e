/** Turns chat messages into a prompt through the model's own Jinja template. */

import { ContextLengthError, KilnError, messageOf } from "../errors.ts";
import { Controls } from "./controls.ts";
import { compileTemplate } from "./dialect.ts";
import { checkMessages, isObject, joinSystem, MAX_MESSAGES, type Message, mapStrings, type Turn } from "./messages.ts";
import * as probes from "./probes.ts";
import { encodeText, type Tokenizer } from "./tokenizer.ts";

export { checkMessages, type Message, type Turn };

/** One template, or several by name. */
export type Templates = string | Record<string, string>;
export type Tools = readonly object[] | null;
export type Variables = Record<string, unknown> | null;

// About what a template adds to each message.
const FRAME_TOKENS = 4;

export class ChatTemplate {
  readonly family: string;
  readonly takesSystem: boolean;
  readonly takesTools: boolean;
  readonly #sources: Record<string, string>;
  readonly #compiled: Record<string, (variables: object) => string> = {};
  readonly #specialTokens: Record<string, string>;
  readonly #tokenizer: Tokenizer;
  readonly #controls: Controls;
  /** The tokens in each text of the conversation that was last fitted, so that a turn encodes only what is new. */
  #sizes = new Map<string, number>();

  constructor(templates: Templates, specialTokens: Record<string, string>, tokenizer: Tokenizer) {
    this.#sources = typeof templates === "string" ? { default: templates } : templates;
    this.#specialTokens = specialTokens;
    this.#tokenizer = tokenizer;
    const usual = (this.#sources.default ?? "") + (this.#sources.tool_use ?? "");
    this.#controls = new Controls(tokenizer, usual);
    this.family = probes.familyOf(usual);
    this.takesSystem = this.#keepsSystem(false, []);
    this.takesTools = probes.shows(() => this.#run(probes.sample(["user"]), { tools: probes.tools(probes.WORD) }));
  }

  /** The prompt as text, up to where the assistant's reply starts. */
  render(messages: readonly Message[], tools?: Tools, variables?: Variables): string {
    return this.#controls.removeMarks(this.#marked(checkMessages(messages), tools, variables));
  }

  /** The prompt's token ids. Nothing in the arguments becomes a control token. */
  encode(messages: readonly Message[], tools?: Tools, variables?: Variables): number[] {
    const turns = checkMessages(messages);
    const ids = this.#controls.encode(this.#marked(turns, tools, variables));
    if ((tools?.length || turns.some((turn) => turn.role === "tool" || turn.tool_calls)) && !this.takesTools) {
      throw new KilnError("The chat template has no place for tools, their calls or their results.");
    }
    return ids;
  }

  /** What the template writes before a message's content. `after` is the role before it, if there is one. */
  prefix(role: string, after: string | null = null): string {
    return this.#seam(probes.lead(after, role)).opening;
  }

  suffix(role: string, after: string | null = null): string {
    return this.#seam([...probes.lead(after, role), /user|tool/.test(role) ? "assistant" : "user"]).closing;
  }

  /**
   * The system messages and the latest turns whose prompt has at most `room` tokens. The last turn always stays.
   * A turn starts at a user's message, so a call goes with its results. Cuts lie about half the room apart, counted
   * from the start, so that a growing conversation keeps its cut, and its cached prefix, for many turns.
   */
  fit<M extends Message>(messages: readonly M[], room: number, tools?: Tools, variables?: Variables): M[] {
    const turns = checkMessages(messages, Infinity);
    if (!(typeof room === "number" && room > 0)) throw new KilnError("room must be a number of tokens above 0.");
    const kept = <T>(start: number, source: readonly T[]) =>
      source.filter((_, index) => index >= start || turns[index]?.role === "system");
    const fits = (some: Turn[]) => {
      try {
        return (
          some.length <= MAX_MESSAGES && this.#controls.encode(this.#marked(some, tools, variables)).length <= room
        );
      } catch (error) {
        if (error instanceof ContextLengthError) return false;
        throw error;
      }
    };
    const { cuts, last, total } = this.#cuts(turns, room, tools);
    if (total <= room && fits(turns)) return [...messages];
    let start = last;
    for (const cut of cuts.reverse()) {
      if (!fits(kept(cut, turns))) break;
      start = cut;
    }
    return kept(start, messages);
  }

  /** Where a conversation may start, where its last turn does, and about how many tokens it has. */
  #cuts(turns: Turn[], room: number, tools?: Tools): { cuts: number[]; last: number; total: number } {
    const { library, maxCharacters } = this.#tokenizer;
    const [known, sizes] = [this.#sizes, new Map<string, number>()];
    const size = (content: string, data?: Tools) => {
      const text = (content + (data?.length ? JSON.stringify(data) : "")).slice(0, maxCharacters);
      const tokens = known.get(text) ?? encodeText(library, text).length + FRAME_TOKENS;
      sizes.set(text, tokens);
      return tokens;
    };
    const fixed = size(turns[0]?.role === "system" ? turns[0].content : "", mapStrings(tools ?? null, String, "tools"));
    const cuts = [0];
    let [last, total, atCut] = [0, fixed, fixed];
    for (const [index, { role, content, tool_calls }] of turns.entries()) {
      if (role === "user") last = index;
      if (role === "user" && total - atCut > (room - fixed) / 2) {
        cuts.push(index);
        atCut = total;
      }
      if (role !== "system") total += size(content, tool_calls);
    }
    this.#sizes = sizes;
    return { cuts, last, total };
  }

  #marked(turns: Turn[], tools: Tools = null, variables: Variables = null): string {
    if (tools !== null && !(Array.isArray(tools) && tools.every(isObject))) {
      throw new KilnError("tools must be a list of objects.");
    }
    if (!isObject(variables ?? {})) throw new KilnError("chat_template_kwargs must be an object.");
    const reserved = ["messages", "tools", ...Object.keys(this.#specialTokens)];
    const taken = Object.keys(variables ?? {}).find((name) => reserved.includes(name));
    if (taken) throw new KilnError(`chat_template_kwargs cannot set ${taken}.`);
    const controls = this.#controls;
    let size = 0;
    const mark = (text: string, fromModel = false) => {
      size += text.length;
      this.#tokenizer.checkLength(size);
      return controls.escape(text, fromModel);
    };
    const given = {
      ...mapStrings(variables, mark, "chat_template_kwargs"),
      tools: tools?.length ? mapStrings(tools, mark, "tools") : null,
    };
    const escaped = turns.map(({ role, content, reasoning_content: reasoning, ...others }) => ({
      role,
      content: mark(content, role === "assistant"),
      ...(typeof reasoning === "string" && { reasoning_content: mark(reasoning, role === "assistant") }),
      // The arguments of calls have had their depth checked, and lie four levels down.
      ...mapStrings(others, mark, "messages", -4),
    }));
    const placed = this.#placeSystem(escaped, given.tools !== null);
    const text = this.#run(placed, given);
    const assembled = controls.unmarked(text);
    if (!assembled) return text;
    // They are the template's own, such as `"<|" + role + "|>"`, if it also makes them with no text to go on.
    const switches = Object.entries(given).filter(([, value]) => !value || /boolean|number/.test(typeof value));
    const blank = { ...Object.fromEntries(switches), tools: given.tools && probes.tools() };
    const own = controls.unmarked(this.#run(placed.map(probes.outline), blank));
    if (own && own !== assembled) {
      throw new KilnError("The chat template would make a control token out of text in these messages.");
    }
    return own ? controls.trust(text) : text;
  }

  #placeSystem(turns: Turn[], withTools: boolean): Turn[] {
    const last = turns.findLastIndex((turn) => turn.role === "system");
    if (last >= 0 && !this.#keepsSystem(withTools, [])) return joinSystem(turns, 0);
    if (last <= 0 || this.#keepsSystem(withTools, ["user", "assistant"])) return turns;
    return joinSystem(turns, Number(turns[0]?.role === "system"));
  }

  #keepsSystem(withTools: boolean, after: string[]): boolean {
    const turns = probes.sample([...after, "system", "user"]);
    return probes.shows(() => this.#run(turns, { tools: withTools ? probes.tools() : null }));
  }

  #run(messages: Turn[], variables: { tools: Tools }): string {
    const name = variables.tools && "tool_use" in this.#sources ? "tool_use" : "default";
    const source = this.#sources[name];
    if (source === undefined) throw new KilnError("The model has no default chat template.");
    try {
      this.#compiled[name] ??= compileTemplate(source, this.#specialTokens, (text) => this.#controls.trust(text));
      return this.#compiled[name]({ ...variables, messages });
    } catch (cause) {
      throw new KilnError(this.#controls.removeMarks(messageOf(cause)), { cause });
    }
  }

  #seam(roles: string[]) {
    const render = (turns: Turn[]) => this.render(turns, null, { add_generation_prompt: false });
    return probes.seam(render, (text) => this.#controls.pieces(text), roles);
  }
}

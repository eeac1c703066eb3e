/** Shows Markdown as it arrives, in time that grows with its length. Built as markdown.js. */

import { Lexer, type Token } from "marked";
import { nodesOf } from "./nodes.ts";

/** More text can still change this many blocks at the end: `2` after a list may become its next item. */
const OPEN_BLOCKS = 2;
/** Open blocks longer than this are parsed again only when they have grown by this share. */
const SHORT = 2000;
const GROWTH = 1 / 32;
/** A browser lays out a whole block for any change, so text waits until it is this share of the open ones. */
const VISIBLE_GROWTH = 1 / 512;

export class MarkdownStream {
  /** The text of the open blocks, and how much of it has been parsed, and shown. */
  #open = "";
  #parsed = 0;
  #shown = 0;
  #nodes: ChildNode[] = [];

  constructor(private readonly root: HTMLElement) {
    root.replaceChildren();
  }

  append(text: string): void {
    this.#open += text.replaceAll("\r", "");
    if (this.#open.length < SHORT || this.#open.length > this.#parsed * (1 + GROWTH)) {
      this.#parse();
      return;
    }
    if (this.#open.length < this.#shown * (1 + VISIBLE_GROWTH)) return;
    let last: Node = this.root;
    while (last.lastChild) last = last.lastChild;
    if (last instanceof Text) last.appendData(this.#open.slice(this.#shown));
    this.#shown = this.#open.length;
  }

  #parse(): void {
    const tokens = lex(this.#open);
    const starts = tokens.flatMap((token, index) => (token.type === "space" ? [] : [index]));
    const closed = tokens.slice(0, starts.at(-OPEN_BLOCKS) ?? 0);
    const closedText = closed.map(({ raw }) => raw).join("");
    for (const node of this.#nodes) node.remove();
    // The lexer leaves out some text, such as a repeated definition. Then there is no telling where a block ends.
    if (this.#open.startsWith(closedText)) {
      this.root.append(nodesOf(tokens.splice(0, closed.length)));
      this.#open = this.#open.slice(closedText.length);
    }
    const open = nodesOf(tokens);
    this.#nodes = [...open.childNodes];
    this.#parsed = this.#shown = this.#open.length;
    this.root.append(open);
  }
}

/** Blocks that are already right stay, with the reader's selection in them. */
export function showWhole(root: HTMLElement, text: string): void {
  const shown = [...root.childNodes];
  const blocks = [...nodesOf(lex(text.replaceAll("\r", ""))).childNodes];
  for (const [index, block] of blocks.entries()) {
    if (!shown[index]) root.append(block);
    else if (!shown[index].isEqualNode(block)) shown[index].replaceWith(block);
  }
  for (const extra of shown.slice(blocks.length)) extra.remove();
}

function lex(text: string): Token[] {
  try {
    return Lexer.lex(text, { gfm: true, breaks: true });
  } catch {
    // Nested beyond the stack.
    return [{ type: "unparsed", raw: text }];
  }
}

/** Turns marked's tokens into DOM nodes. A model's text only ever becomes text, and loads nothing. */

import type { MarkedToken, Token, Tokens } from "marked";
import { copy, element } from "../common/dom.ts";

/** Browsers crash on a tree that is thousands deep. */
const MAX_DEPTH = 24;
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

export function nodesOf(tokens: Token[], depth = 0): DocumentFragment {
  const nodes = new DocumentFragment();
  for (const token of tokens) nodes.append(depth > MAX_DEPTH ? token.raw : nodeOf(token as MarkedToken, depth));
  return nodes;
}

function nodeOf(token: MarkedToken, depth: number): Node | string {
  const inner = ({ tokens = [] }: { tokens?: Token[] }) => nodesOf(tokens, depth + 1);
  switch (token.type) {
    case "space":
    case "def":
      return new DocumentFragment();
    case "hr":
    case "br":
      return element(token.type);
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return element(token.type, {}, inner(token));
    case "paragraph":
      return element("p", { dir: "auto" }, inner(token));
    case "heading":
      // One level below the page's own, whichever levels the model skips.
      return element("h3", { className: `level-${token.depth}`, dir: "auto" }, inner(token));
    case "list": {
      const list = token.ordered ? element("ol", { start: Number(token.start) }) : element("ul");
      for (const item of token.items) list.append(element("li", {}, inner(item)));
      return list;
    }
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "code":
      return codeBlock(token);
    case "codespan":
      return element("code", {}, token.text);
    case "table":
      return table(token, inner);
    case "link":
    case "image": {
      // Fetching an image would tell its host what the model put in the address, so it is a link too.
      if (!SAFE_LINK.test(token.href)) return inner(token);
      const href = decoded(token.href);
      return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, token.text ? inner(token) : href);
    }
    case "html":
      if (token.block) return element("p", {}, token.raw.trimEnd());
      return /^<br ?\/?>$/i.test(token.raw) ? element("br") : token.raw;
    case "escape":
      return token.text;
    case "text":
      return token.tokens ? inner(token) : decoded(token.raw);
    default:
      return token.raw;
  }
}

function codeBlock({ lang, text }: Tokens.Code): HTMLElement {
  const code = element("code", {}, text);
  const button = element("button", { ariaLabel: "Copy code", onclick: () => copy(code.textContent, button) }, "Copy");
  const head = element("div", {}, element("span", {}, lang?.split(/\s/)[0] || "text"), button);
  return element("div", { className: "code", dir: "ltr" }, head, element("pre", { tabIndex: 0 }, code));
}

function table({ header, rows }: Tokens.Table, inner: (cell: Tokens.TableCell) => Node): HTMLElement {
  const cell = (each: Tokens.TableCell) =>
    element(each.header ? "th" : "td", { className: each.align ?? "" }, inner(each));
  const whole = element("table");
  for (const cells of [header, ...rows]) whole.append(element("tr", {}, ...cells.map(cell)));
  return element("div", { className: "table", tabIndex: 0 }, whole);
}

/** The parser sees one character reference at a time, and nothing else. */
function decoded(text: string): string {
  const parse = (reference: string) => new DOMParser().parseFromString(`<p>${reference}`, "text/html").body.textContent;
  return text.replace(/&#?\w{1,32};/g, parse);
}

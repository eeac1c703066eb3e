/** The conversation on the page. Text goes in as text nodes, never as markup. */

import { page } from "./elements.ts";
import type { Message } from "./kilnlm.js";

/** A reader who has scrolled up further than this is left where they are. */
const FOLLOW_PIXELS = 40;

export class Turn {
  readonly #element = document.createElement("article");
  readonly #text: Text;

  constructor(role: "user" | "assistant", text = "") {
    this.#text = new Text(text);
    this.#element.className = role;
    this.#element.dir = "auto";
    this.#element.ariaLabel = role === "user" ? "You" : "Model";
    // A screen reader then reads the reply once, when it is whole.
    this.#element.ariaBusy = String(role === "assistant");
    this.#element.append(this.#text);
    page.transcript.append(this.#element);
    scrollToEnd();
  }

  append(text: string): void {
    const { scrollHeight, scrollTop, clientHeight } = page.scroller;
    this.#text.appendData(text);
    if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS) scrollToEnd();
  }

  get text(): string {
    return this.#text.data;
  }

  finish(): void {
    this.#element.ariaBusy = "false";
  }

  remove(): void {
    this.#element.remove();
  }
}

export function messages(): Message[] {
  return Array.from(page.transcript.children, (turn) => ({ role: turn.className, content: turn.textContent }));
}

export function clearTranscript(): void {
  page.transcript.replaceChildren();
}

function scrollToEnd(): void {
  page.scroller.scrollTop = page.scroller.scrollHeight;
}

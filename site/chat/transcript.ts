/** The conversation on the page. */

import { copy, find, fromTemplate } from "../common/dom.ts";
import type { MarkdownStream } from "../markdown.js";
import type { Exchange } from "./chats.ts";
import { page, submitOnEnter } from "./elements.ts";

/** A reader who has scrolled up further than this is left where they are. */
const FOLLOW_PIXELS = 24;
let following = true;
let lastTop = 0;
const views: ExchangeView[] = [];

export interface Actions {
  regenerate(view: ExchangeView): void;
  edit(view: ExchangeView, question: string): void;
}

/** The renderer is fetched once there is text for it. Until then, or if that fails, answers are plain text. */
const markdown = () => import("../markdown.js").catch(() => undefined);

export class ExchangeView {
  readonly #root = fromTemplate("#exchange");
  readonly #answer = this.#part(".answer");
  /** Its parts change with every frame, and looking for them from the root would walk the whole answer. */
  readonly #after = this.#part(".after");
  #stream: MarkdownStream | undefined;
  /** Text that waits for the next frame. */
  #pending = "";

  constructor(
    public exchange: Exchange,
    actions: Actions,
  ) {
    const [form, field] = [this.#part(".editor"), find<HTMLTextAreaElement>("textarea", this.#root)];
    const setEditing = (editing: boolean) => {
      this.#root.classList.toggle("editing", editing);
      field.value = this.exchange.question;
      (editing ? field : this.#part(".edit")).focus();
    };
    const submit = () => field.value.trim() && actions.edit(this, field.value.trim());
    submitOnEnter(field, submit);
    form.onkeydown = ({ key }) => void (key === "Escape" && setEditing(false));
    this.#part(".confirm").onclick = submit;
    this.#part(".cancel").onclick = () => setEditing(false);
    this.#part(".edit").onclick = () => setEditing(true);
    this.#part(".regenerate").onclick = () => actions.regenerate(this);
    this.#part(".copy").onclick = () => copy(this.exchange.answer, this.#part(".copy"));
    this.#part(".question").textContent = exchange.question;
    this.#answer.textContent = exchange.answer;
    page.transcript.append(this.#root);
    views.push(this);
    if (exchange.answer) this.finish();
    else this.#showDetails();
  }

  get spoken(): string {
    // biome-ignore lint/performance/useDomNodeTextContent: it keeps the breaks between blocks
    return this.#answer.innerText;
  }

  remove(): void {
    this.#root.remove();
  }

  start(): void {
    this.#root.ariaBusy = "true";
    this.#stream = undefined;
    this.#answer.replaceChildren();
    this.#showDetails();
    scrollToEnd();
  }

  append(text: string): void {
    if (!this.#pending) requestAnimationFrame(() => this.#flush());
    this.#pending += text;
  }

  async finish(): Promise<void> {
    this.#pending = "";
    this.#showDetails();
    const library = this.exchange.answer ? await markdown() : undefined;
    if (library) library.showWhole(this.#answer, this.exchange.answer);
    else this.#answer.textContent = this.exchange.answer;
    this.#root.ariaBusy = "false";
  }

  #flush(): void {
    const text = this.#pending;
    this.#pending = "";
    if (!text) return;
    this.#showDetails();
    if (this.#stream) {
      this.#stream.append(text);
      return;
    }
    this.#answer.append(text);
    markdown().then((library) => {
      if (!library || this.#stream || this.#root.ariaBusy !== "true") return;
      const shown = this.#answer.textContent;
      this.#stream = new library.MarkdownStream(this.#answer);
      this.#stream.append(shown);
    });
  }

  #showDetails(): void {
    for (const name of ["model", "speed", "note", "error"] as const) {
      find(`.${name}`, this.#after).textContent = this.exchange[name] ?? "";
    }
    find(".copy", this.#after).hidden = !this.exchange.answer;
  }

  #part(selector: string): HTMLElement {
    return find(selector, this.#root);
  }
}

/** Leading exchanges that are on the page already stay: another tab's reply comes here each second. */
export function showTranscript(exchanges: Exchange[], actions: Actions): void {
  const changed = views.findIndex((view, at) => JSON.stringify(view.exchange) !== JSON.stringify(exchanges[at]));
  if (changed >= 0) for (const view of views.splice(changed)) view.remove();
  for (const [at, exchange] of exchanges.entries()) {
    if (views[at]) views[at].exchange = exchange;
    else new ExchangeView(exchange, actions);
  }
  scrollToEnd();
}

function scrollToEnd(): void {
  following = true;
  page.scroller.scrollTop = page.scroller.scrollHeight;
}

// Only the reader scrolls up, so that is when the page stops following the text.
page.scroller.addEventListener("scroll", () => {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  following = scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
});
const resized = new ResizeObserver(() => following && scrollToEnd());
resized.observe(page.transcript);
resized.observe(page.scroller);

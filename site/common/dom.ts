/** Building and finding elements. Text goes in as text nodes, never as markup. */

type Tags = HTMLElementTagNameMap;

export function element<T extends keyof Tags>(
  tag: T,
  properties: Partial<Tags[T]> = {},
  ...children: (Node | string)[]
): Tags[T] {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** For what the page's own HTML is known to hold. */
export function find<T extends Element = HTMLElement>(selector: string, within: ParentNode = document): T {
  return within.querySelector(selector) as T;
}

export function fromTemplate(selector: string): HTMLElement {
  return document.importNode(find<HTMLTemplateElement>(selector).content, true).firstElementChild as HTMLElement;
}

/** Has a screen reader say it. */
export function announce(text: string): void {
  find("#announcer").textContent = text;
}

export function showError(error: unknown): void {
  find("#error").textContent = messageOf(error);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Plain HTTP has no clipboard API, and the older command works everywhere. */
export function copy(text: string, button: HTMLElement): void {
  const write = (event: ClipboardEvent) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
    button.classList.add("copied");
    setTimeout(() => button.classList.remove("copied"), 1500);
    announce("Copied");
  };
  const done = new AbortController();
  document.addEventListener("copy", write, { signal: done.signal });
  // With nothing selected, Safari copies only if this is cancelled.
  document.addEventListener("beforecopy", (event) => event.preventDefault(), { signal: done.signal });
  document.execCommand("copy");
  done.abort();
}

export function saveJson(download: string, value: unknown): void {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value, null, 2)], { type: "application/json" }));
  element("a", { href, download }).click();
  setTimeout(URL.revokeObjectURL, 60_000, href);
}

/** The parts of index.html that several modules use. */

import { find } from "../common/dom.ts";

export const page = {
  scroller: find("#scroller"),
  transcript: find("#transcript"),
  message: find<HTMLTextAreaElement>("#message"),
  sidebar: find("#sidebar"),
};

/** On a phone Enter makes a new line, and focusing a field would cover the page with a keyboard. */
const touch = matchMedia("(pointer: coarse)");

export function focusComposer(): void {
  (touch.matches ? page.scroller : page.message).focus();
}

export function submitOnEnter(field: HTMLTextAreaElement, submit: () => void): void {
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, which only its key code gives away.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229 || touch.matches) return;
    event.preventDefault();
    submit();
  });
}

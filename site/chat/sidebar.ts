/** The list of saved conversations. */

import { find, fromTemplate, saveJson } from "../common/dom.ts";
import { type Chat, chats, unsaved } from "./chats.ts";

const TITLE_LENGTH = 80;

const list = find("#chats");
const undo = find("#undo");
let shown = "";

export function titleOf(chat: Chat): string {
  return chat.exchanges[0]?.question.slice(0, TITLE_LENGTH) ?? "";
}

export function showChats(current: Chat, remove: (chat: Chat) => void): void {
  find("#unsaved").hidden = !unsaved.size;
  const sorted = [...chats.values()].sort((a, b) => b.updated - a.updated);
  // A reply is saved as it streams, which must not take the focus from the list.
  const contents = `${current.id} ${sorted.map((chat) => chat.id + titleOf(chat))}`;
  if (contents === shown) return;
  shown = contents;
  list.replaceChildren();
  for (const chat of sorted) {
    const [item, id, title] = [fromTemplate("#chat-item"), chat.id, titleOf(chat)];
    const ariaCurrent = id === current.id ? "page" : null;
    Object.assign(find("a", item), { href: `#${id}`, textContent: title, ariaCurrent });
    Object.assign(find("button", item), { ariaLabel: `Delete ${title}`, onclick: () => remove(chats.get(id) ?? chat) });
    list.append(item);
  }
}

export function offerUndo(chat: Chat): void {
  undo.hidden = false;
  undo.focus();
  undo.onclick = () => {
    chat.save();
    undo.hidden = true;
    find("a", list).focus();
  };
}

for (const button of document.querySelectorAll(".export")) {
  button.addEventListener("click", () => saveJson("chats.json", [...chats.values()]));
}

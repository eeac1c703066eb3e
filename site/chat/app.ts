/** The chat page: runs one task at a time, and keeps the controls in step with it. */

import { announce, find, showError } from "../common/dom.ts";
import { startServiceWorker } from "../common/offline.ts";
import { read, write } from "../common/storage.ts";
import { Chat, chats, unsaved, watchChats } from "./chats.ts";
import { focusComposer, page, submitOnEnter } from "./elements.ts";
import { loadModel, refreshModels, showModel, startPicker } from "./picker.ts";
import { reply } from "./reply.ts";
import { offerUndo, showChats, titleOf } from "./sidebar.ts";
import { type Actions, ExchangeView, showTranscript } from "./transcript.ts";

const send = find<HTMLButtonElement>("#send");
let chat = new Chat();
let running: { stop: AbortController; done: Promise<void>; answers: boolean } | undefined;

const actions: Actions = {
  regenerate(view) {
    focusComposer();
    run((signal) => reply(chat, view, signal), true);
  },
  edit({ exchange }, question) {
    if (running?.answers) return;
    const index = chat.exchanges.indexOf(exchange);
    if (index === chat.exchanges.length - 1) {
      chat.exchanges.pop();
    } else {
      chat = new Chat(structuredClone(chat.exchanges.slice(0, index)));
      announce("This is now a new chat. The earlier one is still saved.");
    }
    showTranscript(chat.exchanges, actions);
    focusComposer();
    ask(question);
  },
};

/** An answer takes over from a load that is under way, and can stop it too. */
function run(task: (signal: AbortSignal) => Promise<unknown>, answers: boolean): void {
  const [earlier, stop] = [running, running?.stop ?? new AbortController()];
  const finish = async () => {
    await earlier?.done;
    await task(stop.signal).catch((error) => stop.signal.aborted || showError(error));
    showModel();
    refreshModels().catch(showError);
    if (running?.done !== done) return;
    running = undefined;
    showBusy();
  };
  showError("");
  const done = finish();
  running = { stop, done, answers };
  showBusy();
}

async function interrupt(): Promise<void> {
  running?.stop.abort();
  await running?.done;
}

function ask(question: string): void {
  const exchange = { question, answer: "" };
  chat.exchanges.push(exchange);
  const view = new ExchangeView(exchange, actions);
  view.start();
  run((signal) => reply(chat, view, signal), true);
  chat.save();
}

function submit(): void {
  const question = page.message.value.trim();
  if (!question || running?.answers || send.disabled) return;
  page.message.value = "";
  ask(question);
}

function showBusy(): void {
  document.body.classList.toggle("busy", Boolean(running?.answers));
  send.ariaLabel = send.title = running?.answers ? "Stop" : "Send";
}

async function open(id: string): Promise<void> {
  if (running?.answers) await interrupt();
  chat = chats.get(id) ?? new Chat();
  showTranscript(chat.exchanges, actions);
  chatsChanged();
}

async function remove(removed: Chat): Promise<void> {
  if (removed.id === chat.id) await open("");
  removed.remove();
  offerUndo(removed);
}

function chatsChanged(): void {
  const latest = chats.get(chat.id) ?? chat;
  // Another tab has added to it. A tab that is at work on it keeps its own version, which becomes a new chat.
  if (latest !== chat && !running?.answers && !unsaved.has(chat) && !find(".editing")) {
    chat = latest;
    showTranscript(chat.exchanges, actions);
  }
  const hash = chats.has(chat.id) ? `#${chat.id}` : "";
  if (hash !== location.hash) history.replaceState(null, "", hash || location.pathname + location.search);
  document.title = hash ? `${titleOf(chat)} · kilnlm` : "kilnlm";
  showChats(chat, remove);
}

async function start(): Promise<void> {
  page.message.value ||= read("draft", "sessionStorage") ?? "";
  addEventListener("pagehide", () => {
    write("draft", page.message.value, "sessionStorage");
    if (running?.answers) chat.save();
  });
  await startServiceWorker();
  watchChats(chatsChanged);
  await open(location.hash.slice(1));
  addEventListener("hashchange", ({ newURL }) => open(new URL(newURL).hash.slice(1)));
  const leaveSidebar = ({ target }: Event) => {
    if (!(target as Element).closest("a, .new-chat")) return;
    page.sidebar.togglePopover(false);
    focusComposer();
  };
  page.sidebar.addEventListener("click", leaveSidebar);
  for (const button of document.querySelectorAll(".new-chat")) {
    button.addEventListener("click", () => open("").then(focusComposer));
  }
  await startPicker(interrupt);

  submitOnEnter(page.message, submit);
  send.addEventListener("click", () => (running?.answers ? interrupt() : submit()));
  find("#composer").addEventListener("keydown", ({ key }) => key === "Escape" && interrupt());
  find("#cancel").addEventListener("click", () => interrupt().then(focusComposer));
  find("#load").addEventListener("click", () => {
    focusComposer();
    run(loadModel, false);
  });
  for (const button of document.querySelectorAll("#suggestions button")) {
    button.addEventListener("click", () => {
      focusComposer();
      ask(button.textContent);
    });
  }
  for (const control of document.querySelectorAll("[disabled]")) control.removeAttribute("disabled");
}

start().catch(showError);

/** The chat page: runs one task at a time, and keeps the controls in step with it. */

import { page } from "./elements.ts";
import { detectDevice, type Message, type Model } from "./kilnlm.js";
import { ModelPicker } from "./picker.ts";
import { Speedometer } from "./speed.ts";
import { clearTranscript, messages, Turn } from "./transcript.ts";

let running: { stop: AbortController; done: Promise<void> } | undefined;

function run(task: (signal: AbortSignal) => Promise<unknown>): void {
  if (running) return;
  const stop = new AbortController();
  const finish = async () => {
    try {
      await task(stop.signal);
    } catch (error) {
      if (!stop.signal.aborted) showError(error);
    }
    running = undefined;
    showBusy(false);
  };
  page.error.hidden = true;
  showBusy(true);
  running = { stop, done: finish() };
}

async function send(picker: ModelPicker, text: string, signal: AbortSignal): Promise<void> {
  if (page.message.value.trim() === text) page.message.value = "";
  page.speed.textContent = "";
  const question = new Turn("user", text);
  const conversation = messages();
  const answer = new Turn("assistant");
  try {
    await reply(await picker.model(signal), picker, conversation, answer, signal);
  } catch (error) {
    // A message that got no answer goes back to the box, so that the turns still alternate.
    if (!answer.text) {
      question.remove();
      answer.remove();
      page.message.value ||= text;
    }
    throw error;
  } finally {
    answer.finish();
  }
}

async function reply(model: Model, picker: ModelPicker, conversation: Message[], answer: Turn, signal: AbortSignal) {
  const speed = new Speedometer();
  const prompt = await model.template.encode(conversation);
  const { context_length } = model.info;
  const full = new Error(`The model’s context of ${context_length} tokens is full. Start a new chat, or say less.`);
  if (prompt.length >= context_length) throw full;
  try {
    for await (const { text, token_ids, finish_reason } of model.generate(prompt, { signal })) {
      speed.count(token_ids.length);
      answer.append(text);
      page.speed.textContent = speed.toString();
      if (finish_reason === "length") showError(full);
    }
  } catch (error) {
    // The prompt was sound, so the device has failed. The next message loads the model afresh.
    if (!signal.aborted) picker.unload();
    throw error;
  }
}

async function newChat(): Promise<void> {
  running?.stop.abort();
  await running?.done;
  clearTranscript();
  page.error.hidden = true;
  page.speed.textContent = "";
  page.message.focus();
}

function showBusy(busy: boolean): void {
  const stopHadFocus = document.activeElement === page.stop;
  page.models.disabled = page.suggestions.disabled = page.send.hidden = busy;
  page.stop.hidden = !busy;
  if (stopHadFocus) page.message.focus();
}

function showError(error: unknown): void {
  page.error.textContent = error instanceof Error ? error.message : String(error);
  page.error.hidden = false;
}

async function start(): Promise<void> {
  const device = await detectDevice();
  page.device.textContent = `${device.software ? "Software adapter" : "GPU"}: ${device.description}`;
  page.software.hidden = !device.software;
  const picker = await ModelPicker.open();
  const ask = (text: string) => {
    if (text.trim()) run((signal) => send(picker, text.trim(), signal));
  };

  page.composer.addEventListener("submit", (event) => {
    event.preventDefault();
    ask(page.message.value);
  });
  page.message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask(page.message.value);
  });
  for (const suggestion of page.suggestions.elements) {
    suggestion.addEventListener("click", () => ask(suggestion.textContent));
  }
  page.load.addEventListener("click", () => run((signal) => picker.model(signal)));
  page.stop.addEventListener("click", () => running?.stop.abort());
  page.newChat.addEventListener("click", newChat);
  page.message.disabled = page.send.disabled = page.newChat.disabled = false;
  showBusy(false);
}

start().catch(showError);

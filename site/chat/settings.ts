/** The settings dialog. A setting that is empty is left to the model. */

import { find } from "../common/dom.ts";
import { read, write } from "../common/storage.ts";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"] as const;
type Name = (typeof NUMBERS)[number] | "system" | "device" | "theme" | "key";
export type Options = Partial<Record<(typeof NUMBERS)[number], number>>;

const dialog = find<HTMLDialogElement>("#settings");
const fields = dialog.querySelectorAll<HTMLInputElement>("[name]");
export const settings = {} as Record<Name, string>;

/** The API key lasts only as long as the tab. */
const areaOf = (name: string) => (name === "key" ? "sessionStorage" : "localStorage");

export function samplingOptions(): Options {
  return Object.fromEntries(NUMBERS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]));
}

export function openSettings(focus?: Name): void {
  for (const field of fields) field.value = settings[field.name as Name];
  dialog.showModal();
  if (focus) find(`[name=${focus}]`, dialog).focus();
}

function take({ name, value }: HTMLInputElement): void {
  settings[name as Name] = value.trim();
  document.documentElement.style.colorScheme = settings.theme ?? "";
}

for (const field of fields) {
  field.value = read(field.name, areaOf(field.name)) ?? "";
  take(field);
  field.addEventListener("input", () => {
    if (!field.checkValidity()) return;
    take(field);
    write(field.name, field.value, areaOf(field.name));
  });
}
find("#open-settings").addEventListener("click", () => openSettings());

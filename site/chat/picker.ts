/** The site's models: which one is chosen, whether it is loaded, and where it runs. */

import { announce, find, fromTemplate, messageOf, showError } from "../common/dom.ts";
import { endProgress, showProgress } from "../common/download.ts";
import { describeDevice, fetchListings, type Listing, size } from "../common/listings.ts";
import { read, write } from "../common/storage.ts";
import type { LoadOptions, Model } from "../kilnlm.js";
import { settings } from "./settings.ts";

/** Chatting through a server needs none of it. */
const runtime = () => import("../kilnlm.js");

const dialog = find<HTMLDialogElement>("#picker");
/** A model that can run in both places is here twice: with its `api`, and with its `url`. */
let offers: Listing[] = [];
let chosen: Listing;
let loaded: { model: Model; device: string } | undefined;
/** By the absolute address of a model's folder. */
let cached = new Map<string, { bytes: number; cached: number }>();
let detected = "";

const keyOf = ({ name, api }: Listing) => `${api ?? ""}${name}`;
const cacheOf = ({ url }: Listing) => (url ? cached.get(new URL(url, location.href).href) : undefined);

export const chosenModel = () => chosen;

/** `interrupt` ends whatever is using the model. */
export async function startPicker(interrupt: () => Promise<unknown>): Promise<void> {
  offers = (await fetchListings()).flatMap(({ api, ...listing }) => [
    ...(api ? [{ ...listing, url: null, api }] : []),
    ...(listing.url ? [listing] : []),
  ]);
  const first = offers.find((offer) => keyOf(offer) === read("model")) ?? offers[0];
  if (!first) throw new Error("This site has no models. Add one with kilnlm site.");
  chosen = first;
  const change = async (work: () => unknown, unloads: boolean) => {
    if (unloads) await interrupt().then(unload);
    await work();
    await refreshModels();
  };
  find("#models").append(...offers.map((offer) => itemFor(offer, change)));
  find("#open-picker").addEventListener("click", () => {
    dialog.showModal();
    find(":checked", dialog).focus();
    refreshModels().catch(showError);
  });
  find("#key-field").hidden = !offers.some(({ api }) => api);
  find("#device-field").hidden = find("#benchmark").hidden = !offers.some(({ url }) => url);
  showModel();
  // The visitor need not wait for the runtime to arrive.
  refreshModels().catch(showError);
}

/** The chosen model, downloaded first if need be. */
export async function loadModel(signal: AbortSignal): Promise<Model> {
  if (loaded?.device === settings.device) return loaded.model;
  await unload();
  const { name, bytes, url } = chosen;
  const onProgress: LoadOptions["onProgress"] = (progress) => {
    // It is called again if the model reloads after losing its device.
    find("#download").hidden = false;
    find("#load").hidden = true;
    showProgress(progress);
  };
  onProgress({ loaded: 0, cached: 0, total: bytes });
  announce(`Loading ${name}`);
  const device = settings.device as LoadOptions["device"];
  const model = await (await runtime()).load(url ?? "", { device: device || "auto", signal, onProgress });
  loaded = { model, device: settings.device };
  showModel();
  announce(`${name} is ready`);
  return model;
}

export async function refreshModels(): Promise<void> {
  if (chosen.url || (dialog.open && offers.some(({ url }) => url))) {
    const { listCachedModels, detectDevice } = await runtime();
    cached = new Map((await listCachedModels()).map((entry) => [entry.url, entry]));
    if (!detected) detectDevice().then(describeDevice, messageOf).then(showDetected);
  }
  for (const [index, offer] of offers.entries()) {
    const item = find(`#models > :nth-child(${index + 1})`);
    find("small", item).textContent = stateOf(offer);
    find("button", item).hidden = !cacheOf(offer)?.cached;
  }
  if (find("#progress").hidden) showModel();
}

function showDetected(device: string): void {
  detected = device;
  if (find("#progress").hidden) showModel();
}

export function showModel(): void {
  const { name, api } = chosen;
  const info = loaded?.model.info;
  find("#model-name").textContent = find("#download-name").textContent = name;
  find("#download").hidden = Boolean(api || info);
  find("#load").hidden = false;
  endProgress(stateOf(chosen));
  const expected = settings.device ? "" : detected;
  find("#device").textContent = api ? `Server · ${location.host}` : info ? describeDevice(info.device) : expected;
  find("#fallback").textContent = info?.fallback ? `The GPU is not in use. ${info.fallback}` : "";
  document.body.classList.toggle("remote", Boolean(api));
  document.body.classList.toggle("ready", Boolean(api || info));
}

function stateOf(offer: Listing): string {
  if (offer.api) return "Runs on the server";
  const { bytes, cached } = cacheOf(offer) ?? { bytes: offer.bytes, cached: 0 };
  if (!cached) return `${size(bytes)} to download`;
  return `${size(bytes)} · ${cached < bytes ? `${size(cached)} so far` : "downloaded"}`;
}

function itemFor(offer: Listing, change: (work: () => unknown, unloads: boolean) => Promise<void>): HTMLElement {
  const item = fromTemplate("#model-item");
  const radio = find<HTMLInputElement>("input", item);
  const choose = () => {
    chosen = offer;
    write("model", keyOf(offer));
  };
  const remove = async () => {
    radio.focus();
    await (await runtime()).deleteCachedModel(offer.url ?? "");
  };
  find("b", item).textContent = offer.name;
  Object.assign(radio, { checked: offer === chosen, onchange: () => change(choose, true).catch(showError) });
  Object.assign(find("button", item), {
    ariaLabel: `Remove ${offer.name} from this device`,
    onclick: () => change(remove, offer === chosen).catch(showError),
  });
  return item;
}

export async function unload(): Promise<void> {
  const model = loaded?.model;
  loaded = undefined;
  await model?.dispose();
}

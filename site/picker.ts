/** The site's models: which one is chosen, and its download. */

import { page } from "./elements.ts";
import { load, type Model, type Progress } from "./kilnlm.js";

/** One entry of the models.json that `kilnlm site` writes. */
interface Listing {
  name: string;
  url: string;
  bytes: number;
}

export class ModelPicker {
  #model: Model | undefined;

  private constructor(private readonly listings: [Listing, ...Listing[]]) {
    page.models.append(...listings.map(({ name, bytes }) => new Option(`${name} · ${megabytes(bytes)}`)));
    page.models.addEventListener("change", () => this.unload());
    this.#offer();
  }

  static async open(): Promise<ModelPicker> {
    const response = await fetch("models.json", { cache: "no-cache" });
    if (!response.ok) throw new Error(`Cannot read models.json: the server answered ${response.status}.`);
    const [first, ...others]: Listing[] = await response.json();
    if (!first) throw new Error("This site has no models. Add one with kilnlm site.");
    return new ModelPicker([first, ...others]);
  }

  /** The chosen model, downloaded first if need be. */
  async model(signal: AbortSignal): Promise<Model> {
    if (this.#model) return this.#model;
    page.load.hidden = true;
    page.progress.hidden = false;
    showProgress({ loaded: 0, total: this.#chosen.bytes });
    try {
      this.#model = await load(this.#chosen.url, { signal, onProgress: showProgress });
      page.download.hidden = true;
      return this.#model;
    } catch (error) {
      this.#offer();
      throw error;
    }
  }

  unload(): void {
    this.#model?.dispose();
    this.#model = undefined;
    this.#offer();
  }

  get #chosen(): Listing {
    return this.listings[page.models.selectedIndex] ?? this.listings[0];
  }

  #offer(): void {
    page.downloadName.textContent = this.#chosen.name;
    page.downloadStatus.textContent = `${megabytes(this.#chosen.bytes)} to download`;
    page.download.hidden = page.load.hidden = false;
    page.progress.hidden = true;
  }
}

function showProgress({ loaded, total }: Progress): void {
  page.progress.value = loaded / total;
  page.downloadStatus.textContent =
    loaded < total ? `${megabytes(loaded)} of ${megabytes(total)}` : "Preparing the kernels…";
}

function megabytes(bytes: number): string {
  return `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB`;
}

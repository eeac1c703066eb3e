/** Brings a model onto a device: at first, and again whenever that device is lost. */

import { Artifact, type LoadHooks, type Manifest, textPaths } from "./artifact.ts";
import type { DeviceInfo, LoadableDevice } from "./device.ts";
import { DeviceError, messageOf } from "./errors.ts";
import { bytesOf, ModelCache } from "./files/cache.ts";
import { readManifest } from "./files/manifest.ts";
import type { Source } from "./files/source.ts";
import type { Plan } from "./plan.ts";
import { unlessAborted } from "./promises.ts";
import { bothFailed, chooseTargets, type DeviceOptions, devicePaths, openDevice } from "./targets.ts";
import type { Outcomes } from "./tuning/records.ts";

export interface Settings extends DeviceOptions {
  /** Whether a browser keeps the files, and looks for them there. It does unless this is false. */
  cache?: boolean;
}

export interface ModelSummary {
  name: string;
  quant: string;
  context_length: number;
  device: DeviceInfo;
  /** Why `"auto"` did not take the GPU. */
  fallback?: string;
}

export interface ModelDescription extends ModelSummary {
  /** The size of the files that a load needs, and how much of that is in the cache. */
  bytes: number;
  cached: number;
}

export interface Started {
  summary: ModelSummary;
  device: LoadableDevice;
  /** With the chosen variants in place. */
  plan: Plan;
  choices: Outcomes;
}

/** Given the tokenizer and the chat templates, while the weights are still on their way. */
export type TextHandler = (texts: Awaited<ReturnType<Artifact["texts"]>>) => void;

export class Loader {
  private constructor(
    readonly manifest: Manifest,
    private readonly source: Source,
    private readonly settings: Settings,
    private readonly cache: ModelCache | undefined,
  ) {}

  static async open(source: Source, settings: Settings, signal: AbortSignal): Promise<Loader> {
    const cache = settings.cache === false ? undefined : await ModelCache.open(source.url);
    return new Loader(await readManifest(source, await cache?.manifest(), signal), source, settings, cache);
  }

  async describe(): Promise<ModelDescription> {
    const { devices, fallback } = await chooseTargets(this.settings, this.manifest);
    const paths = this.#paths(devices[0]);
    const cached = (await this.cache?.cachedBytes(this.manifest, paths)) ?? 0;
    return { ...this.#summary(devices[0], fallback), bytes: bytesOf(this.manifest, paths), cached };
  }

  /** Starts the first device that can hold and run the model. */
  async start(hooks: LoadHooks, onText?: TextHandler): Promise<Started> {
    const { devices, fallback } = await chooseTargets(this.settings, this.manifest);
    const [first, second] = devices;
    try {
      return await this.#startOn(first, fallback, hooks, onText);
    } catch (error) {
      if (second && error instanceof DeviceError) return this.#startOn(second, messageOf(error), hooks, onText);
      throw error;
    }
  }

  async #startOn(
    info: DeviceInfo,
    fallback: string | undefined,
    hooks: LoadHooks,
    onText?: TextHandler,
  ): Promise<Started> {
    const { manifest, cache, settings } = this;
    const ended = new AbortController();
    const signal = AbortSignal.any([hooks.signal, ended.signal]);
    const paths = onText ? this.#paths(info) : devicePaths(manifest, info, settings);
    const artifact = new Artifact(manifest, paths, this.source, cache, { ...hooks, signal });
    const device = await openDevice(info, settings);
    const work = async () => {
      signal.throwIfAborted();
      // Only a first load is recorded: by the time of another, the user may have deleted or updated the model.
      if (onText) await cache?.begin(manifest, paths);
      const plan: Plan = JSON.parse(await artifact.text(`${info.name}/plan.json`));
      const [started] = await Promise.all([device.start(artifact, plan), onText && artifact.texts().then(onText)]);
      if (onText) await cache?.finish(manifest, paths);
      return started;
    };
    try {
      return { ...(await unlessAborted(work(), signal)), device, summary: this.#summary(device.info, fallback) };
    } catch (error) {
      ended.abort();
      device.close();
      throw error instanceof DeviceError ? bothFailed(fallback, error) : error;
    }
  }

  #paths(info: DeviceInfo): string[] {
    return [...textPaths(this.manifest), ...devicePaths(this.manifest, info, this.settings)];
  }

  #summary(device: DeviceInfo, fallback?: string): ModelSummary {
    const { name, quant, context_length } = this.manifest;
    return { name, quant, context_length, device, ...(fallback && { fallback }) };
  }
}

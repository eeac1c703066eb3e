/** The public API, built as kilnlm.js. docs/browser.md describes it. */

import { serveBackend } from "./connection.ts";
import { spawned } from "./spawn.ts";
import { serveThread } from "./wasm/thread.ts";

export type { Progress } from "./artifact.ts";
export type { ModelInfo } from "./backend.ts";
export type * from "./completions.ts";
export type { DeviceInfo } from "./device.ts";
export {
  ArtifactError,
  ContextLengthError,
  DeviceError,
  DeviceLostError,
  DisposedError,
  DownloadError,
  KilnError,
  OutOfMemoryError,
} from "./errors.ts";
export { type CachedModel, deleteCachedModel, listCachedModels } from "./files/cache.ts";
export type { Fetch, ModelSource } from "./files/source.ts";
export { describeModel, detectDevice, type LoadOptions, load } from "./load.ts";
export type { ModelDescription } from "./loader.ts";
export type { Model, Model as MLCEngineInterface, StreamOptions } from "./model.ts";
export type { KernelTime } from "./profile.ts";
export type { ModelTemplate } from "./prompts.ts";
export type { ToolCall } from "./structured/calls.ts";
export type { ResponseFormat, Tool } from "./structured/shape.ts";
export type { Chunk, GenerateOptions, Message, Message as ChatCompletionMessageParam } from "./text/generation.ts";
export type { Logprobs } from "./text/vocabulary.ts";
export type { Outcome } from "./tuning/tuner.ts";

const worker = spawned();
if (worker) (worker.role === "backend" ? serveBackend : serveThread)(worker.port);

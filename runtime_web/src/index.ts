/** The public API, built as kilnlm.js. docs/browser.md describes it. */

import { WORKER_NAME } from "./connection.ts";
import { serve } from "./worker.ts";

export type { Progress } from "./artifact.ts";
export type { ModelInfo } from "./backend.ts";
export type { ChatCompletion, ChatCompletionChunk, ChatCompletionRequest, Usage } from "./completions.ts";
export type { DeviceInfo } from "./device.ts";
export { KilnError } from "./errors.ts";
export { type LoadOptions, load, type Model, type StreamOptions } from "./model.ts";
export type { Chunk, GenerateOptions, Message } from "./text/generation.ts";
export type { Outcome } from "./tuning/tuner.ts";
export { detectDevice } from "./webgpu/adapter.ts";

// The bundle is its own worker script: one file to host and to fetch, and the two sides cannot differ in version.
if ("WorkerGlobalScope" in globalThis && self.name === WORKER_NAME) serve();

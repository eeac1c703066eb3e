/** An expected failure, whose message names the cause and can be shown as it is. A bad request is a plain one. */
export class KilnError extends Error {
  override name = "KilnError";
}

/** A file could not be fetched whole, even after trying again. */
export class DownloadError extends KilnError {
  override name = "DownloadError";
}

/** The files are not a model that this runtime can run. */
export class ArtifactError extends KilnError {
  override name = "ArtifactError";
}

/** There is no such device, or it cannot run the model. */
export class DeviceError extends KilnError {
  override name = "DeviceError";
}

export class OutOfMemoryError extends DeviceError {
  override name = "OutOfMemoryError";
}

/** The device stopped working. The next request loads the model again. */
export class DeviceLostError extends DeviceError {
  override name = "DeviceLostError";
}

export class ContextLengthError extends KilnError {
  override name = "ContextLengthError";
}

export class DisposedError extends KilnError {
  override name = "DisposedError";
}

/** By name, which is how an error's class crosses from one thread to another. */
export const ERROR_CLASSES: Record<string, typeof KilnError> = {
  KilnError,
  DownloadError,
  ArtifactError,
  DeviceError,
  OutOfMemoryError,
  DeviceLostError,
  ContextLengthError,
  DisposedError,
};

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Passes on the result of looking up a name that an artifact refers to, which a damaged one may not define. */
export function defined<T>(value: T | undefined, name: string): T {
  if (value === undefined) throw new ArtifactError(`The model refers to ${name}, which it lacks. Compile it again.`);
  return value;
}

export function disposed(): KilnError {
  return new DisposedError("The model has been disposed of. Load it again.");
}

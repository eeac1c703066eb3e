/** An expected failure, whose message names the cause and can be shown as it is. */
export class KilnError extends Error {
  override name = "KilnError";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Passes on the result of looking up a name that an artifact refers to, which a damaged one may not define. */
export function defined<T>(value: T | undefined, name: string): T {
  if (value === undefined) throw new KilnError(`The model refers to ${name}, which it lacks. Compile it again.`);
  return value;
}

export function disposed(): KilnError {
  return new KilnError("The model has been disposed of. Load it again.");
}

/** An expected failure, whose message names the cause and can be shown as it is. */
export class KilnError extends Error {
  override name = "KilnError";
}

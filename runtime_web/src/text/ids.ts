/** Letters and digits only, as Mistral's templates demand of a call's id. Plain-HTTP pages have no `randomUUID`. */
export function randomId(length: number): string {
  return Array.from(crypto.getRandomValues(new Uint32Array(length)), (word) => (word % 36).toString(36)).join("");
}

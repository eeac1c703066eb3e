import type { Chunk, Sampling, TokenSource } from "../src/text/generation.ts";

/** Stands in for the engine: gives a fixed reply, and keeps the settings that it was given. */
export class ScriptedSource implements TokenSource {
  sampling?: Sampling;
  open = false;

  constructor(public reply: number[]) {}

  async *generate(_prompt: number[], sampling: Sampling, maxTokens: number) {
    this.sampling = sampling;
    this.open = true;
    try {
      yield* this.reply.slice(0, maxTokens);
    } finally {
      this.open = false;
    }
  }
}

export async function collect(stream: AsyncIterable<Chunk>): Promise<Chunk[]> {
  const chunks = [];
  for await (const chunk of stream) chunks.push(chunk);
  return chunks;
}

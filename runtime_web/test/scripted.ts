import type { Request, Sampling } from "../src/sampling.ts";
import type { Chunk, TokenSource } from "../src/text/generation.ts";

/** Stands in for the engine: gives a fixed reply, and keeps the settings that it was given. */
export class ScriptedSource implements TokenSource {
  sampling?: Sampling;
  open = false;

  constructor(public reply: number[]) {}

  async *generate({ sampling, maxTokens }: Request) {
    this.sampling = sampling;
    this.open = true;
    try {
      yield* this.reply.slice(0, maxTokens).map((token) => ({ token }));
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

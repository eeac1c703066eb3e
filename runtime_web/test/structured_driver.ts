/** Answers tests/structured_cases.py: requests on stdin, and this runtime's replies or refusals on stdout. */

import { json } from "node:stream/consumers";
import { KilnError } from "../src/errors.ts";
import { Generator } from "../src/text/generation.ts";
import { joinChunks } from "../src/text/reply.ts";
import { collect, isSet, seeded } from "./scripted.ts";

const random = seeded(0);
const answers = [];
for (const { files, weights, requests } of await json(process.stdin)) {
  let script: number[] | null;
  const generator = new Generator(...files, {
    async *generate({ constraint }) {
      for (let at = 0; ; at++) {
        const mask = await constraint?.mask();
        const token = script?.[at] ?? pick(weights.map((weight, id) => (isSet(mask, id) ? weight : 0)));
        yield { token };
        constraint?.accept(token);
      }
    },
  });
  for (const { messages, options, reply } of requests) {
    script = reply;
    try {
      const { prompt, chunks } = await generator.open({ messages }, options);
      const { text, tool_calls, finish_reason } = joinChunks(await collect(chunks));
      answers.push({ prompt, text, calls: tool_calls.map((call) => call.function), finish_reason });
    } catch (error) {
      if (!(error instanceof KilnError)) throw error;
      answers.push({ error: error.message });
    }
  }
}
console.log(JSON.stringify(answers));

function pick(weights: number[]): number {
  let left = random() * weights.reduce((sum, weight) => sum + weight);
  return weights.findIndex((weight) => {
    left -= weight;
    return left < 0;
  });
}

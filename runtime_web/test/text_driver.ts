/** Answers tests/test_text_parity.py: JSON inputs on stdin, what this runtime makes of them on stdout. */

import { json } from "node:stream/consumers";
import { Generator } from "../src/text/generation.ts";
import { collect, ScriptedSource } from "./scripted.ts";

const { manifest, tokenizer, template, texts, chats, replies, sources = [] } = await json(process.stdin);
const source = new ScriptedSource([]);
const generator = new Generator(manifest, tokenizer, template, source);
const pieces = [];
for (const reply of replies) {
  source.reply = reply;
  const chunks = await collect((await generator.open([0], { max_tokens: reply.length, ignore_eos: true })).chunks);
  pieces.push(chunks.map((chunk) => chunk.text));
}
console.log(
  JSON.stringify({
    texts: texts.map((text) => generator.encodePrompt(text)),
    chats: chats.map((messages) => generator.template.encode(messages)),
    replies: pieces,
    sources: sources.map((text) => {
      const { template } = new Generator(manifest, tokenizer, text, source);
      return chats.map((messages) => template.render(messages));
    }),
  }),
);

/** Answers tests/test_template.py: calls to templates on stdin, their results on stdout. */

import { json } from "node:stream/consumers";
import { KilnError } from "../src/errors.ts";
import { ChatTemplate } from "../src/text/template.ts";
import { Tokenizer } from "../src/text/tokenizer.ts";

const { tokenizers, jobs } = await json(process.stdin);
const results = jobs.map(({ model, manifest, template: source, calls }) => {
  const tokenizer = new Tokenizer(tokenizers[model], manifest.stop_token_ids, manifest.context_length);
  const template = new ChatTemplate(source, manifest.special_tokens, tokenizer);
  return calls.map(([name, ...given]) => {
    const member = template[name.replace(/_(.)/g, (_, letter) => letter.toUpperCase())];
    try {
      return typeof member === "function" ? member.apply(template, given) : member;
    } catch (error) {
      if (error instanceof KilnError) return { error: error.message };
      throw error;
    }
  });
});
console.log(JSON.stringify(results));

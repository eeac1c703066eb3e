// deno run --allow-read --allow-sys deno.ts MODEL PROMPT

import { load } from "kilnlm";

const [folder, content] = Deno.args;
const model = await load(folder);
const messages = [{ role: "user", content }];
const reply = await model.chat.completions.create({ messages, temperature: 0, max_tokens: 32 });
console.log(reply.choices[0].message.content);
await model.dispose();

// node node.js MODEL PROMPT

import { load } from "kilnlm";

const [folder, content] = process.argv.slice(2);
const model = await load(folder);
const request = { messages: [{ role: "user", content }], temperature: 0, max_tokens: 32, stream: true };
for await (const chunk of await model.chat.completions.create(request)) {
  process.stdout.write(chunk.choices[0].delta.content ?? "");
}
await model.dispose();

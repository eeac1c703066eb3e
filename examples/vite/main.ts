import { load } from "kilnlm";

const progress = document.getElementsByTagName("progress")[0];
const output = document.getElementsByTagName("output")[0];

const model = await load("model/", {
  onProgress({ loaded, total }) {
    progress.value = loaded / total;
  },
});
const messages = [{ role: "user", content: "Why is the sky blue?" }];
const chunks = await model.chat.completions.create({ messages, temperature: 0, max_tokens: 32, stream: true });
for await (const chunk of chunks) output.append(chunk.choices[0]?.delta.content ?? "");
progress.remove();

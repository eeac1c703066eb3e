import { KilnError, load } from "kilnlm";
// An edge runtime compiles WebAssembly only when it is deployed.
import wasm from "../public/model/wasm/simd.wasm";

export default { fetch: (request, env) => env.CHAT.getByName("chat").fetch(request) };

/** A Durable Object, because a plain worker's requests may not wait on one another's work. */
export class Chat {
  constructor(state, env) {
    state.blockConcurrencyWhile(async () => {
      this.model = await load("https://assets/model/", { wasm, fetch: (url, init) => env.ASSETS.fetch(url, init) });
    });
  }

  async fetch(request) {
    try {
      return Response.json(await this.model.chat.completions.create({ ...(await request.json()), stream: false }));
    } catch (error) {
      if (!(error instanceof KilnError || error instanceof SyntaxError)) throw error;
      return Response.json({ error: { message: error.message } }, { status: 400 });
    }
  }
}

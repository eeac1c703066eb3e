// Bundles the pages beside the runtime. runtime_web/build.js calls this.

import { readFile } from "node:fs/promises";
import { build } from "esbuild";

// kilnlm/site.py adds a site's model hosts after `connect-src 'self'`.
const POLICY = [
  "default-src 'none'",
  "script-src 'self' 'wasm-unsafe-eval'",
  "worker-src 'self'",
  "style-src 'self'",
  "img-src 'self'",
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
].join("; ");

const pages = {
  name: "pages",
  setup({ onLoad, onResolve }) {
    onLoad({ filter: /\.html$/ }, async ({ path }) => {
      const html = await readFile(path, "utf8");
      return { loader: "copy", contents: html.replace("%POLICY%", POLICY).replace(/\n\s+/g, "\n") };
    });
    // Each is a file of its own beside the page, which fetches it when it is needed.
    onResolve({ filter: /\/(kilnlm|markdown)\.js$/ }, ({ path }) => ({
      path: path.replace(/.*\//, "./"),
      external: true,
    }));
  },
};

export default async function buildSite(common) {
  await build({
    ...common,
    entryPoints: [
      { in: "site/index.html", out: "index" },
      { in: "site/icon.svg", out: "icon" },
      { in: "site/chat/app.ts", out: "app" },
      { in: "site/chat/style.css", out: "style" },
      { in: "site/markdown/stream.ts", out: "markdown" },
      { in: "site/bench.html", out: "bench" },
      { in: "site/bench/bench.ts", out: "bench" },
      { in: "site/bench/style.css", out: "bench" },
      { in: "site/sw.ts", out: "sw" },
    ],
    loader: { ".svg": "copy" },
    charset: "utf8",
    define: { POLICY: JSON.stringify(POLICY) },
    plugins: [pages],
  });
}

// Bundles the pages beside the runtime. runtime_web/build.js calls this.

import { build } from "esbuild";

export default async function buildSite(common) {
  await build({
    ...common,
    entryPoints: ["site/index.html", "site/icon.svg", "site/app.ts", "site/style.css"],
    loader: { ".html": "copy", ".svg": "copy" },
    external: ["./kilnlm.js", "icon.svg"],
  });
}

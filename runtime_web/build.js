// Bundles the runtime and the page into the Python package, whose `kilnlm site` copies them out.

import { readFile, rm, writeFile } from "node:fs/promises";
import { build } from "esbuild";

const outdir = "python_pkg/kilnlm/web";
const common = { outdir, bundle: true, minify: true, format: "esm", target: "es2023", logLevel: "warning" };

await rm(outdir, { recursive: true, force: true });
await build({
  ...common,
  entryPoints: { kilnlm: "runtime_web/src/index.ts" },
  banner: { js: "/*! kilnlm, Apache-2.0. LICENSES.txt holds the notices of bundled libraries. */" },
});
await build({
  ...common,
  entryPoints: ["site/index.html", "site/icon.svg", "site/app.ts", "site/style.css"],
  loader: { ".html": "copy", ".svg": "copy" },
  external: ["./kilnlm.js", "icon.svg"],
});

const { dependencies } = JSON.parse(await readFile("package.json", "utf8"));
const notices = Object.entries(dependencies).map(
  async ([name, version]) => `${name} ${version}\n\n${await readFile(`node_modules/${name}/LICENSE`, "utf8")}`,
);
await writeFile(`${outdir}/LICENSES.txt`, (await Promise.all(notices)).join("\n\n"));

// Bundles the runtime into a folder: kilnlm.js, the parts that it imports on demand, and their notices.

import { readFile, rm, writeFile } from "node:fs/promises";
import { build } from "esbuild";

/** What the runtime and the page are bundled with. */
const LIBRARIES = ["@huggingface/jinja", "@huggingface/tokenizers", "@mlc-ai/web-xgrammar", "@noble/hashes", "marked"];

/** Resolves to the esbuild options that anything else in that folder should use. */
export async function bundleRuntime(outdir) {
  const common = { outdir, bundle: true, minify: true, format: "esm", target: "es2023", logLevel: "warning" };
  const banner = { js: "/*! kilnlm, Apache-2.0. LICENSES.txt holds the notices of bundled libraries. */" };
  await rm(outdir, { recursive: true, force: true });
  const entryPoints = {
    kilnlm: "runtime_web/src/index.ts",
    structured: "runtime_web/src/structured.ts",
    sha256: "runtime_web/src/sha256.ts",
  };
  // Node prints the whole line that threw an uncaught error.
  await build({ ...common, banner, lineLimit: 800, entryPoints });
  await hideImports(`${outdir}/kilnlm.js`);
  await build({
    ...common,
    banner,
    entryPoints: { xgrammar: "runtime_web/src/xgrammar.js" },
    // It holds its own wasm, and must not notice Node or a page's module loader.
    define: { location: '{"href":""}', process: "undefined", exports: "undefined", define: "undefined" },
    external: ["url", "module"],
  });
  await writeFile(`${outdir}/LICENSES.txt`, (await Promise.all(LIBRARIES.map(notice))).join("\n\n"));
  return common;
}

/** Webpack would replace an import of a computed address with one that always fails. Minifying drops such comments. */
async function hideImports(path) {
  const code = await readFile(path, "utf8");
  await writeFile(path, code.replace(/\bawait\s+import\(/g, "$&/* webpackIgnore: true *//* @vite-ignore */"));
}

async function notice(name) {
  const { version, license } = JSON.parse(await readFile(`node_modules/${name}/package.json`, "utf8"));
  // XGrammar ships no copy of its licence, which is the same as ours.
  const text = await readFile(license === "Apache-2.0" ? "LICENSE" : `node_modules/${name}/LICENSE`, "utf8");
  return `${name} ${version}\n\n${text}`;
}

// Builds the npm package's files: the bundled runtime and its types.

import { execSync } from "node:child_process";
import { writeFile } from "node:fs/promises";
import { bundleRuntime } from "./bundle.js";

await bundleRuntime("runtime_web/dist");
execSync("tsc --project runtime_web/tsconfig.json", { stdio: "inherit" });
// The library is inside the bundle, and no part of the API. Users should not have to install it for its types.
await writeFile("runtime_web/dist/types/text/library.d.ts", "export type Library = unknown;\n");

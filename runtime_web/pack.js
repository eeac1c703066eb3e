// Bundles the runtime for the npm package.

import { bundleRuntime } from "./bundle.js";

await bundleRuntime("runtime_web/dist");

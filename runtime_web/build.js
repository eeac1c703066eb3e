// Bundles the runtime and the page into the Python package, whose `kilnlm site` copies them out.

import buildSite from "../site/build.js";
import { bundleRuntime } from "./bundle.js";

await buildSite(await bundleRuntime("python_pkg/kilnlm/web"));

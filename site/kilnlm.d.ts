// The build leaves "./kilnlm.js" as an import of the file beside the page. These are its types.
export * from "../runtime_web/src/index.ts";

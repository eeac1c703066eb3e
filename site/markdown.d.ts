// The build leaves "./markdown.js" as an import of the file beside the page. These are its types.
export * from "./markdown/stream.ts";

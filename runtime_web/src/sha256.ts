/** Built as sha256.js, for pages on plain HTTP, which have no `crypto.subtle`. */

export { sha256 as default } from "@noble/hashes/sha2.js";

// The package calls itself a module, but it exports nothing and sets a global.

import "@mlc-ai/web-xgrammar";

export default globalThis.xgrammar;

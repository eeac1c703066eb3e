// kilnlm needs no setting. These share the examples' model, and let the build be served at any path.
export default { publicDir: "../public", base: "./" };

"""The `wasm` device and wllama, each in a page of one Chromium.

Both get the same prompt, keep nothing from one round to the next, and decode greedily. kilnlm is timed from the
page, and wllama by its own clock, which leaves out its messages.
"""

import os
import shutil
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from llama_build import BUILD, run
from tokenizers import Tokenizer

from kilnlm.cli.file_server import file_server
from kilnlm.site import WEB_FOLDER

WLLAMA_VERSION = "3.8.1"

# Each script loads a model, and leaves a function `measure` that gives one round's speeds.
KILNLM = """async ({ url, threads }) => {
  const { load } = await import("./web/kilnlm.js");
  const model = await load(url, { device: "wasm", threads, cache: false });
  globalThis.measure = async ({ ids: prompt, max_tokens }) => {
    await model.reset();
    const [start, arrivals] = [performance.now(), []];
    for await (const { token_ids } of model.generate(prompt, { max_tokens, temperature: 0, ignore_eos: true })) {
      arrivals.push(...token_ids.map(() => performance.now()));
    }
    const [first, last] = [arrivals[0], arrivals[max_tokens - 1]];
    return { prefill: (1000 * prompt.length) / (first - start), decode: (1000 * (max_tokens - 1)) / (last - first) };
  };
  return model.info.device;
}"""
WLLAMA = """async ({ url, threads }) => {
  const { Wllama } = await import("./wllama/index.js");
  const paths = { default: new URL("wllama/wasm/wllama.wasm", location).href };
  const model = new Wllama(paths, { suppressNativeLog: true });
  await model.loadModel([await (await fetch(url)).blob()], { n_threads: threads, n_ctx: 4096, n_gpu_layers: 0 });
  globalThis.measure = async ({ text, ids, max_tokens }) => {
    const request = { prompt: text, max_tokens, temperature: 0, ignore_eos: true, cache_prompt: false };
    const { timings } = await model.createCompletion(request);
    if (timings.prompt_n !== ids.length || timings.predicted_n !== max_tokens) throw Error(JSON.stringify(timings));
    return { prefill: timings.prompt_per_second, decode: timings.predicted_per_second };
  };
  return { threads: model.getNumThreads() };
}"""


def wllama():
    folder = BUILD / f"wllama-{WLLAMA_VERSION}"
    if not (package := folder / "node_modules/@wllama/wllama/esm").exists():
        run("npm", "install", "--prefix", folder, "--ignore-scripts", f"@wllama/wllama@{WLLAMA_VERSION}")
    return package


@contextmanager
def chromium(links, flags=()):
    """Gives a browser, and the address at which the runtime is `web` and each of the paths has its name."""
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, file_server(Path(folder), 0) as server, sync_playwright() as driver:
        for name, target in (links | {"web": WEB_FOLDER}).items():
            Path(folder, name).symlink_to(target.resolve(strict=True))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        program = os.environ.get("KILNLM_CHROMIUM") or shutil.which("chromium")
        yield driver.chromium.launch(executable_path=program, args=flags), f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@contextmanager
def browser_timers(artifact, ggufs, threads, prompt_tokens, tokens):
    """For kilnlm and then for each named GGUF file, the call that gives a round's speeds of `prefill` and `decode`."""
    tokenizer = Tokenizer.from_file(str(artifact / "tokenizer.json"))
    prose = tokenizer.encode(" ".join((topics["execmodel"] + topics["types"]).split())).ids

    def request(length, max_tokens):
        return {"ids": prose[:length], "text": tokenizer.decode(prose[:length]), "max_tokens": max_tokens}

    scripts = {"kilnlm": (KILNLM, "model/")} | {f"wllama, {name}": (WLLAMA, name) for name in ggufs}
    with chromium({"model": artifact, "wllama": wllama(), **ggufs}) as (browser, address):
        timers = {}
        for name, (script, url) in scripts.items():
            page = browser.new_page()
            page.goto(address)
            used = page.evaluate(script, {"url": url, "threads": threads})["threads"]
            assert used == threads, f"{name} is on {used} threads"
            # A short first round lets the engine compile its hot code.
            page.evaluate("measure", request(min(prompt_tokens, 32), min(tokens, 8)))
            timers[name] = partial(page.evaluate, "measure", request(prompt_tokens, tokens))
        yield timers

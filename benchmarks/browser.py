"""The `wasm` device against wllama, taking turns in one Chromium, in tokens a second.

    browser.py ARTIFACT Q4_0.gguf Q8_0.gguf [--threads 1 2] [--rounds 5] [--json FILE]

Both get the same prompt, keep nothing from one round to the next, and decode greedily. kilnlm is timed from the
page, and wllama by its own clock, which leaves out its messages. wllama is installed from npm into build/.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer

from kilnlm.cli.file_server import file_server
from kilnlm.site import WEB_FOLDER

WLLAMA_VERSION = "3.8.1"
PHASES = ("prefill", "decode")

# Each script loads a model, and leaves a function `measure` that gives one round's speeds.
KILNLM = """async ({ url, threads, portable }) => {
  const { load } = await import("./web/kilnlm.js");
  const model = await load(url, { device: "wasm", threads, portable, cache: false });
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


def install_wllama():
    folder = Path(__file__).parents[1] / "build" / f"wllama-{WLLAMA_VERSION}"
    package = folder / "node_modules/@wllama/wllama/esm"
    if not package.exists():
        command = ["npm", "install", "--prefix", folder, "--ignore-scripts", f"@wllama/wllama@{WLLAMA_VERSION}"]
        subprocess.run(command, check=True)
    return package


def measure(browser, address, entrants, threads, warm_up, request, rounds):
    """Each entrant's speeds, by phase. A short first round lets the engine compile its hot code."""
    pages, speeds = {}, defaultdict(lambda: defaultdict(list))
    with browser.new_context() as context:
        for name, (script, settings) in entrants.items():
            page = pages[name] = context.new_page()
            page.goto(address)
            info = page.evaluate(script, settings | {"threads": threads})
            assert info["threads"] == threads, f"{name} is on {info['threads']} threads"
            page.evaluate("measure", warm_up)
        for _ in range(rounds):
            for name, page in pages.items():
                for phase, speed in page.evaluate("measure", request).items():
                    speeds[name][phase].append(speed)
    return speeds


def report(threads, speeds):
    peers = [each for name, each in speeds.items() if name.startswith("wllama")]
    best = {phase: max(statistics.median(each[phase]) for each in peers) for phase in PHASES}
    for name, each in speeds.items():
        cells = (
            f"{median:.1f} ({min(each[phase]):.1f} to {max(each[phase]):.1f}) | {median / best[phase]:.1f}x"
            for phase in PHASES
            for median in [statistics.median(each[phase])]
        )
        print(f"| {name} | {threads} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=128, help="tokens of prompt")
    parser.add_argument("--reply", type=int, default=64, help="tokens of reply")
    parser.add_argument("--json", type=Path, help="where to write every round's figures")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(options.artifact / "tokenizer.json"))
    prose = tokenizer.encode(" ".join((topics["execmodel"] + topics["types"]).split())).ids
    requests = [
        {"ids": prose[:prompt], "text": tokenizer.decode(prose[:prompt]), "max_tokens": reply}
        for prompt, reply in [(32, 8), (options.prompt, options.reply)]
    ]
    links = {"web": WEB_FOLDER, "model": options.artifact, "wllama": install_wllama()}
    entrants = {
        "kilnlm": (KILNLM, {"url": "model/", "portable": False}),
        "kilnlm, plain SIMD": (KILNLM, {"url": "model/", "portable": True}),
    }
    for index, file in enumerate(options.gguf):
        links[f"{index}.gguf"] = file
        entrants[f"wllama, {file.stem}"] = WLLAMA, {"url": f"{index}.gguf"}

    results = {}
    with tempfile.TemporaryDirectory() as folder, file_server(Path(folder), 0) as server, sync_playwright() as driver:
        for name, target in links.items():
            Path(folder, name).symlink_to(target.resolve(strict=True))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = driver.chromium.launch(executable_path=os.environ.get("KILNLM_CHROMIUM") or shutil.which("chromium"))
        print(f"Chromium {browser.version}, wllama {WLLAMA_VERSION}: medians, ranges, and ratios to wllama's best\n")
        print("| | threads | prefill | | decode | |\n|---|---|---|---|---|---|")
        address = f"http://127.0.0.1:{server.server_port}/"
        for threads in options.threads:
            results[threads] = measure(browser, address, entrants, threads, *requests, options.rounds)
            report(threads, results[threads])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()

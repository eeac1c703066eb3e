"""What a token on WebGPU costs the threads that run JavaScript: the worker's and the page's.

It is their processor time as Linux counts it, so it holds all that the browser does on them, and none of the adapter's.
The model's plan runs launch for launch, but on empty kernels, so that a software adapter keeps the pace of a GPU.
"""

import hashlib
import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from browser import chromium

FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
PLAN = "webgpu/plan.json"

# Each script leaves a function `decode`, which takes a number of tokens.
KILNLM = """async () => {
  const { load } = await import("./web/kilnlm.js");
  const model = await load("model/", { device: "webgpu", portable: true, cache: false });
  globalThis.decode = async (max_tokens) => {
    const request = { messages: [{ role: "user", content: "Hi" }], max_tokens, ignore_eos: true, stream: true };
    let text = "";
    for await (const { choices } of await model.chat.completions.create(request)) text += choices[0].delta.content;
    if (text.length < max_tokens) throw Error(`Too little text: ${text}`);
  };
}"""
BARE = """async (dispatches) => {
  async function work(dispatches) {
    const gpu = await (await navigator.gpu.requestAdapter()).requestDevice();
    const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
    const state = gpu.createBuffer({ size: 4, usage: STORAGE | COPY_SRC | COPY_DST });
    const staging = [0, 1].map(() => gpu.createBuffer({ size: 4, usage: MAP_READ | COPY_DST }));
    const module = gpu.createShaderModule({ code: "@compute @workgroup_size(1) fn main() {}" });
    const pipeline = gpu.createComputePipeline({ layout: "auto", compute: { module } });
    const group = gpu.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries: [] });
    async function step(result) {
      gpu.queue.writeBuffer(state, 0, new Int32Array(1));
      const encoder = gpu.createCommandEncoder();
      const pass = encoder.beginComputePass();
      for (let made = 0; made < dispatches; made++) {
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, group);
        pass.dispatchWorkgroups(1, 1);
      }
      pass.end();
      encoder.copyBufferToBuffer(state, 0, result, 0, 4);
      gpu.queue.submit([encoder.finish()]);
      await result.mapAsync(GPUMapMode.READ);
      result.getMappedRange().slice(0);
      result.unmap();
    }
    onmessage = async ({ data: tokens }) => {
      await Promise.all(staging.map(async (result) => {
        for (let made = 0; made < tokens; made += 2) await step(result);
      }));
      postMessage("done");
    };
    postMessage("ready");
  }
  const worker = new Worker(URL.createObjectURL(new Blob([`(${work})(${dispatches})`])));
  const answer = () => new Promise((resolve) => worker.onmessage = resolve);
  globalThis.decode = (tokens) => (worker.postMessage(tokens), answer());
  await answer();
}"""


@contextmanager
def javascript_timers(artifact, tokens):
    """For kilnlm and for the WebGPU calls alone, the call that gives a round's milliseconds a token."""
    with tempfile.TemporaryDirectory() as folder:
        dispatches = _empty_kernels(shutil.copytree(artifact, model := Path(folder, "model")))
        with chromium({"model": model}, FLAGS) as (browser, address):
            timers, session = {}, browser.new_browser_cdp_session()
            for name, script in {"kilnlm": KILNLM, f"{dispatches} dispatches and a read, alone": BARE}.items():
                page = browser.new_page()
                page.goto(address)
                page.evaluate(script, dispatches)
                timers[name] = partial(_milliseconds, session, page, tokens)
                # A first round lets the engine compile its hot code.
                timers[name]()
            yield timers


def _empty_kernels(artifact):
    """The last one walks through the vocabulary, so that there is text to decode. Gives a token's launches."""
    manifest, plan = (json.loads((artifact / name).read_text()) for name in ("kilnlm.json", PLAN))
    step = [launch for stage in ("layers", "head", "sample") for launch in plan["stages"][stage][0]["launches"]]
    for launch in (each for stage in plan["stages"].values() for program in stage for each in program["launches"]):
        launch["groups"] = 1
    for name, kernel in plan["kernels"].items():
        kernel["source"] = f"@compute @workgroup_size(1) fn {name}() {{}}"
    name, binding = step[-1]["kernel"], step[-1]["buffers"].index("sampled")
    plan["kernels"][name]["source"] = f"""@group(0) @binding({binding}) var<storage, read_write> id: u32;
        @compute @workgroup_size(1) fn {name}() {{ id = (id + 7919) % {manifest["spec"]["vocab_size"]}; }}"""
    (artifact / PLAN).write_bytes(data := json.dumps(plan).encode())
    manifest["files"][PLAN] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (artifact / "kilnlm.json").write_text(json.dumps(manifest))
    return len(step)


def _milliseconds(session, page, tokens):
    threads = list(_script_threads(session))

    def nanoseconds():
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before = nanoseconds()
    page.evaluate("decode", tokens)
    return (nanoseconds() - before) / 1e6 / tokens


def _script_threads(session):
    """Each worker's, and the first of its process, which is its page's."""
    for process in session.send("SystemInfo.getProcessInfo")["processInfo"]:
        for thread in Path(f"/proc/{process['id']}/task").glob("*"):
            # Other threads come and go.
            with suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "comm").read_text().startswith("DedicatedWorker"):
                    yield from (thread, thread.with_name(str(process["id"])))

"""The wasm device in real browsers, against the cpu device."""

import gzip

import numpy as np
import pytest
from firefox import run_in_firefox
from runtime_page import MODEL, Runtime, assert_refused, ids_of, prompt_of

import kilnlm
from kilnlm.site import build_site

SETTINGS = [{"threads": 1}, {"threads": 2}, {"threads": 2, "portable": True, "worker": False}]
# Long enough that decoding splits its attention.
PROMPT = prompt_of(140)
EVERY = 10
SURVEY = """async ([url, settings, prompt, every]) => {
  const { load } = await import("./kilnlm.js");
  const results = [];
  for (const options of settings) {
    const model = await load(url, { device: "wasm", cache: false, ...options });
    const logits = (await model.logits(prompt)).filter((_, at) => at % every === 0).map((row) => [...row]);
    const chunks = await Array.fromAsync(model.generate(prompt, { max_tokens: 12, temperature: 0, ignore_eos: true }));
    results.push({ device: model.info.device, logits, reply: chunks.flatMap((chunk) => chunk.token_ids) });
    await model.dispose();
  }
  return results;
}"""
# The page keeps the model's memory, whose first words after the linker's are the pool's, and then the scratch memory.
SPY = """() => {
  WebAssembly.Memory = class extends WebAssembly.Memory {
    constructor(limits) {
      super(limits);
      globalThis.words = new Int32Array(this.buffer, 2 ** 17);
    }
  };
}"""
SLEEPERS = "Atomics.notify(words, 4)"
HELPER_HAS_WORKED = "words.subarray(2 ** 20 + 2 ** 15, 2 ** 20 + 2 ** 16).some(Boolean)"


@pytest.fixture
def isolated(serve, tiny_site):
    server = serve(tiny_site)
    server.isolate()
    return server


@pytest.fixture(params=["chromium", "firefox"])
def evaluate(request, tmp_path):
    """`evaluate(server, script, argument)`, in each browser."""

    def run(server, script, argument):
        if request.param == "firefox":
            return run_in_firefox(server, tmp_path, script, argument)
        page = request.getfixturevalue("page")
        page.goto(server.blank_url)
        return page.evaluate(script, argument)

    return run


def log_softmax(logits):
    logits = np.float64(logits)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def assert_matches_cpu(results, artifact, prompt, plain_limit=0.001):
    assert [each["device"]["threads"] for each in results] == [1, 2, 2]
    assert [each["device"]["variant"].split("-")[0] for each in results] == ["relaxed", "relaxed", "simd"]
    assert (results[0]["logits"], results[0]["reply"]) == (results[1]["logits"], results[1]["reply"])
    relaxed, plain = results[1:]
    with kilnlm.load(artifact, device="cpu", threads=1) as model:
        logits = model.logits(prompt + plain["reply"])
        reply = ids_of(model.generate(prompt, max_tokens=12, temperature=0, ignore_eos=True))
    np.testing.assert_array_equal(relaxed["logits"], logits[: len(prompt) : EVERY])
    assert relaxed["reply"] == reply

    # Plain SIMD cannot fuse a multiply and an add, so it rounds some inputs to int8 the other way.
    exact = log_softmax(logits)
    wanted, steps = exact[: len(prompt) : EVERY], exact[len(prompt) - 1 : -1]
    assert (np.exp(wanted) * (wanted - log_softmax(plain["logits"]))).sum(1).mean() < plain_limit
    assert (steps.max(1) - steps[range(12), plain["reply"]]).max() < 100 * plain_limit


def test_logits_match_the_cpu_on_one_thread_and_two(evaluate, isolated, tiny_artifact):
    assert_matches_cpu(evaluate(isolated, SURVEY, [MODEL, SETTINGS, PROMPT, EVERY]), tiny_artifact, PROMPT)


@pytest.mark.thorough
def test_a_real_models_logits_match_the_cpu(evaluate, serve, real_artifact, tmp_path_factory):
    from pydoc_data.topics import topics

    artifact, site = real_artifact(), tmp_path_factory.mktemp("real") / "site"
    (listing,) = build_site([artifact], site)
    server = serve(site)
    server.isolate()
    with kilnlm.load(artifact, device="cpu", threads=1) as model:
        prompt = model.tokenizer.encode(topics["execmodel"])[:160]
    assert_matches_cpu(evaluate(server, SURVEY, [listing["url"], SETTINGS, prompt, EVERY]), artifact, prompt, 0.002)


def test_a_real_models_plan_and_module_are_small(real_artifact):
    sizes = {path.name: len(gzip.compress(path.read_bytes())) for path in (real_artifact() / "wasm").iterdir()}
    assert sizes.pop("plan.json") + max(sizes.values()) < 55_000


def test_a_page_that_is_not_isolated_takes_one_thread_and_fetches_one_module(page, serve, tiny_site):
    runtime = Runtime(page, serve(tiny_site), worker=True, device="wasm").load(threads=4)
    device = runtime.run("model.info.device")
    assert device["threads"] == 1 and len(page.workers) == 1
    fetched = [name for name in runtime.server.requested if name.endswith(".wasm")]
    assert fetched == [f"{MODEL}wasm/{device['variant']}.wasm"]


def test_a_helper_works_then_sleeps_and_ends_with_the_model(page, isolated):
    runtime = Runtime(page, isolated, worker=False).open()
    runtime.run(SPY)
    script = (
        "async (url) => { globalThis.model = await kilnlm.load(url, { device: 'wasm', worker: false, threads: 2 }) }"
    )
    runtime.run(script, MODEL)
    runtime.wait_until(lambda: runtime.run(f"(ids) => model.logits(ids).then(() => {HELPER_HAS_WORKED})", PROMPT))
    runtime.wait_until(lambda: runtime.run(SLEEPERS) == 1)
    runtime.run("model.dispose()")
    runtime.wait_until(lambda: not page.workers)


def test_a_helper_that_the_worker_starts_serves_too(page, isolated):
    tell = b"{ const wait = Atomics.wait; Atomics.wait = (...given) => (console.log('served'), wait(...given)) };"
    isolated.replaced["kilnlm.js"] = tell + isolated.read("kilnlm.js")
    with page.expect_console_message(lambda message: message.text == "served"):
        Runtime(page, isolated, worker=True, device="wasm").load(threads=2)


def test_the_page_gets_turns_within_a_slow_step(page, isolated):
    runtime = Runtime(page, isolated, worker=False, device="wasm").load(threads=2)
    script = """async () => {
      let [clock, turns] = [0, 0];
      Date.now = () => (clock += 1000);
      const { port1, port2 } = new MessageChannel();
      port1.onmessage = () => port2.postMessage(turns++);
      port2.postMessage(0);
      await model.logits([5, 6, 7]);
      port1.close();
      return turns;
    }"""
    assert runtime.run(script) > 10


def test_a_trap_on_any_thread_fails_the_request(page, isolated):
    def reach_past_the_end(plan):
        launches = plan["stages"]["layers"][-1]["launches"]
        next(launch for launch in launches if launch["kernel"].startswith("matmul_residual"))["first_row"] = 2**28

    isolated.edit_plan(MODEL, reach_past_the_end, "wasm")
    runtime = Runtime(page, isolated, worker=True, device="wasm").load(threads=2)
    assert_refused(runtime.run("(ids) => failure(model.logits(ids))", PROMPT), "DeviceLostError", "kernel matmul")


def test_a_model_past_four_gibibytes_is_refused_before_its_download(page, isolated):
    isolated.edit_plan(MODEL, lambda plan: plan["buffers"]["hidden"].update(bytes=2**32), "wasm")
    assert_refused(Runtime(page, isolated, worker=True, device="wasm").try_load(), "OutOfMemoryError", "4 GiB")
    assert not [name for name in isolated.requested if "weights/" in name]


def test_a_module_that_is_handed_in_must_be_the_models_own(page, isolated):
    script = """async ([url, path]) => {
      const wasm = await WebAssembly.compileStreaming(fetch(path));
      return failure(kilnlm.load(url, { wasm, cache: false }).then((model) => model.logits([5])));
    }"""
    runtime, own = Runtime(page, isolated, worker=True).open(), f"{MODEL}wasm/simd.wasm"
    assert runtime.run(script, [MODEL, own]) == "no error"
    assert [name for name in isolated.requested if name.endswith(".wasm")] == [own]
    isolated.replaced["empty.wasm"] = b"\0asm\1\0\0\0"
    assert_refused(runtime.run(script, [MODEL, "empty.wasm"]), "ArtifactError", "not a module from")
    isolated.edit_plan(MODEL, lambda plan: plan.update(build="other"), "wasm")
    assert_refused(runtime.run(script, [MODEL, own]), "ArtifactError", "another model")

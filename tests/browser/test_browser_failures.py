"""A device that is missing, too small or lost never leaves the page dead, on its own thread or with a worker."""

import pytest
from runtime_page import MANIFEST, MODEL, SHARD, Runtime, assert_refused

NO_WEBGPU = "delete navigator.constructor.prototype.gpu"
NO_ADAPTER = "GPU.prototype.requestAdapter = async () => null"
AS_HARDWARE = "Object.defineProperty(GPUAdapterInfo.prototype, 'isFallbackAdapter', { value: false });"
# A software adapter has no memory to run out of, so its verdict is replaced.
OUT_OF_MEMORY = """
const pop = GPUDevice.prototype.popErrorScope;
GPUDevice.prototype.popErrorScope = function () {
  return pop.call(this).then(() => new GPUOutOfMemoryError("allocation failed"));
}"""
LOSE_AT_THIRD_READ = """() => {
  const map = GPUBuffer.prototype.mapAsync;
  let reads = 0;
  GPUBuffer.prototype.mapAsync = function (...args) {
    const mapping = map.apply(this, args);
    if (++reads === 3) probe.device.destroy();
    return mapping;
  };
}"""
LOSE_NOW = "probe.device.destroy(), probe.device.lost.then(Boolean)"
ENDLESS = "failure(collect(model.generate([5], { ignore_eos: true })))"
ENDED = "DisposedError: The model has been disposed of. Load it again."


def add_buffer(size):
    return lambda plan: plan["buffers"].update(huge={"bytes": size, "tensors": []})


@pytest.mark.parametrize(
    ("setup", "kind", "words"),
    [
        (NO_WEBGPU, "DeviceError", "no WebGPU"),
        (NO_ADAPTER, "DeviceError", "found no GPU"),
        (AS_HARDWARE + OUT_OF_MEMORY, "OutOfMemoryError", "MB, and 0 MB is free"),
    ],
    ids=["no WebGPU", "no adapter", "out of memory"],
)
def test_unfit_gpu_is_refused_before_the_download_and_auto_takes_wasm(page, server, healthy, setup, kind, words):
    server.add_probe(setup)
    runtime = Runtime(page, server, worker=True)
    assert_refused(runtime.try_load(), kind, words)
    assert SHARD not in server.requested
    assert runtime.load(device="auto").fingerprint() == healthy
    assert words in runtime.run("model.info.fallback")


def test_auto_takes_a_software_adapter_only_if_there_is_nothing_else(page, server):
    runtime = Runtime(page, server, worker=True, device="auto")
    used = "kilnlm.detectDevice().then(({ name }) => [name, model.info.device.name])"
    assert runtime.load().run(used) == ["wasm", "wasm"]
    server.add_probe(AS_HARDWARE)
    assert runtime.load().run(used) == ["webgpu", "webgpu"]
    server.add_probe()
    server.edit_json(MANIFEST, targets=["webgpu"])
    assert runtime.load().run(used) == ["wasm", "webgpu"]


def test_model_too_large_for_either_device_is_refused_before_its_download(page, server):
    server.add_probe(AS_HARDWARE)
    server.edit_plan(MODEL, add_buffer(2**30))
    server.edit_plan(MODEL, add_buffer(2**32), "wasm")
    error = Runtime(page, server, worker=True, device="auto").try_load()
    assert_refused(error, "OutOfMemoryError", "exceeds the max buffer size")
    assert "only 4 GiB" in error and SHARD not in server.requested


def test_kernel_that_does_not_compile_is_named(runtime):
    def add_broken(plan):
        plan["kernels"]["broken"] = {"writes": [], "source": "\nnot wgsl"}
        plan["stages"]["sample"][0]["launches"].append({"kernel": "broken", "buffers": []})

    runtime.server.edit_plan(MODEL, add_broken)
    assert_refused(runtime.try_load(), "DeviceError", "kernel broken: line 2")


def test_bad_load_options_are_refused_by_name(page, server):
    runtime = Runtime(page, server, worker=True).open()
    for options in [{"device": "cuda"}, {"thread": 2}, {"threads": 0}, {"wasm": "x"}, {"cache": "no"}, {"fetch": 1}]:
        error = runtime.run("([url, options]) => failure(kilnlm.load(url, options))", [MODEL, options])
        assert_refused(error, "KilnError", next(iter(options)))
    assert_refused(runtime.try_load(threads=2), "KilnError", "not of webgpu")
    assert_refused(runtime.run("failure(kilnlm.load())"), "KilnError", "Expected a model's URL")
    assert MANIFEST not in server.requested


def test_worker_that_cannot_start_is_reported(page, server):
    server.add_probe("if (!globalThis.document) throw new Error('no workers here')")
    assert_refused(Runtime(page, server, worker=True).try_load(), "KilnError", "no workers here")


def test_lost_device_fails_the_open_stream_and_the_next_request_reloads_from_the_cache(runtime):
    runtime.load().on_gpu_thread(LOSE_AT_THIRD_READ)
    weights = runtime.on_gpu_thread("probe.counts.bytesWritten")
    runtime.server.requested.clear()
    assert_refused(runtime.run(ENDLESS), "DeviceLostError", "device was lost (Device was destroyed")

    def two_requests():
        assert runtime.run("failure(Promise.all([model.logits([5]), model.logits([6])]))") == "no error"

    assert weights <= runtime.counts_during(two_requests)["bytesWritten"] < 2 * weights
    runtime.on_gpu_thread(LOSE_NOW)
    runtime.run("model.reset()")
    assert len(runtime.generate([5], max_tokens=3, ignore_eos=True)) == 3
    assert runtime.server.requested == []


def test_gpu_that_does_not_come_back_gives_way_to_wasm_and_a_failed_reload_is_tried_again(page, server, healthy):
    server.add_probe(AS_HARDWARE)
    runtime = Runtime(page, server, worker=True, device="auto").load()
    runtime.on_gpu_thread(f"{NO_ADAPTER}; {LOSE_NOW}")
    server.faults[f"{MODEL}wasm/plan.json"] = [404]
    assert_refused(runtime.run("failure(model.logits([5]))"), "DownloadError", "404")
    assert runtime.fingerprint() == healthy
    assert runtime.run("model.info.device.name") == "wasm"


def test_dispose_fails_open_streams_and_later_calls(runtime):
    script = """async () => {
      const idle = model.generate([6], { ignore_eos: true });
      await idle.next();
      const stream = model.generate([5], { ignore_eos: true });
      await stream.next();
      const running = failure(collect(stream));
      await model.dispose();
      await model.dispose();
      return Promise.all([running, failure(idle.next()), failure(model.logits([5])), failure(model.reset())]);
    }"""
    assert set(runtime.load().run(script)) == {ENDED}
    if runtime.worker:
        runtime.wait_until(lambda: not runtime.page.workers)
    else:
        assert runtime.run("probe.device.lost.then(({ reason }) => reason)") == "destroyed"


def test_dispose_ends_a_reload(page, server):
    runtime = Runtime(page, server, worker=False).load(cache=False)
    runtime.on_gpu_thread(LOSE_NOW)
    server.faults[SHARD] = ["stall"]
    runtime.run("() => { globalThis.outcome = failure(model.logits([5])) }")
    runtime.wait_until(lambda: not server.faults[SHARD])
    assert runtime.run("model.dispose().then(() => outcome)") == ENDED
    assert runtime.run("probe.device.lost.then(({ reason }) => reason)") == "destroyed"


def test_dispose_lets_go_of_wasm_memory_and_threads_though_the_model_is_still_held(page, server):
    server.isolate()
    server.add_probe("""WebAssembly.Memory = class extends WebAssembly.Memory {
      constructor(limits) { super(limits); globalThis.memory = new WeakRef(this); }
    }""")
    runtime = Runtime(page, server, worker=False, device="wasm").load(threads=2)
    runtime.generate([5], max_tokens=2)
    runtime.wait_until(lambda: page.workers)
    runtime.run("model.dispose()")
    runtime.wait_until(lambda: page.request_gc() or not (page.workers or runtime.run("Boolean(memory.deref())")))

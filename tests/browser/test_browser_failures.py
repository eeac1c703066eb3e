"""Each way in which a load or a device fails gives one clear KilnError, on the page's thread and in a worker."""

import pytest
from runtime_page import MANIFEST, MODEL, SHARD, Runtime

# A software adapter has no memory to run out of, so its verdict is replaced.
OUT_OF_MEMORY = """
const pop = GPUDevice.prototype.popErrorScope;
GPUDevice.prototype.popErrorScope = function () {
  return pop.call(this).then(() => new GPUOutOfMemoryError("allocation failed"));
}"""


def assert_refused(error, words):
    assert error.startswith("KilnError: ") and words in error, error


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("delete navigator.constructor.prototype.gpu", "no WebGPU"),
        ("GPU.prototype.requestAdapter = async () => null", "found no GPU"),
        (OUT_OF_MEMORY, "MB, and 0 MB is free"),
    ],
    ids=["no WebGPU", "no adapter", "out of memory"],
)
def test_unfit_device_is_refused_before_the_weights_download(runtime, setup, words):
    runtime.server.add_probe(setup)
    assert_refused(runtime.try_load(), words)
    assert SHARD not in runtime.server.requested


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (MANIFEST, lambda data: None, "kilnlm.json: the server answered 404"),
        (MANIFEST, lambda data: b"<!doctype html>", "kilnlm.json"),
        (MANIFEST, lambda data: b'{"format": 99}', "format version 99"),
        (MANIFEST, lambda data: data.replace(b'"webgpu"', b'"cpu"'), "no webgpu target"),
        (SHARD, lambda data: None, "00000.safetensors: the server answered 404"),
        (SHARD, lambda data: data[:-1], "damaged: it has"),
        (SHARD, lambda data: data + b"0", "damaged: it is longer"),
        (SHARD, lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged: its SHA-256"),
    ],
    ids=["no manifest", "not JSON", "format", "target", "no shard", "short shard", "long shard", "flipped bit"],
)
def test_bad_file_is_named(page, server, name, damage, words):
    server.replaced[name] = damage(server.read(name))
    assert_refused(Runtime(page, server, worker=True).try_load(), words)


def test_kernel_that_does_not_compile_is_named(runtime):
    def add_broken(plan):
        plan["kernels"]["broken"] = {"writes": [], "source": "\nnot wgsl"}
        plan["stages"]["sample"][0]["launches"].append({"kernel": "broken", "buffers": []})

    runtime.server.edit_plan(MODEL, add_broken)
    assert_refused(runtime.try_load(), "kernel broken: line 2")


def test_buffer_over_the_limit_is_refused(runtime):
    runtime.server.edit_plan(MODEL, lambda plan: plan["buffers"].update(huge={"bytes": 2**30, "tensors": []}))
    assert_refused(runtime.try_load(), "exceeds the max buffer size")


def test_unknown_load_options_are_refused(runtime):
    assert_refused(runtime.try_load(device="cuda"), "Unknown device 'cuda'")
    assert_refused(runtime.try_load(threads=2), "Unknown option 'threads'")


def test_worker_that_cannot_start_is_reported(page, server):
    server.add_probe("if (!globalThis.document) throw new Error('no workers here')")
    assert_refused(Runtime(page, server, worker=True).try_load(), "no workers here")


def test_abort_ends_a_stalled_load(runtime):
    runtime.server.stalled.add(SHARD)
    script = """([url, worker]) => {
      const stop = new AbortController();
      const onProgress = ({ loaded, total }) => loaded > total / 2 && stop.abort();
      return failure(kilnlm.load(url, { worker, onProgress, signal: stop.signal }));
    }"""
    assert runtime.open().run(script, [MODEL, runtime.worker]).startswith("AbortError")


def test_lost_device_fails_the_open_stream_and_later_calls(runtime):
    runtime.load().on_gpu_thread("""() => {
      const map = GPUBuffer.prototype.mapAsync;
      let reads = 0;
      GPUBuffer.prototype.mapAsync = function (...args) {
        const mapping = map.apply(this, args);
        if (++reads === 3) probe.device.destroy();
        return mapping;
      };
    }""")
    assert_refused(runtime.run("failure(collect(model.generate([5], { ignore_eos: true })))"), "device was lost")
    assert_refused(runtime.run("failure(model.logits([5]))"), "device was lost")
    assert runtime.run("failure(model.dispose())") == "no error"


def test_dispose_fails_open_streams_and_later_calls(runtime):
    script = """async () => {
      const running = failure(collect(model.generate([5], { ignore_eos: true })));
      const idle = model.generate([6], { ignore_eos: true });
      await idle.next();
      await model.dispose();
      await model.dispose();
      return Promise.all([running, failure(idle.next()), failure(model.logits([5])), failure(model.reset())]);
    }"""
    assert set(runtime.load().run(script)) == {"KilnError: The model has been disposed of. Load it again."}

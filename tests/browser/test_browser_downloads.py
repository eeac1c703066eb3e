"""Loads from a server that misbehaves. Whatever happens on the way, a model that loads has the right weights."""

import json

import pytest
from runtime_page import MANIFEST, MODEL, assert_refused
from static_server import LAN_HOST

STALL_MS = 30_000
WITH_PASSWORD = """([url, worker, password]) => {
  const own = (url, init) => fetch(url, { ...init, headers: { ...init.headers, Authorization: password } });
  return failure(kilnlm.load(url, { worker, fetch: own }).then((loaded) => globalThis.model = loaded));
}"""


def ranges(server, name):
    return [headers["Range"] for each, _, headers in server.requests if each == name]


def test_every_passing_fault_heals_within_one_load(sharded, healthy):
    server, (busy, dropped, wrong, replaced, _) = sharded.server, sharded.shards
    server.faults[MANIFEST] = [503, "hang_up"]
    server.faults[busy] = [500, 429, 408]
    server.faults[dropped] = ["hang_up", "cut", "shorten"]
    server.faults[wrong] = ["flip", "lengthen"]
    server.faults[replaced] = ["log_in"]
    assert sharded.start_load().run("outcome") == "no error"
    assert sharded.fingerprint() == healthy
    assert not any(server.faults.values())
    assert sharded.on_gpu_thread("clock.pauses").count(7000) == 4, "Retry-After"
    assert len({query for name, query, _ in server.requests if name == wrong}) == 3, "past a CDN's wrong copy"

    reports = sharded.run("reports")
    needed = {name for name in server.requested if name.startswith(MODEL)} - {MANIFEST}
    total = sum(len(server.read(name)) for name in needed)
    loaded = [report["loaded"] for report in reports]
    assert loaded == sorted(loaded) and loaded[0] < loaded[-1] == total
    assert {(report["total"], report["cached"]) for report in reports} == {(total, 0)}


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_stalled_file_resumes_where_it_stopped(sharded, healthy, takes_ranges):
    server, shard = sharded.server, sharded.shards[0]
    server.takes_ranges, server.faults[shard] = takes_ranges, ["stall"]
    half = len(server.read(shard)) // 2
    sharded.start_load()
    sharded.page.wait_for_function(f"reports.some(({{ loaded, total }}) => total - loaded <= {half})")
    assert sharded.on_gpu_thread(f"clock.expire({STALL_MS})")
    assert sharded.run("outcome") == "no error"
    assert ranges(server, shard) == [None, f"bytes={half}-"]
    assert sharded.fingerprint() == healthy


def test_shards_download_in_parallel_and_abort_ends_them(sharded):
    sharded.server.stalled.update(sharded.shards)
    sharded.start_load().wait_until(lambda: len(set(sharded.shards) & set(sharded.server.requested)) == 2)
    assert sharded.run("stop.abort(), outcome").startswith("AbortError")
    sharded.wait_until(lambda: not sharded.page.workers)


def test_a_lasting_fault_is_named_after_a_few_attempts(sharded):
    server, shard = sharded.server, sharded.shards[2]
    manifest = json.loads(server.read(MANIFEST))
    outside = manifest | {"files": manifest["files"] | {"../../secret": manifest["files"]["tokenizer.json"]}}
    for name, fault, attempts, kind, words in [
        (shard, 404, 1, "DownloadError", "part2: the server answered 404"),
        (shard, 503, 5, "DownloadError", "part2: the server answered 503"),
        (shard, "flip", 3, "DownloadError", "part2: the file is damaged: its SHA-256"),
        (shard, "lengthen", 3, "DownloadError", "part2: the file is damaged: it is longer"),
        (MANIFEST, 404, 1, "DownloadError", "kilnlm.json: the server answered 404"),
        (MANIFEST, "log_in", 1, "ArtifactError", "kilnlm.json is not the manifest"),
    ]:
        server.faults.clear()
        server.faults[name] = [fault] * 10
        assert_refused(sharded.try_load(cache=False), kind, words)
        assert len(server.faults[name]) == 10 - attempts
    server.faults.clear()
    for content, words in [
        ({"format": 99}, "format version 99"),
        ({"format": manifest["format"]}, "has no spec"),
        (manifest | {"targets": ["cpu"]}, "no wasm target"),
        (outside, "bad entry for the file ../../secret"),
        (manifest | {"tensors": {"x": {"file": "tokenizer.json", "offset": 0, "bytes": 10**6}}}, "the tensor x"),
    ]:
        server.replaced[MANIFEST] = json.dumps(content).encode()
        assert_refused(sharded.try_load(), "ArtifactError", words)


@pytest.mark.parametrize("worker", [True, False])
def test_callers_fetch_makes_every_request(sharded, healthy, worker):
    server = sharded.server
    server.password, server.faults[sharded.shards[1]] = "Bearer 1", ["cut", 503]
    assert_refused(sharded.open().run(WITH_PASSWORD, [MODEL, worker, "Bearer 2"]), "DownloadError", "401")
    assert sharded.run(WITH_PASSWORD, [f"{MODEL}kilnlm.json?signed=yes", worker, "Bearer 1"]) == "no error"
    assert sharded.fingerprint() == healthy
    assert all(query.startswith("signed=yes") for name, query, _ in server.requests if name in sharded.shards)
    assert sharded.run("kilnlm.listCachedModels()")[0]["url"] == server.url + MODEL


def test_abort_reaches_a_callers_fetch_that_never_answers(sharded):
    script = """async (url) => {
      const [stop, heard] = [new AbortController(), Promise.withResolvers()];
      const fetch = (_, { signal }) => new Promise(() => { signal.onabort = heard.resolve; stop.abort(); });
      const outcome = await failure(kilnlm.load(url, { fetch, signal: stop.signal }));
      await heard.promise;
      return outcome;
    }"""
    assert sharded.open().run(script, MODEL).startswith("AbortError")


def test_plain_http_page_checks_its_files_and_runs_uncached(sharded, healthy):
    server = sharded.server
    server.blank_url = server.blank_url.replace("127.0.0.1", LAN_HOST)
    server.faults[sharded.shards[0]] = ["flip"]
    sharded.load(device="auto")
    assert sharded.run("[isSecureContext, 'caches' in globalThis, 'subtle' in crypto]") == [False] * 3
    assert sharded.fingerprint() == healthy
    assert "only to secure pages" in sharded.run("model.info.fallback")
    assert sharded.run("kilnlm.listCachedModels()") == []
    chat = "model.chat.completions.create({ messages: [{ role: 'user', content: 'Hi' }], max_tokens: 1 })"
    assert sharded.run(f"failure({chat})") == "no error"


def test_part_of_the_runtime_that_failed_to_arrive_is_asked_for_again(sharded):
    sharded.server.faults["structured.js"] = [503]
    request = {"messages": [{"role": "user", "content": "Hi"}], "response_format": {"type": "json_object"}}
    ask = "(request) => failure(model.chat.completions.create({ ...request, max_tokens: 1 }))"
    assert_refused(sharded.load().run(ask, request), "DownloadError", "structured.js")
    assert sharded.run(ask, request) == "no error"


def test_picked_folder_loads_without_the_network(sharded, healthy, tiny_site):
    page = sharded.open().page
    sharded.server.offline = True
    page.evaluate("document.body.innerHTML = '<input type=file webkitdirectory>'")
    keep = "failure(kilnlm.load(source).then((loaded) => globalThis.model = loaded))"
    from_input = f"() => {{ const source = document.querySelector('input').files; return {keep} }}"
    page.set_input_files("input", tiny_site / "models")
    assert_refused(sharded.run(from_input), "ArtifactError", "holds 2 models")
    page.set_input_files("input", tiny_site / "models" / "tiny #2")
    assert sharded.run(from_input) == "no error"
    assert sharded.fingerprint() == healthy

    # The origin's private folder has the same kind of handle as `showDirectoryPicker` gives.
    from_handle = f"""async (skipped) => {{
      const source = await navigator.storage.getDirectory();
      for (const file of document.querySelector("input").files) {{
        const [, ...path] = file.webkitRelativePath.split("/");
        if (path[0] === skipped) continue;
        let folder = source;
        while (path.length > 1) folder = await folder.getDirectoryHandle(path.shift(), {{ create: true }});
        await file.stream().pipeTo(await (await folder.getFileHandle(path[0], {{ create: true }})).createWritable());
      }}
      await model.dispose();
      return {keep};
    }}"""
    assert_refused(sharded.run(from_handle, "weights"), "DownloadError", "weights/00000.safetensors")
    assert sharded.run(from_handle, "webgpu") == "no error"
    assert sharded.fingerprint() == healthy
    assert sharded.run("kilnlm.listCachedModels()") == []

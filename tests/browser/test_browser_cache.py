"""What the browser keeps between loads, and what it does when it can keep nothing."""

import hashlib

import pytest
from runtime_page import MANIFEST, MODEL, Runtime, assert_refused

TWIN = "models/tiny%20%232/"
CACHED_STALL_MS, TURN_MS = 4000, 20_000
STORED = """async () => {
  const keys = await (await caches.open("kilnlm-files")).keys();
  return keys.map(({ url }) => url.split("/").at(-1));
}"""


def digest(server, name):
    return hashlib.sha256(server.read(name)).hexdigest()


def fetched_by(action, server):
    """The model files that it asks for, other than manifests."""
    server.requested.clear()
    action()
    return sorted(name for name in server.requested if name.startswith("models/") and not name.endswith("kilnlm.json"))


def update(server, shard):
    server.publish(MODEL, shard.removeprefix(MODEL), server.read(shard) + b"new")


def test_cached_model_loads_whatever_the_network_does(sharded, healthy):
    server = sharded.server
    before = sharded.open().run("(url) => kilnlm.describeModel(url)", MODEL)
    assert (before["cached"], before["device"]["name"]) == (0, "wasm")
    assert sum(len(server.read(name)) for name in fetched_by(sharded.load, server)) == before["bytes"]
    for fault in [], [503], ["log_in"]:
        server.faults[MANIFEST] = fault
        assert fetched_by(sharded.load, server) == []

    server.faults[MANIFEST] = ["stall"]
    sharded.start_load().wait_until(lambda: not server.faults[MANIFEST])
    sharded.wait_until(lambda: sharded.page.workers and sharded.on_gpu_thread(f"clock.expire({CACHED_STALL_MS})"))
    assert sharded.run("outcome") == "no error"

    server.offline = True
    assert sharded.start_load().run("outcome") == "no error"
    assert sharded.fingerprint() == healthy
    assert set(sharded.run("reports.at(-1)").values()) == {before["bytes"]}
    assert sharded.run("(url) => kilnlm.describeModel(url)", MODEL) == before | {"cached": before["bytes"]}
    assert_refused(sharded.try_load(cache=False), "DownloadError", "kilnlm.json")

    server.offline, server.faults[MANIFEST] = False, [403]
    assert_refused(sharded.try_load(), "DownloadError", "403")


def test_update_fetches_only_what_changed_and_spares_the_old_version_until_it_is_whole(sharded, healthy):
    server, changed = sharded.server, sharded.shards[3]
    sharded.load()
    old = digest(server, changed)
    update(server, changed)
    server.faults[changed] = [404]
    assert_refused(sharded.try_load(), "DownloadError", "404")
    server.offline = True
    assert sharded.load().fingerprint() == healthy
    server.offline = False
    assert fetched_by(sharded.load, server) == [changed]
    stored = sharded.run(STORED)
    assert digest(server, changed) in stored and old not in stored


@pytest.mark.parametrize("worker", [True, False])
def test_cancelled_load_resumes_with_the_files_that_were_whole(sharded, healthy, worker):
    server, last = sharded.server, sharded.shards[4]
    server.faults[last] = ["stall"]
    sharded.start_load(worker=worker)
    missing = "kilnlm.listCachedModels().then(([model]) => model && model.bytes - model.cached)"
    sharded.wait_until(lambda: sharded.run(missing) == len(server.read(last)) and not server.faults[last])
    assert sharded.run("stop.abort(), outcome").startswith("AbortError")
    assert fetched_by(sharded.load, server) == [last]
    assert sharded.fingerprint() == healthy


def test_damaged_file_is_never_kept(sharded, healthy):
    server, (wrong, *spoiled, _) = sharded.server, sharded.shards
    server.faults[wrong] = ["flip"] * 3
    assert_refused(sharded.try_load(), "DownloadError", "damaged")
    assert digest(server, wrong) not in sharded.run(STORED)
    sharded.load()
    spoil = """async (digests) => {
      const cache = await caches.open("kilnlm-files");
      for (const [index, digest] of digests.entries()) {
        const key = (await cache.keys()).find(({ url }) => url.endsWith(digest));
        const { size } = await (await cache.match(key)).blob();
        await cache.put(key, new Response(new Uint8Array(size + index - 1)));
      }
      const models = await caches.open("kilnlm-models");
      for (const key of await models.keys()) await models.put(key, new Response("{"));
    }"""
    sharded.run(spoil, [digest(server, name) for name in spoiled])
    assert fetched_by(sharded.load, server) == spoiled
    assert sharded.fingerprint() == healthy
    assert fetched_by(sharded.load, server) == []


@pytest.mark.parametrize("quota", [1, 100_000])
def test_full_quota_means_running_uncached(sharded, healthy, quota):
    origin = sharded.open().run("location.origin")
    session = sharded.page.context.new_cdp_session(sharded.page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": quota})
    assert sharded.load().fingerprint() == healthy
    assert fetched_by(sharded.load, sharded.server) != []
    assert all(model["cached"] < model["bytes"] for model in sharded.run("kilnlm.listCachedModels()"))


def test_blocked_storage_means_running_uncached(sharded, healthy):
    sharded.server.add_clock(
        "CacheStorage.prototype.open = async () => { throw new DOMException('', 'SecurityError') }"
    )
    assert sharded.load().fingerprint() == healthy
    assert sharded.run("(url) => kilnlm.deleteCachedModel(url).then(kilnlm.listCachedModels)", MODEL) == []


@pytest.mark.parametrize("first_tab_hangs", [False, True])
def test_two_tabs_share_one_download_but_neither_holds_the_other_up(sharded, healthy, first_tab_hangs):
    server, slow = sharded.server, sharded.shards[0]
    server.faults[slow] = ["stall"]
    missing = "kilnlm.listCachedModels().then(([model]) => model && model.bytes - model.cached)"
    sharded.start_load().wait_until(lambda: sharded.run(missing) == len(server.read(slow)) and not server.faults[slow])
    second = Runtime(sharded.page.context.new_page(), server, worker=True, device="wasm").start_load()
    waiting = "navigator.locks.query().then(({ pending }) => pending.map(({ name }) => name).join())"
    second.wait_until(lambda: digest(server, slow) in second.run(waiting))
    if first_tab_hangs:
        assert second.on_gpu_thread(f"clock.expire({TURN_MS})")
        assert second.run("outcome") == "no error"
    server.resume.set()
    for tab in sharded, second:
        assert tab.run("outcome") == "no error"
        assert tab.fingerprint() == healthy
    assert [server.requested.count(shard) for shard in sharded.shards] == [1 + first_tab_hangs, 1, 1, 1, 1]


def test_models_share_files_and_deleting_one_spares_the_other(sharded, healthy):
    server = sharded.server
    sharded.load()
    assert fetched_by(lambda: sharded.load(TWIN), server) == ["models/tiny #2/weights/00000.safetensors"]
    listed = sharded.run("kilnlm.listCachedModels()")
    assert [(each["url"], each["name"]) for each in listed] == [(server.url + url, "tiny") for url in (MODEL, TWIN)]
    assert all(each["cached"] == each["bytes"] > 0 for each in listed)

    delete = "(url) => kilnlm.deleteCachedModel(url).then(kilnlm.listCachedModels)"
    assert sharded.run(delete, MODEL.rstrip("/")) == listed[1:]
    assert not {digest(server, shard) for shard in sharded.shards} & set(sharded.run(STORED))
    assert sharded.run(delete, TWIN) == sharded.run(STORED) == []
    assert sharded.fingerprint() == healthy

"""The site on a plain file host, with the tiny model in the real runtime."""

import gzip
import json
import re

import pytest
from chat_page import PHONE, ChatPage, assert_accessible, file_host, wait_until
from playwright.sync_api import expect
from runtime_page import MANIFEST, MODEL, SHARD
from static_server import StaticServer

from kilnlm.site import build_site

BUDGET = 125_000


@pytest.fixture
def chat(page, server):
    # A random model then writes as many tokens as it is asked for.
    server.edit_json(MANIFEST, stop_token_ids=[])
    return ChatPage(page)


@pytest.mark.thorough
def test_a_model_is_chosen_downloaded_kept_and_removed(page, server, chat):
    server.stalled.add(SHARD)
    chat.visit(server.url).configure(max_tokens=8)
    status, models = page.locator("#progress-text"), page.locator("#models label")
    expect(status).to_have_text(re.compile(r"^[\d.]+ MB to download$"))
    assert MANIFEST not in server.requested

    chat.button("Load model").click()
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"0\.[3-9]"))
    chat.button("Cancel").click()
    expect(chat.button("Load model")).to_be_visible()
    expect(chat.alerts).to_have_count(0)

    page.evaluate("""new MutationObserver(() => window.seen += document.querySelector("#progress-text").textContent)
      .observe(document.querySelector("#progress-text"), { childList: true })""")
    chat.button("Load model").click()
    chat.say("Sent while it loads")
    expect(status).to_contain_text("waiting")
    server.resume.set()
    chat.ready()
    assert re.search(r"MB of [\d.]+ MB · [\d.]+ MB/s · \d+ (s|min) left", page.evaluate("seen"))
    expect(page.locator(".speed")).to_have_text(re.compile(r"[\d.]+ tokens/s"))
    expect(page.locator(".note")).to_have_text("The reply reached the limit in Settings.")
    expect(page.locator("#device")).to_have_text(re.compile(r"CPU · WebAssembly, \d+ thread"))

    chat.button("Model: tiny").click()
    expect(models).to_have_text([re.compile(r"tiny .*downloaded"), re.compile(r"tiny #2 .*to download")])
    assert_accessible(page)
    chat.button("Remove tiny from this device").click()
    expect(models.first).to_contain_text("to download")
    models.last.click()
    chat.button("Done").click()
    chat.ask("Hello")
    expect(page.locator(".model")).to_have_text(["tiny", "tiny #2"])
    assert "models/tiny #2/weights/00000.safetensors" in server.requested


def test_one_visit_gives_threads_and_works_offline_until_the_site_changes(page, tiny_site):
    with StaticServer(tiny_site) as server:
        chat = ChatPage(page).visit(server.url).configure(max_tokens=8, temperature=0)
        assert page.evaluate("crossOriginIsolated")
        answer = chat.ask("Hello")
        server.replaced["app.js"] = server.read("app.js") + b";window.version = 2"
        server.replaced["models.json"] = server.read("models.json").replace(b'"tiny"', b'"renamed"')
        chat.reload()
        assert page.evaluate("version") == 2
        expect(chat.button("Model: renamed")).to_be_visible()
        wait_until(page, "caches.match('bench.css').then(Boolean)")
    # Nothing listens there now.
    chat.visit(server.url + "index.html")
    assert page.evaluate("[version, crossOriginIsolated]") == [2, True]
    assert chat.ask("Hello") == answer
    expect(chat.answers.locator("*").first).to_be_attached()
    page.get_by_role("link", name="Benchmark this device").click()
    expect(chat.button("Run")).to_be_enabled()


@pytest.mark.thorough
def test_a_full_context_drops_the_oldest_turns_and_says_so(page, server, chat):
    server.edit_json(MANIFEST, context_length=128)
    chat.visit(server.url).configure(max_tokens=4, temperature=0)
    for _ in range(4):
        chat.ask("The potter stacks the kiln")
    expect(page.locator(".note").first).not_to_contain_text("context")
    expect(page.locator(".note").last).to_contain_text(re.compile(r"did not see the [246] oldest messages"))
    expect(chat.alerts).to_have_count(0)

    chat.ask("x " * 200)
    expect(chat.alerts).to_contain_text("128")
    assert chat.ask("The fire")


@pytest.mark.thorough
def test_the_gpu_can_be_chosen_and_the_chat_goes_on_after_it_is_lost(page, server, chat):
    server.add_probe("probe.forcedTokens = Array(99).fill(40)")
    chat.visit(server.url).configure(device="webgpu", max_tokens=4)
    assert chat.ask("Hello") == "FFFF"
    expect(page.locator("#device")).to_contain_text("Software adapter, not a GPU")
    page.workers[-1].evaluate("probe.device.destroy(), probe.device.lost.then(() => {})")
    assert chat.ask("Again") == "FFFF"
    expect(page.locator("#download")).to_be_hidden()


@pytest.mark.thorough
@pytest.mark.parametrize("answer", [404, "log_in"])
def test_the_service_worker_leaves_when_another_site_takes_the_address(page, server, chat, answer):
    chat.visit(server.url)
    server.replaced["index.html"] = b"<title>Other</title>"
    server.faults["sw.js"] = [answer] * 20
    page.reload()
    assert page.title() == "Other"
    wait_until(page, "navigator.serviceWorker.getRegistration().then((found) => !found)")
    page.goto(server.url + "?again")
    assert not page.evaluate("crossOriginIsolated")


@pytest.mark.thorough
def test_weights_stay_on_a_host_that_redirects_and_the_policy_allows_no_other(browser, tiny_artifact, tmp_path):
    with (
        file_host(tiny_artifact.parent) as storage,
        file_host(tmp_path, redirect=storage.url) as hub,
        file_host(tmp_path) as stranger,
        file_host(tmp_path / "site") as site,
        browser.new_context() as context,
    ):
        build_site([tiny_artifact], tmp_path / "site", [f"{hub.url}/tiny"], [storage.url])
        chat = ChatPage(page := context.new_page()).visit(site.url).configure(max_tokens=8, temperature=0)
        assert chat.ask("Hello")
        assert page.evaluate("crossOriginIsolated")
        assert "tiny/weights/00000.safetensors" in storage.sent
        for scope in page, page.workers[0]:
            assert (
                scope.evaluate("(url) => fetch(url).then(() => 'allowed', () => 'refused')", stranger.url) == "refused"
            )
        assert stranger.sent == []


@pytest.mark.parametrize("device", ["wasm", pytest.param("webgpu", marks=pytest.mark.thorough)])
def test_benchmark_times_every_kernel_and_offers_json(page, serve, tiny_site, device):
    page.set_viewport_size(PHONE)
    server = serve(tiny_site)
    # Few tokens, for the software adapter's sake.
    server.edit_json(MANIFEST, context_length=8)
    server.edit_plan(MODEL, lambda plan: plan["state"].update(max_tokens=8), device)
    page.goto(server.url + "bench.html")
    expect(page.get_by_role("button", name="Run")).to_be_enabled()
    page.get_by_label("Device").select_option(device)
    page.get_by_role("button", name="Run").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download JSON").click()
    report = json.loads(download.value.path().read_text())
    assert report == json.loads(page.get_by_label("Result as JSON").input_value())
    assert report["model"]["device"]["name"] == device
    assert min(report["prefill"]["median"], report["decode"]["median"]) > 0

    stages = json.loads((tiny_site / f"models/tiny/{device}/plan.json").read_text())["stages"]
    decoding = [kernel for kernel in report["kernels"] if kernel["phase"] == "decode"]
    launches = sum(len(stages[stage][0]["launches"]) for stage in ("layers", "head", "sample"))
    assert sum(kernel["launches"] for kernel in decoding) == launches
    assert all(kernel["microseconds"] > 0 for kernel in report["kernels"])
    [qkv] = [kernel for kernel in decoding if "qkv" in kernel["weights"] and kernel["kernel"].startswith("mat")]
    expect(page.get_by_role("row").filter(has=page.get_by_text(qkv["kernel"])).first).to_contain_text(qkv["variant"])
    expect(page.get_by_role("row")).to_have_count(len(report["kernels"]) + 2)
    assert_accessible(page)


def test_all_but_the_weights_and_tokenizer_fit_the_budget(page, real_artifact, tmp_path):
    site = tmp_path / "site"
    [listing] = build_site([real_artifact("135M", "q4")], site)
    with file_host(site) as host:
        chat = ChatPage(page).visit(host.url).configure(max_tokens=8, temperature=0)
        # The page asks for more once it has a token. A request sent at that moment marks the place.
        page.evaluate("""() => {
          const post = ServiceWorker.prototype.postMessage;
          ServiceWorker.prototype.postMessage = function (message) {
            const request = new XMLHttpRequest();
            request.open("GET", "LICENSES.txt", false);
            request.send();
            post.call(this, message);
          };
        }""")
        assert "Paris" in chat.ask("What is the capital of France?")
    before = [
        name for name in host.sent[: host.sent.index("LICENSES.txt")] if not re.search("weights/|tokenizer", name)
    ]
    assert {"index.html", "sw.js", "kilnlm.js", f"{listing['url']}wasm/plan.json"} <= set(before)
    # WebGPU fetches its own folder in place of wasm's. The software adapter would take minutes to show that.
    fetched = {"wasm": [site / name for name in before]}
    fetched["webgpu"] = [path for path in fetched["wasm"] if path.parent.name != "wasm"]
    fetched["webgpu"] += (site / listing["url"] / "webgpu").iterdir()
    sizes = {
        device: sum(len(gzip.compress(path.read_bytes(), 6)) for path in paths) for device, paths in fetched.items()
    }
    print(sizes)
    assert max(sizes.values()) < BUDGET, sizes

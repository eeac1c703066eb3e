"""Real Chromium on its software WebGPU adapter, and local servers for it. `KILNLM_CHROMIUM` names another binary."""

import contextlib
import json
import os
import shutil
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from runtime_page import BATCH, MODEL, Runtime
from static_server import LAN_HOST, StaticServer

import kilnlm
from kilnlm.site import build_site

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {LAN_HOST} 127.0.0.1",
]
THREADS = ["worker", "page"]
# Long enough for a busy machine. No test measures time.
PATIENCE_MS = 120_000


@pytest.fixture(scope="session")
def chromium():
    path = os.environ.get("KILNLM_CHROMIUM") or next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    if not path:
        pytest.fail("The browser tests need Chromium. Put it on PATH, or set KILNLM_CHROMIUM.")
    return path


@pytest.fixture(scope="session")
def browser(chromium):
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@contextlib.contextmanager
def watched_page(browser):
    """A new tab. It is a failure if the tab leaves an error uncaught, or if it or a worker asks a second origin."""
    errors, origins = [], set()
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: origins.add(urlsplit(request.url).netloc))
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
    assert len(origins) <= 1


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def serve():
    """`serve(folder)` starts a `StaticServer` that lasts for the test."""
    with contextlib.ExitStack() as servers:
        yield lambda folder: servers.enter_context(StaticServer(folder))


@pytest.fixture
def blank_page(page, serve, tmp_path):
    """An empty page on 127.0.0.1, where scripts can use WebGPU."""
    page.goto(serve(tmp_path).blank_url)
    return page


@pytest.fixture(scope="session")
def tiny_site(tiny_artifact, tmp_path_factory):
    """The tiny model twice, as `tiny` and as `tiny #2`, whose name needs escaping in a URL."""
    folder = tmp_path_factory.mktemp("site")
    build_site([tiny_artifact, shutil.copytree(tiny_artifact, folder / "tiny #2")], folder / "site")
    return folder / "site"


@pytest.fixture
def server(serve, tiny_site):
    """The tiny site with empty kernels, for tests of all but the numbers: SwiftShader is slow to compile real ones."""

    def empty_kernels(plan):
        del plan["choices"]
        for name, kernel in plan["kernels"].items():
            kernel["source"] = f"@compute @workgroup_size(1) fn {name}() {{}}"

    server = serve(tiny_site)
    server.add_probe()
    for listing in json.loads(server.read("models.json")):
        server.edit_plan(unquote(listing["url"]), empty_kernels)
    return server


@pytest.fixture(params=THREADS)
def runtime(request, page, server):
    """Not yet loaded, and with empty kernels."""
    return Runtime(page, server, worker=request.param == "worker")


@pytest.fixture
def sharded(page, serve, tiny_site):
    """A runtime on wasm that has not loaded yet, with the clock probe. Its `shards` are the model's five."""
    server = serve(tiny_site)
    server.add_clock()
    runtime = Runtime(page, server, worker=True, device="wasm")
    runtime.shards = server.reshard(MODEL, 5)
    return runtime


@pytest.fixture(scope="session")
def healthy(browser, tiny_site):
    """The fingerprint of the tiny model on wasm, when nothing goes wrong."""
    with watched_page(browser) as page, StaticServer(tiny_site) as server:
        return Runtime(page, server, worker=False, device="wasm").load().fingerprint()


def cut_small(plan):
    plan["state"]["max_tokens"] = BATCH
    for program in plan["stages"]["layers"][1:]:
        program["launches"][4]["ends_submit"] = True


@pytest.fixture(scope="module", params=["worker", pytest.param("page", marks=pytest.mark.thorough)])
def loaded(request, browser, tiny_site):
    """The tiny model with its real kernels, in batches so small that its context holds several, of two submits.

    The worker checks its kernels at load. The page pins the portable ones, which are the same on this adapter.
    """
    with watched_page(browser) as page, StaticServer(tiny_site) as server:
        server.add_probe()
        server.edit_plan(MODEL, cut_small)
        yield Runtime(page, server, worker=request.param == "worker").load(portable=request.param == "page")


@pytest.fixture(scope="module")
def reference(tiny_artifact):
    """The tiny model in Python, on the same kernels."""
    with kilnlm.load(tiny_artifact, device="webgpu") as model:
        yield model

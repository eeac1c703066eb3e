"""Real Chromium on its software WebGPU adapter, and local servers for it. `KILNLM_CHROMIUM` names another binary."""

import contextlib
import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from runtime_page import Runtime
from static_server import StaticServer

import kilnlm
from kilnlm.site import build_site

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
# Long enough for a busy machine. No test measures time.
PATIENCE_MS = 120_000


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("KILNLM_CHROMIUM") or next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    if not path:
        pytest.fail("The browser tests need Chromium. Put it on PATH, or set KILNLM_CHROMIUM.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    """A new tab. The test fails if the tab leaves an error uncaught, or if it or a worker asks a second origin."""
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
    """Serves the tiny site, with gpu_probe.js running ahead of the runtime on every thread."""
    server = serve(tiny_site)
    server.add_probe()
    return server


@pytest.fixture(params=[True, False], ids=["worker", "page"])
def runtime(request, page, server):
    return Runtime(page, server, worker=request.param)


@pytest.fixture(scope="session")
def reference(tiny_artifact):
    """The tiny model in Python, on the same kernels."""
    with kilnlm.load(tiny_artifact, device="webgpu") as model:
        yield model

"""Each of examples/, run on what `npm pack` makes, gives the reply that the runtime gives in a plain page."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
from playwright.sync_api import expect
from runtime_page import Runtime
from static_server import StaticServer

CHECKOUT = Path(__file__).parents[2]
QUESTION = "Why is the sky blue?"
REQUEST = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 32}
STRUCTURED = REQUEST | {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 7}}}
}
ENVIRONMENT = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "NO_COLOR": "1"}
REPLY = """async ([url, options, request]) => {
  const model = await kilnlm.load(url, options);
  return (await model.chat.completions.create(request)).choices[0].message.content;
}"""


def call(*line, cwd):
    result = subprocess.run(line, cwd=cwd, env=ENVIRONMENT, capture_output=True, timeout=300)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return result.stdout.decode()


@contextlib.contextmanager
def listening(*line, cwd):
    """Runs a server that prints its address, and gives its port."""
    with subprocess.Popen(
        line, cwd=cwd, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            yield next(int(found[1]) for each in process.stdout if (found := re.search(r'(?:0\.1|"port"):(\d+)', each)))
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def project(tiny_artifact, tmp_path_factory):
    """A copy of examples/, with the package and the tiny model in place."""
    ignored = shutil.ignore_patterns("node_modules", "public", "dist")
    folder = shutil.copytree(CHECKOUT / "examples", tmp_path_factory.mktemp("package") / "examples", ignore=ignored)
    call("npm", "pack", "--pack-destination", folder, cwd=CHECKOUT)
    [tarball] = folder.glob("*.tgz")
    call("npm", "install", "--no-save", "--ignore-scripts", "--no-audit", "--prefer-offline", tarball, cwd=folder)
    shutil.copytree(tiny_artifact, folder / "public" / "model")
    return folder


@pytest.fixture(scope="module")
def expected(browser, tiny_site):
    """The reply on the best kernels for this processor, and on the portable ones."""
    with browser.new_page() as page, StaticServer(tiny_site) as server:
        runtime = Runtime(page, server, worker=False).open()
        return [runtime.run(REPLY, ["models/tiny/", {"portable": portable}, REQUEST]) for portable in (False, True)]


def assert_page_replies(page, url, expected):
    page.goto(url)
    expect(page.locator("output")).not_to_be_empty()
    expect(page.locator("progress")).to_have_count(0)
    assert page.locator("output").text_content() == expected[0]
    assert page.workers


def test_package_holds_only_the_built_runtime_and_needs_nothing_else(project):
    with tarfile.open(next(project.glob("*.tgz"))) as tarball:
        names = {name.removeprefix("package/") for name in tarball.getnames()}
        assert "dependencies" not in json.load(tarball.extractfile("package/package.json"))
    assert {name for name in names if not name.startswith("runtime_web/dist/")} == {
        "LICENSE",
        "README.md",
        "package.json",
    }
    assert "runtime_web/dist/LICENSES.txt" in names


def test_bundlers_are_told_to_leave_computed_imports_alone(project):
    code = (project / "node_modules/kilnlm/runtime_web/dist/kilnlm.js").read_text()
    assert code.count("import(") == code.count("import(/* webpackIgnore: true */") > 0


def test_types_accept_the_example_and_refuse_a_mistake(project):
    mistake = 'import { load } from "kilnlm";\n// @ts-expect-error\nawait load("model/", { device: "cuda" });'
    (project / "mistake.ts").write_text(mistake)
    options = ["--noEmit", "--strict", "--module", "nodenext", "--skipLibCheck", "false"]
    assert call(CHECKOUT / "node_modules/.bin/tsc", *options, "vite/main.ts", "mistake.ts", cwd=project) == ""


def test_node(project, expected):
    assert call("node", "node.js", "public/model", QUESTION, cwd=project) == expected[0]


def test_node_has_workers_threads_and_grammars_and_exits_by_itself(project):
    script = f"""
      import {{ load }} from "kilnlm";
      for (const worker of [true, false]) {{
        const model = await load("public/model", {{ worker, threads: 2 }});
        const reply = await model.chat.completions.create({json.dumps(STRUCTURED)});
        console.log(model.info.device.threads, reply.choices[0].message.content);
        if (worker) await model.dispose();
      }}
      await load("public/absent").catch((error) => console.log(error.name, /ENOENT/.test(error.message)));"""
    output = call("node", "--input-type=module", "--eval", script, cwd=project)
    assert output.splitlines() == ["2 7", "2 7", "DownloadError true"]


def test_deno(project, expected):
    line = ["run", "--allow-read", "--allow-sys", "deno.ts", "public/model", QUESTION]
    assert call("node_modules/.bin/deno", *line, cwd=project) == expected[0] + "\n"


def test_workerd(project, expected):
    # Not the script that starts it, which would not pass on the descriptor.
    [workerd] = project.glob("node_modules/@cloudflare/*/bin/workerd")
    line = ["serve", "workerd/config.capnp", "--socket-addr", "http=127.0.0.1:0", "--control-fd", "1"]
    with listening(workerd, *line, cwd=project) as port, ThreadPoolExecutor() as pool:

        def ask(request):
            with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
                connection.request("POST", "/", json.dumps(request))
                return json.load(connection.getresponse())

        *replies, refusal = pool.map(ask, [REQUEST, REQUEST, STRUCTURED])
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [expected[1]] * 2
    assert "cannot import structured.js" in refusal["error"]["message"]


def test_script_tag(page, serve, project, expected):
    assert_page_replies(page, f"{serve(project).url}script-tag/index.html", expected)


def test_script_from_another_origin_still_has_its_workers(browser, serve, project):
    cdn, site = serve(project / "node_modules/kilnlm/runtime_web/dist"), serve(project / "public")
    cdn.headers["Access-Control-Allow-Origin"] = "*"
    site.isolate()
    with browser.new_page() as page:
        page.goto(site.blank_url)
        page.evaluate("async (url) => { globalThis.kilnlm = await import(url) }", f"{cdn.url}kilnlm.js")
        assert page.evaluate(REPLY, ["model/", {"threads": 2}, STRUCTURED]) == "7"
        Runtime(page, site, worker=True).wait_until(lambda: len(page.workers) == 2)


def test_vite(page, browser, serve, project, expected):
    main = project / "vite" / "main.ts"
    main.write_text(main.read_text() + "Object.assign(globalThis, { kilnlm: { load } });")
    vite = ["node", "node_modules/vite/bin/vite.js"]

    def check(page, url):
        assert_page_replies(page, url, expected)
        for worker in True, False:
            assert page.evaluate(REPLY, ["model/", {"worker": worker}, STRUCTURED]) == "7"

    call(*vite, "build", "vite", cwd=project)
    check(page, serve(project / "vite" / "dist").url)
    with listening(*vite, "vite", "--host", "127.0.0.1", cwd=project) as port, browser.new_page() as developing:
        check(developing, f"http://127.0.0.1:{port}/")

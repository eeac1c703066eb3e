"""`kilnlm site` assembles the page and the browser's share of each artifact."""

import json
import shutil

import pytest

from checkpoints import folder_contents
from commands import fail, succeed
from kilnlm.artifact import Artifact
from kilnlm.errors import KilnError
from kilnlm.model_hosts import folder_url
from kilnlm.site import site_files
from kilnlm_compile.pipeline import compile_model


def test_site_holds_the_page_and_no_native_code(tiny_artifact, tmp_path):
    site = tmp_path / "site"
    succeed("site", tiny_artifact, shutil.copytree(tiny_artifact, tmp_path / "my model #2"), "-o", site)
    assert {"index.html", "kilnlm.js"} <= {path.name for path in site.iterdir()}
    copy = Artifact.open(site / "models" / "my model #2")
    copy.verify()
    assert copy.manifest["targets"] == ["wasm", "webgpu"]
    assert set(copy.manifest["files"]) == {
        name for name in Artifact.open(tiny_artifact).manifest["files"] if not name.startswith("cpu/")
    }
    assert not list(site.rglob("cpu"))
    size = sum(len(data) for name, data in folder_contents(copy.folder).items() if name != "kilnlm.json")
    assert json.loads((site / "models.json").read_text()) == [
        {"name": "tiny", "url": "models/tiny/", "bytes": size},
        {"name": "my model #2", "url": "models/my%20model%20%232/", "bytes": size},
    ]


def test_an_earlier_site_is_replaced_unless_someone_added_to_it(tiny_artifact, artifact_copy, tmp_path):
    site = tmp_path / "site"
    succeed("site", tiny_artifact, "-o", site)
    succeed("site", artifact_copy, "-o", site)
    assert [path.name for path in (site / "models").iterdir()] == [artifact_copy.name]
    (site / "CNAME").write_text("mine")
    before = folder_contents(site)
    assert "such as CNAME" in fail("site", tiny_artifact, "-o", site)
    assert folder_contents(site) == before


@pytest.mark.parametrize("name", ["index.html", "models.json"])
def test_someone_elses_site_is_refused(tiny_artifact, tmp_path, name):
    (tmp_path / name).write_text('["mine"]')
    assert name in fail("site", tiny_artifact, "-o", tmp_path)
    assert folder_contents(tmp_path) == {name: b'["mine"]'}


def test_unsuitable_artifacts_are_refused(tiny_checkpoint, tiny_artifact, tmp_path):
    bare = compile_model(tiny_checkpoint, tmp_path / "bare", targets=(), calibrate=False).folder
    namesake = shutil.copytree(tiny_artifact, tmp_path / "TINY")
    assert "no target that runs in a browser" in fail("site", bare, "-o", tmp_path / "site")
    assert "Two models would be called TINY" in fail("site", tiny_artifact, namesake, "-o", tmp_path / "site")
    assert not (tmp_path / "site").exists()


def test_model_url_leaves_the_weights_out_and_lets_the_pages_reach_them(tiny_artifact, tmp_path):
    site = tmp_path / "site"
    options = "--model-url", "https://huggingface.co/org/tiny", "--allow-origin", "https://CDN.example.com/"
    for _ in range(2):
        succeed("site", tiny_artifact, "-o", site, *options)
    assert not (site / "models").exists()
    assert json.loads((site / "models.json").read_text())[0]["url"] == "https://huggingface.co/org/tiny/resolve/main/"
    sources = "https://huggingface.co https://*.huggingface.co https://*.hf.co https://cdn.example.com"
    for name in "index.html", "bench.html", "sw.js":
        assert f"connect-src 'self' {sources};" in (site / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("url", "folder"),
    [
        ("HTTPS://Example.com", "https://example.com/"),
        ("https://example.com:8443/my models/a%20b/kilnlm.json", "https://example.com:8443/my%20models/a%20b/"),
        ("https://hf.co/org/name/", "https://huggingface.co/org/name/resolve/main/"),
        ("https://huggingface.co/org/name/tree/v2/q4", "https://huggingface.co/org/name/resolve/v2/q4/"),
        ("https://huggingface.co/datasets/org/name", "https://huggingface.co/datasets/org/name/resolve/main/"),
        ("https://huggingface.co/org/name/resolve/main/", "https://huggingface.co/org/name/resolve/main/"),
    ],
)
def test_addresses_as_people_copy_them(url, folder):
    assert folder_url(url) == folder


@pytest.mark.parametrize(
    ("urls", "origins", "message"),
    [
        *(
            ([url], [], "should be a folder's address")
            for url in (
                "org/name",
                "http://example.com/",
                "https://me:secret@example.com/",
                "https://example.com/?token=1",
                "https://*.example.com/",
                'https://example.com;script-src"/',
                "https://example.com\n",
            )
        ),
        (["https://a.example", "https://b.example"], [], "one --model-url for each"),
        (["https://a.example"], ["https://b.example; script-src *"], "--allow-origin"),
        ([], ["https://b.example"], "needs one"),
    ],
)
def test_bad_addresses_are_refused(tiny_artifact, urls, origins, message):
    with pytest.raises(KilnError, match=message):
        site_files({"tiny": Artifact.open(tiny_artifact)}, urls=urls, origins=origins)

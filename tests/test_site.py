"""`kilnlm site` assembles the page and the browser's share of each artifact."""

import json
import shutil

import pytest

from checkpoints import folder_contents
from commands import fail, succeed
from kilnlm.artifact import Artifact
from kilnlm_compile.pipeline import compile_model


def test_site_holds_the_page_and_no_native_code(tiny_artifact, tmp_path):
    site = tmp_path / "site"
    succeed("site", tiny_artifact, shutil.copytree(tiny_artifact, tmp_path / "my model #2"), "-o", site)
    assert {"index.html", "kilnlm.js"} <= {path.name for path in site.iterdir()}
    copy = Artifact.open(site / "models" / "my model #2")
    copy.verify()
    assert copy.manifest["targets"] == ["webgpu"]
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

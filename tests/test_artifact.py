"""The artifact reader says what is wrong with a folder before any device sees it."""

import json

import numpy as np
import pytest

from checkpoints import edit_json
from kilnlm import KilnError
from kilnlm.artifact import Artifact
from kilnlm.memory import address_of
from kilnlm_compile.pipeline import compile_model

SHARD = "weights/00000.safetensors"


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return compile_model(tiny_checkpoint, tmp_path / "out", targets=(), calibrate=False).folder


def test_tensors_are_read_only_views_of_one_mapping(folder):
    artifact = Artifact.open(folder)
    rope, head = artifact.tensor("rope"), artifact.tensor("head.0")
    entries = artifact.manifest["tensors"]
    assert address_of(head) - address_of(rope) == entries["head.0"]["offset"] - entries["rope"]["offset"]
    assert head.readonly and address_of(head) == np.asarray(head).ctypes.data
    with pytest.raises(KilnError, match="lists no tensor tail"):
        artifact.tensor("tail")


def test_folder_that_is_no_artifact(tiny_checkpoint, tmp_path):
    with pytest.raises(KilnError, match="There is no folder"):
        Artifact.open(tmp_path / "absent")
    with pytest.raises(KilnError, match="not a kilnlm artifact"):
        Artifact.open(tiny_checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3, "files": None}, "format 3.*Upgrade kilnlm"),
        ({"stop_token_ids": [2, "3"]}, "stop_token_ids.1 should be int"),
        ({"sampling": {"temperature": 1}}, "sampling.top_k is missing"),
        ({"spec": {}}, "spec.vocab_size"),
        ({"targets": ["cpu"]}, "does not list cpu/plan.json"),
        ({"files": {"../other": {"bytes": 1, "sha256": ""}}}, "not a path inside the artifact"),
        ({"files": {"/other": {"bytes": 1, "sha256": ""}}}, "not a path inside the artifact"),
        ({"tensors": {"rope": {"file": SHARD, "offset": 64, "bytes": 2**30}}}, "rope lies outside its file"),
        ({"tensors": {"rope": {"file": SHARD, "offset": 4, "bytes": 64}}}, "rope is not aligned"),
    ],
)
def test_damaged_manifest(folder, change, message):
    edit_json(folder / "kilnlm.json", **change)
    with pytest.raises(KilnError, match=message):
        Artifact.open(folder)


def test_only_the_stop_strings_of_the_manifest_are_optional(folder):
    manifest = Artifact.open(folder).manifest
    # Artifacts from before there were stop strings still load.
    del manifest["stop_strings"]
    (folder / "kilnlm.json").write_text(json.dumps(manifest))
    Artifact.open(folder)
    for key in manifest:
        (folder / "kilnlm.json").write_text(json.dumps({name: manifest[name] for name in manifest.keys() - {key}}))
        with pytest.raises(KilnError, match=f"damaged: {key} is missing"):
            Artifact.open(folder)


def test_shard_that_is_altered_cut_off_or_missing(folder):
    data = (folder / SHARD).read_bytes()
    (folder / SHARD).write_bytes(data[::-1])
    artifact = Artifact.open(folder)
    with pytest.raises(KilnError, match=f"{SHARD} does not match its SHA-256"):
        artifact.verify()
    (folder / SHARD).write_bytes(data[:100])
    with pytest.raises(KilnError, match=f"{SHARD} has 100 bytes instead of"):
        Artifact.open(folder)
    (folder / SHARD).unlink()
    with pytest.raises(KilnError, match=f"{SHARD} is missing"):
        Artifact.open(folder)


def test_target_that_was_not_compiled(folder):
    with pytest.raises(KilnError, match=r"has no cpu target.*--target cpu"):
        Artifact.open(folder).plan("cpu")

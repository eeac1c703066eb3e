"""Checkpoints and artifacts, each made once for the whole run. Copy one before changing it."""

import fcntl
import functools
import os
import shutil

import pytest

from checkpoints import make_checkpoint
from family_cases import FAMILIES, POSITIONS


def compile_model(*arguments, **options):
    from kilnlm_compile.pipeline import compile_model

    return compile_model(*arguments, **options).folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILNLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny")


@pytest.fixture(scope="session")
def tiny_artifact(tiny_checkpoint, tmp_path_factory):
    """In q4, for the default targets."""
    return compile_model(tiny_checkpoint, tmp_path_factory.mktemp("artifact") / "tiny")


@pytest.fixture(scope="module")
def family_checkpoint(tmp_path_factory):
    """`family_checkpoint("qwen2")` is a tiny one with that family's features."""

    @functools.cache
    def make(name):
        config = FAMILIES[name].config | {"max_position_embeddings": POSITIONS}
        return make_checkpoint(tmp_path_factory.mktemp(name) / "checkpoint", model_type=name, **config)

    return make


@pytest.fixture
def checkpoint_copy(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def artifact_copy(tiny_artifact, tmp_path):
    return shutil.copytree(tiny_artifact, tmp_path / "artifact")


@pytest.fixture(scope="session")
def real_checkpoint():
    """`real_checkpoint("135M")` is the folder of that SmolLM2."""
    from kilnlm_compile.source import locate

    @functools.cache
    def download(size="135M"):
        source = locate(hub_id(size))
        source.generation(), source.tokenizer(), source.checkpoint(), source.config
        return source.files.folder

    return download


@pytest.fixture(scope="session")
def real_artifact(tmp_path_factory):
    """`real_artifact("135M", "q4")` is that SmolLM2. Calibration takes minutes, so it is off.

    In q4 it has the default targets, and otherwise one. The processes of a parallel run share it.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def build(size="135M", quant="q4", calibrate=False, target="cpu"):
        options = {} if quant == "q4" else {"targets": [target]}
        folder = root / f"real-{calibrate}-{target}" / f"SmolLM2-{size}-{quant}"
        with (root / f"{size}-{quant}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                compile_model(hub_id(size), folder, quant=quant, calibrate=calibrate, **options)
        return folder

    return build


@pytest.fixture(scope="module")
def one_instruction_set():
    """Halves the time of each compile for the CPU, by leaving out the library that this machine would not load."""
    from kilnlm_compile.targets import cpu

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "ISAS", [cpu.instruction_set_here()[0]])
        yield


def hub_id(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"

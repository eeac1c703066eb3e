"""Loading on `vulkan`, `metal` and `webgpu`: real checks on a software adapter, and each refusal."""

import json
import sys

import numpy as np
import pytest
import wgpu

import kilnlm
from kilnlm import KilnError
from kilnlm.artifact import Artifact
from kilnlm.cli import main
from kilnlm.devices import webgpu
from kilnlm_compile.pipeline import compile_model
from plan_edits import decode_only, keep_programs, prefer, spoil


@pytest.fixture(scope="module")
def native(tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native") / "tiny"
    return compile_model(tiny_checkpoint, folder, targets=["vulkan", "metal", "cpu"], calibrate=False).folder


@pytest.fixture
def plan(native, monkeypatch, tmp_path):
    """The `vulkan` plan, which loads see as the test leaves it. Nothing is remembered from other tests."""
    stored, plan = Artifact.plan, Artifact.open(native).plan("vulkan")
    monkeypatch.setattr(Artifact, "plan", lambda self, name: dict(plan) if name == "vulkan" else stored(self, name))
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    return plan


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Artifact, "tensor", lambda *_: pytest.fail("Weights were read."))


def assert_like_the_cpu(model, *prompts):
    with kilnlm.load(model.artifact.folder, "cpu") as cpu:
        for ids in prompts:
            expected = cpu.logits(ids)
            assert np.linalg.norm(model.logits(ids) - expected) < 0.03 * np.linalg.norm(expected)


def test_each_target_carries_the_variants_for_its_hardware(native):
    def needs(target):
        choices = Artifact.open(native).plan(target)["choices"].values()
        assert all(choice["variants"][0]["needs"] == [] for choice in choices)
        return {feature for choice in choices for variant in choice["variants"] for feature in variant["needs"]}

    assert needs("vulkan") >= {"shader-f16", "subgroups", "packed-dot"}
    assert needs("metal") == {"shader-f16", "subgroups", "large-workgroups"}


def test_int8_variants_pass_their_checks_and_match_the_cpu(native, plan, capsys):
    keep_programs(plan, [program for program in plan["stages"]["layers"] if program["max_rows"] in (1, 128)])
    prefer(plan, "int8")
    with kilnlm.load(native, "vulkan") as model:
        products = {name: outcome for name, outcome in model.device.choices.items() if "attention/" not in name}
        assert len(products) == 9 and all(outcome["variant"] == "int8" for outcome in products.values())
        assert_like_the_cpu(model, [5], range(7))
    assert main(["inspect", str(native), "--json"]) == 0
    [record] = json.loads(capsys.readouterr().out)["targets"]["vulkan"]["chosen"]
    assert record == {"device": model.device.identity, "choices": model.device.choices}


def test_variants_that_are_wrong_on_this_driver_are_dropped(native, plan, capsys):
    decode_only(plan)
    spoil(plan, "down.q4/1", "portable", "let ", "lot ")
    spoil(plan, "down.q4/1", "subgroup", "quadSwapX", "quadSwapY")
    with kilnlm.load(native, "vulkan") as model:
        assert_like_the_cpu(model, [5])
    assert main(["inspect", str(native)]) == 0
    assert "int8 (portable is wrong here, subgroup is wrong here)" in capsys.readouterr().out


def test_portable_pins_those_variants_and_remembers_nothing(native, plan, tmp_path):
    decode_only(plan)
    prefer(plan, "int8")
    with kilnlm.load(native, "vulkan", portable=True) as model:
        assert model.device.choices == {}
        assert_like_the_cpu(model, [5])
    assert not list(tmp_path.iterdir())


def test_auto_passes_over_a_gpu_that_fails_its_check(native, plan, monkeypatch, caplog):
    decode_only(plan)
    spoil(plan, "attention/1/512", "portable", "exp2(", "exp(")
    plan["choices"] = {"attention/1/512": plan["choices"]["attention/1/512"]}
    monkeypatch.setattr("kilnlm.devices.may_have_gpu", lambda: True)
    monkeypatch.setattr("kilnlm.devices._has_hardware", lambda name: name == "vulkan")
    with kilnlm.load(native) as model:
        assert model.device.name == "cpu"
    assert "cannot run attention/1/512: its results are wrong" in caplog.text


def test_too_little_memory_is_reported_in_megabytes(native, plan, no_weights, monkeypatch):
    plan["buffers"] = {name: {"bytes": 50 * 10**6, "tensors": []} for name in "abc"}
    device, left = wgpu.backends.wgpu_native.GPUDevice, iter(range(2))
    create = device.create_buffer

    def limited(self, **options):
        if next(left, None) is None:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        return create(self, **options)

    monkeypatch.setattr(device, "create_buffer", limited)
    with pytest.raises(KilnError, match="needs 150 MB, and 100 MB is free"):
        kilnlm.load(native, "vulkan")


def test_a_cache_beyond_the_adapters_bindings_is_refused(native, plan, no_weights):
    plan["buffers"]["cache.0"]["bytes"] = 2**40
    with pytest.raises(KilnError, match=r"cache\.0 takes .* smaller --cache-mb"):
        kilnlm.load(native, "vulkan")
    plan["buffers"]["cache.0"]["page_bytes"] = 2**40 // plan["state"]["pages"]
    with pytest.raises(KilnError, match=r"cache\.0 takes .* shorter --context"):
        kilnlm.load(native, "vulkan")


def test_a_missing_target_or_driver_is_named(native, no_weights, monkeypatch):
    with pytest.raises(KilnError, match=r"no webgpu target \(it has: cpu, metal, vulkan\)"):
        kilnlm.load(native, "webgpu")
    if sys.platform != "darwin":
        with pytest.raises(KilnError, match="No Metal adapter was found"):
            kilnlm.load(native, "metal")
    monkeypatch.setattr(webgpu, "find_adapter", lambda target: None)
    with pytest.raises(KilnError, match="Install a Vulkan driver"):
        kilnlm.load(native, "vulkan")

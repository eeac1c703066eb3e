"""Plans for large shapes, which are built without any weights."""

import dataclasses
import functools
import json
import re

import pytest

import kilnlm
from checkpoints import REAL_CONFIGS
from kilnlm import KilnError
from kilnlm.cli.compiler import artifact_for
from kilnlm.devices import adapters, cpu, webgpu
from kilnlm.tuning.variants import with_variants
from kilnlm_compile.config import Config
from kilnlm_compile.families import read_spec
from kilnlm_compile.formats import FORMATS
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.spec import Spec
from kilnlm_compile.targets import build_target
from kilnlm_compile.targets.webgpu import lower
from kilnlm_compile.weights import describe_weights

LLAMA_8B = Spec("llama", 128256, 4096, 14336, 32, 32, 8, 128, 1e-5, 5e5, 131072, False)
# The widest heads, and the most bindings.
EXTREMES = "gemma-3-1b-it", "Qwen2-0.5B-Instruct"
thorough = pytest.mark.thorough


@functools.cache
def webgpu_plan(spec, quant="q4", context=4096):
    files = build_target("webgpu", spec, describe_weights(spec, FORMATS[quant]), context, None)
    return json.loads(files["webgpu/plan.json"])


def assert_fits_the_default_limits(plan):
    assert max(buffer["bytes"] for buffer in plan["buffers"].values()) <= 128 * 2**20
    plan = with_variants(plan, {})
    for launch in (each for stage in plan["stages"].values() for program in stage for each in program["launches"]):
        assert len(set(launch["buffers"])) == len(launch["buffers"]) <= 8
        assert launch["groups"] <= 65535
    for source in (kernel["source"] for kernel in plan["kernels"].values()):
        assert not re.search("enable |Packed", source)
        assert int(re.search(r"workgroup_size\((\d+),", source)[1]) <= 256
        arrays = re.findall(r"var<workgroup> .*array<(?:vec(\d))?\w+, ?(\d+)>", source)
        assert len(arrays) == source.count("var<workgroup>")
        assert sum(4 * int(lanes or 1) * int(length) for lanes, length in arrays) <= 16 * 2**10


@pytest.mark.parametrize("quant", [pytest.param(each, marks=() if each == "f16" else thorough) for each in FORMATS])
def test_a_large_model_fits_the_default_limits(quant):
    plan = webgpu_plan(dataclasses.replace(LLAMA_8B, layers=2), quant)
    assert_fits_the_default_limits(plan)
    assert sum(name.startswith("head.") for name in plan["buffers"]) > 1


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.parent.name, marks=() if path.parent.name in EXTREMES else thorough)
        for path in REAL_CONFIGS
        if "model_type" in json.loads(path.read_text())
    ],
)
def test_a_real_config_fits_the_default_limits(path):
    spec = read_spec(Config.read(path))
    assert_fits_the_default_limits(webgpu_plan(spec, context=min(spec.max_positions, 4096)))


def test_a_sliding_layers_cache_is_flat_past_its_window():
    spec = dataclasses.replace(LLAMA_8B, layers=2, window=4096, sliding_layers=(0,))

    def caches(spec, context):
        buffers = lower(spec, describe_weights(spec, FORMATS["q4"]), context)[0]["buffers"]
        return [buffers[f"cache.{layer}"]["bytes"] // 4096 for layer in (0, 1)]

    assert [caches(spec, context) for context in (2048, 32768)] == [[2048, 2048], [4096 + 256 + 32, 32768]]
    assert caches(dataclasses.replace(spec, sliding_layers=(0, 1)), 131072) == [4096 + 256 + 32] * 2


def test_a_large_model_decodes_in_five_launches_a_layer():
    stages = webgpu_plan(LLAMA_8B)["stages"]
    launches = sum(len(stages[stage][0]["launches"]) for stage in ("layers", "head", "sample"))
    assert launches <= 5 * LLAMA_8B.layers + 12


def test_depth_adds_no_kernel_and_no_temporary():
    shallow, deep = webgpu_plan(dataclasses.replace(LLAMA_8B, layers=2)), webgpu_plan(LLAMA_8B)
    assert shallow["kernels"] == deep["kernels"]
    assert len({sum(name.startswith("temporary") for name in plan["buffers"]) for plan in (shallow, deep)}) == 1


def test_a_cache_too_large_to_bind_is_refused():
    with pytest.raises(KilnError, match="at most 32768 tokens, not 32769"):
        webgpu_plan(LLAMA_8B, context=32769)


@pytest.mark.parametrize(
    ("target", "platforms", "listed"), [("tpu", None, "webgpu"), ("cpu", ["amiga"], "linux-arm64")]
)
def test_unknown_names_are_answered_with_the_known_ones_before_any_download(tmp_path, target, platforms, listed):
    with pytest.raises(KilnError, match=listed):
        compile_model(tmp_path / "no checkpoint", tmp_path / "out", targets=[target], platforms=platforms)


@pytest.mark.parametrize(("kind", "chosen"), [("CPU", "cpu"), ("DiscreteGPU", "webgpu"), ("IntegratedGPU", "webgpu")])
def test_auto_takes_a_gpu_but_not_a_software_adapter(tiny_artifact, monkeypatch, kind, chosen):
    monkeypatch.setattr("kilnlm.devices.may_have_gpu", lambda: True)
    monkeypatch.setitem(adapters.find_adapter("webgpu").info, "adapter_type", kind)
    with kilnlm.load(tiny_artifact) as model:
        assert model.device.name == chosen


def test_with_no_adapter_auto_takes_the_cpu_and_webgpu_says_why_not(tiny_artifact, monkeypatch):
    monkeypatch.setattr("kilnlm.devices.may_have_gpu", lambda: True)
    for module in adapters, webgpu:
        monkeypatch.setattr(module, "find_adapter", lambda target: None)
    with kilnlm.load(tiny_artifact) as model:
        assert model.device.name == "cpu"
    with pytest.raises(KilnError, match="No WebGPU adapter"):
        kilnlm.load(tiny_artifact, device="webgpu")


def test_kernels_for_another_platform_are_refused(tiny_artifact, monkeypatch):
    monkeypatch.setattr("kilnlm.devices.native.this_platform", lambda: "plan9-mips")
    with pytest.raises(KilnError, match="--cpu-platform plan9-mips"):
        kilnlm.load(tiny_artifact, device="cpu")


def test_a_large_batch_is_cut_into_submits_and_a_decoded_token_is_not():
    decode, *_, batch = webgpu_plan(LLAMA_8B)["stages"]["layers"]
    assert sum("ends_submit" in launch for launch in batch["launches"]) > LLAMA_8B.layers
    assert sum("ends_submit" in launch for launch in decode["launches"]) <= 1


def test_submits_can_end_anywhere(tiny_artifact, monkeypatch):
    with kilnlm.load(tiny_artifact, device="webgpu") as model:
        whole = model.logits([1, 2, 3])
    plan = model.artifact.plan("webgpu")
    for launch in plan["stages"]["layers"][0]["launches"]:
        launch["ends_submit"] = True
    monkeypatch.setattr("kilnlm.artifact.Artifact.plan", lambda *_: plan)
    with kilnlm.load(tiny_artifact, device="webgpu") as model:
        assert (model.logits([1, 2, 3]) == whole).all()


@pytest.mark.parametrize(("quota", "threads"), [("150000 100000\n", 2), ("max 100000\n", 64), ("9900000 100000\n", 64)])
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cpu, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert cpu.default_threads() == threads


@pytest.mark.parametrize(
    ("device", "gpu", "added"),
    [("auto", False, []), ("auto", True, ["cuda"]), ("cpu", True, []), ("metal", False, ["metal"])],
)
def test_a_checkpoint_is_cached_with_the_target_that_its_device_needs(
    tiny_checkpoint, monkeypatch, tmp_path, device, gpu, added
):
    def compile_model(model, folder, targets, **formats):
        raise KilnError(" ".join(targets))

    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    monkeypatch.setattr("kilnlm_compile.cache.may_have_gpu", lambda: gpu)
    monkeypatch.setattr("kilnlm_compile.cache.compile_model", compile_model)
    with pytest.raises(KilnError, match=f"^{' '.join(['cpu', *added, 'wasm', 'webgpu'])}$"):
        artifact_for(str(tiny_checkpoint), device=device)

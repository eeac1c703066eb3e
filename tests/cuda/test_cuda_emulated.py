"""The real `cuda` device and the emitted source, over an emulated driver."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import cuda_cases
import numpy as np
import pytest
import torch
from emulated_driver import EmulatedDriver, Emulator
from kernel_runner import check
from transformers import AutoModelForCausalLM

import kilnlm
from checkpoints import make_checkpoint
from kilnlm import KilnError
from kilnlm.devices.cuda import CudaDevice
from kilnlm.engine import Engine
from kilnlm.sampling import Request, Sampling
from kilnlm.tuning.variants import with_variants
from kilnlm_compile.pipeline import compile_model

IDS = np.random.default_rng(0).integers(256, size=24).tolist()
QUICK = [name for name in cuda_cases.table() if "tensor" in name]
OTHERS = [name for name in cuda_cases.table() if name not in QUICK]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def install(emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))
    return lambda **machine: EmulatedDriver(emulator, monkeypatch, **machine)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The artifact, and transformers' logits."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    checkpoint = make_checkpoint(tmp_path_factory.mktemp("cuda") / "tiny", head_dim=32, **sizes)
    artifact = compile_model(checkpoint, checkpoint.with_name("out"), targets=["cuda"], quant="f16", context=32)
    with torch.no_grad():
        return artifact, AutoModelForCausalLM.from_pretrained(checkpoint)(torch.tensor([IDS])).logits[0].numpy()


def sources(plan):
    return [kernel["source"] for kernel in plan["kernels"].values()]


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=0.004 * np.abs(expected).max())


@pytest.mark.parametrize("names", [QUICK, pytest.param(OTHERS, marks=pytest.mark.thorough)], ids=["tensor", "others"])
def test_kernels_match_numpy(install, emulator, names):
    install()
    bundle = cuda_cases.bundle(names)
    emulator.precompile({source: None for case in bundle["cases"].values() for source in sources(case["plan"])})
    for name, case in bundle["cases"].items():
        print(name)
        check(bundle, case, None)


def test_a_loaded_model_matches_transformers(install, emulator, model, monkeypatch):
    (artifact, expected), driver = model, install(architecture=75)
    monkeypatch.setattr("kilnlm.devices.startup.BUDGET_SECONDS", 0)
    emulator.precompile(sources(with_variants(artifact.plan("cuda"), {})))
    with kilnlm.load(artifact.folder) as loaded, ThreadPoolExecutor(1) as other_thread:
        assert (loaded.device.name, loaded.device.description) == ("cuda", "Emulated GPU")
        assert_close(other_thread.submit(loaded.logits, IDS[:3]).result(), expected[:3])
        before = driver.graph_launches
        chunks = list(loaded.generate(IDS[:4], max_tokens=3, temperature=0, ignore_eos=True))
        assert driver.graph_launches - before == 3
        written = [token for chunk in chunks for token in chunk.token_ids]
        assert written == loaded.logits(IDS[:4] + written)[3:-1].argmax(1).tolist()
    assert (driver.live, driver.retained) == ({}, 0)


def test_the_tensor_core_variants_match_transformers(install, emulator, model):
    install()
    artifact, expected = model
    plan = artifact.plan("cuda")
    plan = with_variants(plan, {name: choice["variants"][1]["name"] for name, choice in plan["choices"].items()})
    # No step here is large enough for the last program.
    plan["stages"]["layers"].pop()
    plan = with_variants(plan, {})
    emulator.precompile(sources(plan))
    with closing(Engine(plan, CudaDevice(plan, artifact.tensor), expected.shape[1])) as engine:
        assert_close(engine.logits(IDS[:18]), expected[:18])
        for end in 23, 24:
            list(engine.generate(Request(IDS[:end], Sampling(), 1)))
            assert_close(engine.last_logits(), expected[end - 1])


@pytest.mark.thorough
def test_every_variant_passes_its_check(install, emulator, model):
    install()
    artifact, _ = model
    emulator.precompile(sources(plan := artifact.plan("cuda")))
    with closing(CudaDevice(plan, artifact.tensor, budget=math.inf)) as device:
        assert {name: outcome["wrong"] for name, outcome in device.choices.items()} == {n: [] for n in plan["choices"]}


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"architecture": 0}, "The NVIDIA driver found no GPU"),
        ({"architecture": 61}, "compute capability 6.1, and cuda needs 7.5. Use the vulkan device"),
        ({"version": 12040}, "for CUDA 12.4. Update it to 580"),
        ({"memory": 65 * 10**6}, r"needs \d\d MB, and 65 MB is free"),
    ],
)
def test_an_unfit_machine_is_refused_before_weights_load(install, model, monkeypatch, machine, message):
    driver = install(**machine)
    monkeypatch.setattr("kilnlm.artifact.Artifact.tensor", lambda *_: pytest.fail("read a tensor"))
    with pytest.raises(KilnError, match=message):
        kilnlm.load(model[0].folder, device="cuda")
    assert (driver.live, driver.retained) == ({}, 0)


def test_a_dropped_device_gives_its_memory_back(install, model):
    driver = install()
    CudaDevice({"buffers": model[0].plan("cuda")["buffers"], "stages": {}, "kernels": {}}, model[0].tensor)
    assert (driver.live, driver.retained) == ({}, 0)


def test_a_missing_target_is_named(model):
    with pytest.raises(KilnError, match=r"no vulkan target \(it has: cuda\). Compile with --target vulkan"):
        kilnlm.load(model[0].folder, device="vulkan")


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("sys.modules['cuda'] = None", 'pip install "kilnlm[cuda]"'),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "NVIDIA driver"),
    ],
)
def test_a_missing_extra_or_driver_is_one_line(model, setup, message):
    script = f"import os, sys; {setup}; from kilnlm.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "run", model[0].folder, "--device", "cuda", "--prompt", "hi"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert message in done.stderr

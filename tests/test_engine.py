"""Sampling statistics, the prefix cache, and streams that share one model."""

import itertools
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import wgpu
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import kilnlm

PROMPT = [5, 6, 7]
DRAWS = 6000


@pytest.fixture(scope="module")
def on_cpu(tiny_artifact):
    with kilnlm.load(tiny_artifact, device="cpu") as model:
        yield model


@pytest.fixture(scope="module", params=["cpu", "webgpu"])
def model(request, tiny_artifact):
    with kilnlm.load(tiny_artifact, device=request.param) as model:
        yield model


def stream(model, prompt, **options):
    chunks = model.generate(prompt, **{"max_tokens": 8, "temperature": 1, "seed": 1, "ignore_eos": True, **options})
    return (token for chunk in chunks for token in chunk.token_ids)


def alone(model, prompt, **options):
    model.reset()
    return list(stream(model, prompt, **options))


def assert_fits(tokens, probabilities):
    """Pearson's statistic, within five standard deviations of its mean."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    common = expected >= 5
    observed, expected = (np.append(values[common], values[~common].sum()) for values in (counts, expected))
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert statistic < len(expected) + 5 * (2 * len(expected)) ** 0.5


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 12, 1), (3, 0, 0.7), (2, 40, 0.8)])
def test_draws_follow_the_filtered_distribution(on_cpu, temperature, top_k, top_p):
    options = {"max_tokens": 1, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    tokens = [next(stream(on_cpu, PROMPT, seed=seed, **options)) for seed in range(DRAWS)]
    scores = torch.tensor(on_cpu.engine.last_logits())[None]
    for warper in TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p), TemperatureLogitsWarper(temperature / 1):
        scores = warper(None, scores)
    assert_fits(tokens, scores.softmax(-1)[0].double().numpy())


@pytest.mark.parametrize("seed", [0, 3, 2**32])
def test_one_seed_gives_fresh_noise_at_each_position(on_cpu, seed):
    vocabulary = on_cpu.artifact.manifest["spec"]["vocab_size"]
    tokens = alone(on_cpu, PROMPT, temperature=1e6, max_tokens=500, seed=seed)
    assert_fits(np.array(tokens) * 10 // vocabulary, np.bincount(np.arange(vocabulary) * 10 // vocabulary) / vocabulary)


def test_interleaved_streams_do_not_disturb_each_other(model):
    prompts = [PROMPT, [5, 6, 9, 10], PROMPT]
    expected = [alone(model, prompt, seed=seed) for seed, prompt in enumerate(prompts)]
    steps = zip(*(stream(model, prompt, seed=seed) for seed, prompt in enumerate(prompts)), strict=True)
    assert [list(tokens) for tokens in zip(*steps, strict=True)] == expected


def test_threads_share_a_model(model):
    prompts = [[start, 6, 7] for start in range(4)]
    expected = [alone(model, prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: list(stream(model, prompt)), prompts)) == expected


def test_an_abandoned_stream_leaves_a_sound_prefix(model):
    whole = alone(model, PROMPT)
    started = list(itertools.islice(stream(model, PROMPT), 3))
    assert started + list(stream(model, PROMPT + started, max_tokens=5)) == whole


def test_a_stream_survives_a_reset_and_a_call_for_logits(model):
    whole, tokens = alone(model, PROMPT), stream(model, PROMPT)
    first = next(tokens)
    model.logits([9, 9, 9, 9, 9, 9])
    second = next(tokens)
    model.reset()
    assert [first, second, *tokens] == whole


def test_a_shared_prefix_is_not_computed_again(on_cpu, monkeypatch):
    prompt = list(range(100))
    reply = alone(on_cpu, prompt)
    rows, submit = [], on_cpu.device.submit
    monkeypatch.setattr(
        on_cpu.device, "submit", lambda state, calls: (rows.append(calls[0].rows), submit(state, calls))
    )
    next(stream(on_cpu, [*prompt, *reply, 1, 2]))
    assert rows == [3]


def test_the_number_of_threads_changes_no_bit(tiny_artifact):
    results = []
    for threads in (1, 2, 7):
        with kilnlm.load(tiny_artifact, device="cpu", threads=threads) as model:
            results.append((model.logits(range(300)).tobytes(), alone(model, PROMPT, max_tokens=300)))
    assert results[0] == results[1] == results[2]


def test_interrupted_reads_leave_the_gpu_usable(tiny_artifact):
    def interrupt(promise):
        raise KeyboardInterrupt

    with kilnlm.load(tiny_artifact, device="webgpu") as model:
        expected = alone(model, PROMPT)
        for _ in range(3):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(wgpu.backends.wgpu_native.GPUPromise, "sync_wait", interrupt)
                alone(model, PROMPT)
            assert alone(model, PROMPT) == expected


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_closing_unmaps_the_weights(artifact_copy, device):
    with kilnlm.load(artifact_copy, device=device) as model:
        alone(model, PROMPT, max_tokens=1)
    assert str(artifact_copy / "weights") not in Path("/proc/self/maps").read_text()


def test_a_model_may_have_more_shards_than_the_soft_limit_on_open_files(real_artifact):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (10, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    command = [
        sys.executable,
        "-c",
        "import kilnlm, sys; kilnlm.load(sys.argv[1], 'cpu')",
        real_artifact("135M", "f16"),
    ]
    assert subprocess.run(command, preexec_fn=lower_limit, check=False).returncode == 0

"""Whole models against float32 transformers, through prefill and through decoding."""

import functools
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kilnlm
from checkpoints import make_checkpoint
from kilnlm_compile.pipeline import compile_model

MAX_KL = {"f16": 0.001, "q8": 0.006}
# The files that llama.cpp's `llama-quantize` writes.
Q4_0_BYTES = {"135M": 91_726_880, "360M": 229_118_496}
thorough = pytest.mark.thorough


def mean_kl(reference, logits):
    p, q = (torch.tensor(np.asarray(values), dtype=torch.float64).log_softmax(-1) for values in (reference, logits))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def transformers_logits(checkpoint, ids, as_q4_0=False):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if as_q4_0 and weight.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0 if "embed" in name else gguf.GGMLQuantizationType.Q4_0
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def decoded_logits(model, ids, first):
    """Rows `first` onwards. Each prompt adds one token to the cached prefix, so each is a step of one."""
    model.reset()
    if first:
        list(model.generate(ids[:first], max_tokens=1))
    rows = []
    for end in range(first + 1, len(ids) + 1):
        list(model.generate(ids[:end], max_tokens=1))
        rows.append(model.engine.last_logits())
    return np.stack(rows)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """Untied, and with room for several batches and for attention to be split."""
    folder = tmp_path_factory.mktemp("long")
    checkpoint = make_checkpoint(folder / "checkpoint", max_position_embeddings=600, tie_word_embeddings=False)
    return checkpoint, compile_model(checkpoint, folder / "artifact", quant="f16", targets=["cpu", "webgpu"]).folder


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_a_tiny_model_matches_at_every_size_of_step(long_model, device):
    checkpoint, artifact = long_model
    ids = np.random.default_rng(0).integers(256, size=560).tolist()
    expected = transformers_logits(checkpoint, ids)
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=0.01 * np.abs(expected).max())
    with kilnlm.load(artifact, device=device) as model:
        close(model.logits(ids), expected)
        close(model.logits(ids[:3]), expected[:3])
        close(decoded_logits(model, ids[:36], 0), expected[:36])
        close(decoded_logits(model, ids[:131], 126), expected[126:131])
        close(decoded_logits(model, ids[:515], 510), expected[510:515])


@pytest.fixture(scope="module")
def real_text(real_checkpoint):
    """`real_text(size)` is the ids of some prose, and their float32 logits."""

    @functools.cache
    def read(size):
        ids = AutoTokenizer.from_pretrained(real_checkpoint(size)).encode(topics["execmodel"][:2000])[:256]
        return ids, transformers_logits(real_checkpoint(size), ids)

    return read


@pytest.mark.parametrize("quant", ["f16", "q8"])
@pytest.mark.parametrize(
    ("size", "device", "tokens", "decoded"),
    [
        ("135M", "cpu", 256, 160),
        pytest.param("360M", "cpu", 256, 160, marks=thorough),
        pytest.param("135M", "webgpu", 16, 16, marks=thorough),
        # In q8 this model's first position alone has a divergence of 0.14, on any device, which swamps a shorter mean.
        pytest.param("360M", "webgpu", 40, 40, marks=thorough),
    ],
)
def test_a_real_model_matches(real_artifact, real_text, size, device, tokens, decoded, quant):
    ids, expected = real_text(size)
    with kilnlm.load(real_artifact(size, quant, target=device), device=device) as model:
        prefill = mean_kl(expected[:tokens], model.logits(ids[:tokens]))
        decode = mean_kl(expected[:decoded], decoded_logits(model, ids[:decoded], 0))
    print(f"{size} {quant} {device}: mean KL {prefill:.2g} in prefill, {decode:.2g} in decoding")
    assert max(prefill, decode) < MAX_KL[quant]


@pytest.mark.parametrize(
    ("size", "calibrate", "share"),
    [("135M", False, 1), *(pytest.param(size, True, 1 / 3, marks=thorough) for size in Q4_0_BYTES)],
)
def test_q4_loses_less_than_q4_0_and_is_no_larger(real_checkpoint, real_artifact, real_text, size, calibrate, share):
    """Q4_0 is run with exact activations, which flatters it: llama.cpp rounds them as we do."""
    ids, expected = real_text(size)
    theirs = mean_kl(expected, transformers_logits(real_checkpoint(size), ids, as_q4_0=True))
    with kilnlm.load(real_artifact(size, "q4", calibrate), device="cpu") as model:
        ours, files = mean_kl(expected, model.logits(ids)), model.artifact.manifest["files"]
    stored = sum(file["bytes"] for path, file in files.items() if path.startswith(("weights/", "tokenizer", "chat")))
    print(f"{size} q4: mean KL {ours:.3f} in {stored} bytes; Q4_0 {theirs:.3f} in {Q4_0_BYTES[size]}")
    assert ours <= share * theirs
    assert stored <= Q4_0_BYTES[size]

"""The calibrated quantizer: its parts against references, and what it gains."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

import kilnlm
from checkpoints import CORPUS, folder_contents, make_checkpoint
from commands import fail, succeed
from kilnlm import KilnError, evaluation
from kilnlm_compile import pipeline
from kilnlm_compile.calibration import forward
from kilnlm_compile.config import Config
from kilnlm_compile.families import read_spec
from kilnlm_compile.formats import Q3, Q4, Q5
from kilnlm_compile.mapping import map_tensors
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.quantize import Feedback, quantize
from kilnlm_compile.rounding import ROTATION, Evidence, Rounding
from kilnlm_compile.source import locate
from kilnlm_compile.weights import describe_weights

quick = settings(max_examples=15, deadline=None, derandomize=True)

pytestmark = pytest.mark.usefixtures("one_instruction_set")


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text").write_text("\n".join([CORPUS] * 12))
    return tmp_path / "text"


def correlated_inputs(rng, columns):
    """A few strong directions and a few loud channels, as in a real model."""
    inputs = rng.standard_normal((2000, 8)) @ rng.standard_normal((8, columns)) + rng.standard_normal((2000, columns))
    return (inputs * rng.choice([1, 20], columns, p=[0.95, 0.05])).astype(np.float32)


def mapped(checkpoint):
    spec = read_spec(Config.read(checkpoint / "config.json"))
    weights = describe_weights(spec, Q4)
    return spec, weights, map_tensors(locate(str(checkpoint)).checkpoint(), spec, weights)


def activations(model, texts):
    """The inputs of each kind of matrix, in order, and the residual stream as it enters each norm."""
    seen = {"inputs": [], "streams": []}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "o_proj", "up_proj", "down_proj", "lm_head", "norm")):
            found = seen["streams" if name.endswith("norm") else "inputs"]
            module.register_forward_pre_hook(lambda _, x, found=found: found.append(x[0].flatten(0, 1).numpy()))
    with torch.no_grad():
        model(torch.tensor(texts))
    return seen["inputs"], seen["streams"]


def test_evidence_is_what_transformers_shows(tiny_checkpoint, monkeypatch):
    """Shrinking every matrix by a tenth stands in for rounding it."""
    monkeypatch.setattr(forward, "BAND", 64)
    monkeypatch.setattr("kilnlm_compile.calibration.operators.QUERY_BAND", 32)
    texts = np.random.default_rng(0).integers(256, size=(3, 50)).tolist()
    exact, shrunk = (AutoModelForCausalLM.from_pretrained(tiny_checkpoint) for _ in range(2))
    for name, weight in shrunk.named_parameters():
        weight.data = weight.data * (0.9 if "_proj" in name else 1)
    (exact_inputs, exact_streams), (inputs, streams) = activations(exact, texts), activations(shrunk, texts)

    spec, weights, origins = mapped(tiny_checkpoint)
    with ThreadPoolExecutor(2) as pool:
        observer, answer = forward.observe(origins, spec, weights, texts, pool), None
        for index, (matrix, x) in enumerate(zip(weights.matrices[1:], inputs, strict=True)):
            evidence, values = observer.send(answer), origins.matrices[matrix].read(range(matrix.rows))
            np.testing.assert_allclose(evidence.moments, x.T @ x / len(x), atol=1e-4)
            assert (evidence.tokens, evidence.residual) == (len(x), not matrix.normed)
            if matrix != weights.head:
                lacking = (exact_inputs[index] - x) @ values.T
                if not matrix.normed:
                    sizes = np.square(exact_streams[index // 2]).sum(1, keepdims=True)
                    weight = np.minimum(4 * np.median(sizes) / sizes, 1)
                    lacking += weight * (exact_streams[index // 2] - streams[index // 2])
                np.testing.assert_allclose(evidence.shortfall, lacking.T @ x / len(x), atol=1e-5)
            answer = 0.9 * values
    assert evidence.shortfall is None


@pytest.mark.parametrize("residual", [False, True])
def test_a_matrix_makes_up_for_a_distorted_input(residual):
    rng = np.random.default_rng(0)
    exact, matrix = rng.standard_normal((4000, 160), np.float32), rng.standard_normal((64, 160), np.float32)
    inputs = exact + exact @ rng.standard_normal((160, 160), np.float32) / 50
    seen, lacking = inputs[:3000], (exact - inputs) @ matrix.T
    evidence = Evidence(3000, seen.T @ seen / 3000, lacking[:3000].T @ seen / 3000, residual)
    rounding = Rounding.rotating(Q5, [matrix], evidence)
    rounded = np.concatenate([rounding.restore(rounding.apply(matrix[r], r)) for r in (range(40), range(40, 64))])
    assert np.linalg.norm((inputs @ rounded.T - exact @ matrix.T)[3000:]) < 0.65 * np.linalg.norm(lacking[3000:])


@quick
@given(st.integers(0, 2**16), st.sampled_from([1, 3, 500]), st.sampled_from([1e-12, 1, 1e8]))
def test_any_moments_can_be_factored(seed, distinct, size):
    """A text of one repeated token has moments of rank one, and an attention sink has a few huge channels."""
    rng = np.random.default_rng(seed)
    inputs = correlated_inputs(rng, 256)[np.arange(2000) % distinct] * np.float32(size)
    inputs[:4, rng.choice(256, 5)] *= 1e5
    inputs[:, rng.random(256) < rng.random()] = 0
    matrix, moments = rng.standard_normal((8, 256), np.float32), inputs.T @ inputs / 2000
    rounding = Rounding.rotating(Q4, [matrix], Evidence(2000, moments, 0 * matrix))
    exact, ours = inputs @ matrix.T, inputs @ rounding.restore(rounding.apply(matrix, range(8))).T
    assert np.abs(ours - exact).max() <= 0.2 * np.abs(exact).max()


@quick
@given(st.integers(0, 2**16), st.sampled_from([Q3, Q4, Q5]), st.integers(1, 4))
def test_feedback_is_textbook_gptq(seed, format, groups):
    """Given the same order and scales, the paper's updates through the inverse Hessian pick the same codes."""
    rng = np.random.default_rng(seed)
    inputs, matrix = correlated_inputs(rng, 32 * groups), rng.standard_normal((20, 32 * groups), np.float32)
    moments = inputs.T.astype(np.float64) @ inputs
    feedback = Feedback.of(moments)
    ours = quantize(matrix, format, feedback)
    remaining, inverse, codes = matrix.astype(np.float64), np.linalg.inv(moments), np.zeros(matrix.shape)
    for column in feedback.order:
        step = ours.scales[:, column // 32].astype(np.float64)
        codes[:, column] = np.rint(remaining[:, column] / step).clip(-format.zero, format.zero - 1)
        remaining -= np.outer(remaining[:, column] - codes[:, column] * step, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column] / inverse[column, column])
    # One near tie can send a row another way.
    assert (codes == ours.codes.reshape(codes.shape)).all(1).sum() >= len(matrix) - 1


@quick
@given(st.integers(0, 2**16))
def test_calibration_at_least_halves_the_error_of_a_product(seed):
    rng = np.random.default_rng(seed)
    inputs, matrix = correlated_inputs(rng, 128), rng.standard_normal((64, 128), np.float32)
    seen, unseen = np.split(inputs, 2)
    rounding = Rounding.rotating(Q4, [matrix], Evidence(len(seen), seen.T @ seen / len(seen)))
    rotated = ((unseen * rounding.input_gain()).reshape(-1, 32) @ np.sign(ROTATION)).reshape(unseen.shape)
    rounded = rounding.apply(matrix, range(64))
    calibrated, plain = rotated @ rounded.values().T, unseen @ quantize(matrix, Q4).values().T
    np.testing.assert_allclose(unseen @ rounding.restore(rounded).T, calibrated, atol=0.01)
    exact = unseen @ matrix.T
    assert np.linalg.norm(calibrated - exact) < np.linalg.norm(plain - exact) / 2


@pytest.mark.parametrize("quant", ["q3", "q4"])
def test_a_model_calibrated_on_a_text_is_closer_on_it(tmp_path, text_file, quant):
    checkpoint = make_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    reference = kilnlm.load(compile_model(checkpoint, tmp_path / "f16", targets=["cpu"], quant="f16").folder)

    def divergence(**options):
        with kilnlm.load(
            compile_model(checkpoint, tmp_path / "out", targets=["cpu"], quant=quant, **options).folder
        ) as m:
            return evaluation.score(m, evaluation.chunks_for(m, text_file.read_text(), 64), reference)["mean_kl"]

    with reference:
        assert divergence(calibration_text=text_file) < 0.7 * divergence(calibrate=False)


def test_the_models_own_text_gives_the_same_bytes_on_any_number_of_threads(tiny_checkpoint, tmp_path, monkeypatch):
    results = []
    for cores, calibrate in (1, None), (5, None), (5, False):
        monkeypatch.setattr("kilnlm.devices.cpu.default_threads", lambda cores=cores: cores)
        results.append(
            folder_contents(compile_model(tiny_checkpoint, tmp_path / "out", targets=(), calibrate=calibrate).folder)
        )
    assert results[0] == results[1] != results[2]


def test_a_large_model_is_calibrated_only_when_asked(tiny_checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pipeline, "MAX_CALIBRATED_PARAMETERS", 1000)
    for calibrate in None, True:
        compile_model(tiny_checkpoint, tmp_path / "out", targets=(), calibrate=calibrate)
        messages = capsys.readouterr().err
        assert ("--calibrate asks for it" in messages, "calibration text" in messages) == (
            not calibrate,
            bool(calibrate),
        )


def test_dead_channels_a_zero_matrix_and_no_template_are_no_trouble(checkpoint_copy, tmp_path):
    (checkpoint_copy / "chat_template.jinja").unlink()
    tensors = load_file(checkpoint_copy / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][:] = 0
    tensors["model.layers.1.mlp.up_proj.weight"][:100] = 0
    tensors["model.layers.1.self_attn.o_proj.weight"][:, :60] = 0
    tensors["model.norm.weight"][:5] = 0
    save_file(tensors, checkpoint_copy / "model.safetensors")
    with (
        kilnlm.load(compile_model(checkpoint_copy, tmp_path / "out", targets=["cpu"]).folder) as model,
        torch.no_grad(),
    ):
        ours = model.logits(range(50))
        exact = AutoModelForCausalLM.from_pretrained(checkpoint_copy)(torch.arange(50)[None]).logits[0].numpy()
    assert np.linalg.norm(ours - exact) < 0.3 * np.linalg.norm(exact)


def test_a_repetitive_text_counts_as_a_short_one(tiny_checkpoint):
    spec, weights, origins = mapped(tiny_checkpoint)
    with ThreadPoolExecutor(1) as pool:
        looping, varied = (
            next(forward.observe(origins, spec, weights, texts, pool))
            for texts in ([[7, 8] * 100] * 5, [list(range(200))])
        )
    assert (looping.tokens, varied.tokens) == (4, 200)
    assert looping.damping > 10 * varied.damping


@pytest.mark.parametrize(("format", "wider"), [(Q3, Q4), (Q4, Q5)])
@pytest.mark.parametrize("tied", [False, True])
def test_only_a_tied_model_has_wider_mlps_and_only_its_last(tiny_checkpoint, format, wider, tied):
    spec = replace(read_spec(Config.read(tiny_checkpoint / "config.json")), layers=32, tied_embeddings=tied)
    formats = [(layer.gate_up.format, layer.down.format) for layer in describe_weights(spec, format).layers]
    assert formats == [(format, format)] * 29 + [(wider if tied else format,) * 2] * 3


def test_the_command_takes_a_text_as_windows_saves_it(tiny_checkpoint, tmp_path, text_file):
    (tmp_path / "windows").write_bytes(text_file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    expected = compile_model(tiny_checkpoint, tmp_path / "a", targets=["webgpu"], calibration_text=text_file)
    succeed(
        "compile",
        tiny_checkpoint,
        "-o",
        tmp_path / "b",
        "--target",
        "webgpu",
        "--calibration-text",
        tmp_path / "windows",
    )
    assert folder_contents(tmp_path / "b") == folder_contents(expected.folder)
    assert "Cannot read" in fail(
        "compile", tiny_checkpoint, "-o", tmp_path / "b", "--calibration-text", tmp_path / "none"
    )


@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        ({}, "Too short.", "fewer than one chunk"),
        ({"calibrate": False}, "", "turned off"),
        ({"quant": "f16"}, "", "not quantized"),
    ],
)
def test_a_text_that_cannot_be_used_is_refused(tiny_checkpoint, tmp_path, text_file, options, text, message):
    text_file.write_text(text)
    with pytest.raises(KilnError, match=message):
        compile_model(tiny_checkpoint, tmp_path / "out", calibration_text=text_file, **options)

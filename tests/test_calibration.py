"""The calibrated quantizer: its parts against references, and what it gains."""

from concurrent.futures import ThreadPoolExecutor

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
from kilnlm_compile.calibration.forward import input_moments
from kilnlm_compile.checkpoint import Checkpoint
from kilnlm_compile.config import Config
from kilnlm_compile.families import read_spec
from kilnlm_compile.formats import Q3, Q4, Q5
from kilnlm_compile.mapping import map_tensors
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.quantize import Feedback, quantize
from kilnlm_compile.rounding import HADAMARD, Rounding
from kilnlm_compile.weights import describe_weights

quick = settings(max_examples=15, deadline=None, derandomize=True)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text").write_text("\n".join([CORPUS] * 12))
    return tmp_path / "text"


def correlated_inputs(rng, columns):
    """A few strong directions and a few loud channels, as in a real model."""
    inputs = rng.standard_normal((2000, 8)) @ rng.standard_normal((8, columns)) + rng.standard_normal((2000, columns))
    return (inputs * rng.choice([1, 20], columns, p=[0.95, 0.05])).astype(np.float32)


def test_moments_are_those_of_the_inputs_in_transformers(tiny_checkpoint):
    texts = np.random.default_rng(0).integers(256, size=(3, 50)).tolist()
    model, seen = AutoModelForCausalLM.from_pretrained(tiny_checkpoint), []
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "o_proj", "up_proj", "down_proj", "lm_head")):
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(0, 1).numpy()))
    with torch.no_grad():
        model(torch.tensor(texts))

    spec = read_spec(Config.read(tiny_checkpoint / "config.json"))
    weights = describe_weights(spec, Q4)
    origins = map_tensors(Checkpoint([tiny_checkpoint / "model.safetensors"]), spec, weights)
    with ThreadPoolExecutor(2) as pool:
        for ours, inputs in zip(input_moments(origins, spec, weights, texts, pool), seen, strict=True):
            np.testing.assert_allclose(ours, inputs.T @ inputs / len(inputs), atol=1e-4)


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
    rounding = Rounding.rotating(Q4, [matrix], seen.T @ seen / len(seen))
    rotated = ((unseen * rounding.input_gain()).reshape(-1, 32) @ np.sign(HADAMARD)).reshape(unseen.shape)
    calibrated, plain = rotated @ rounding.apply(matrix).values().T, unseen @ quantize(matrix, Q4).values().T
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
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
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

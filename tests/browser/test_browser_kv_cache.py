"""A model with an 8-bit cache in Chromium, against the cpu device."""

import numpy as np
import pytest
from test_browser_wasm import EVERY, PROMPT, SETTINGS, SURVEY, assert_matches_cpu

import kilnlm
from checkpoints import make_checkpoint
from family_cases import FAMILIES
from kilnlm.site import build_site
from kilnlm_compile.pipeline import compile_model

pytestmark = pytest.mark.thorough


@pytest.fixture
def survey(page, serve, tmp_path):
    """`survey(family, target, settings)` gives the artifact, and what the page made of it."""

    def run(name, target, settings):
        checkpoint = make_checkpoint(tmp_path / "checkpoint", model_type=name, **FAMILIES[name].config)
        options = {"quant": "q8", "kv_cache": "q8", "targets": ["cpu", target]}
        artifact = compile_model(checkpoint, tmp_path / "tiny", **options).folder
        (listing,) = build_site([artifact], tmp_path / "site")
        server = serve(tmp_path / "site")
        server.isolate()
        page.goto(server.blank_url)
        return artifact, page.evaluate(SURVEY, [listing["url"], settings, PROMPT, EVERY])

    return run


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gemma3_text"])
def test_wasm_gives_the_logits_of_the_cpu(survey, name):
    artifact, results = survey(name, "wasm", SETTINGS)
    assert_matches_cpu(results, artifact, PROMPT)


def test_webgpu_comes_close_to_them(survey):
    artifact, (result,) = survey("qwen3", "webgpu", [{"device": "webgpu"}])
    with kilnlm.load(artifact, device="cpu", threads=1) as model:
        expected = model.logits(PROMPT)[::EVERY]
    assert np.linalg.norm(result["logits"] - expected) < 0.03 * np.linalg.norm(expected)

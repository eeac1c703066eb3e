"""Each family against float32 transformers, well past its window and its rotary switch."""

import copy
import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kilnlm
from checkpoints import TINY_CONFIG, edit_json, save_tokenizer
from family_cases import FAMILIES, POSITIONS, SWITCH
from kilnlm_compile.calibration.forward import observe
from kilnlm_compile.convert import convert_tensors
from kilnlm_compile.families import read_spec
from kilnlm_compile.formats import F16, Q4
from kilnlm_compile.mapping import map_tensors
from kilnlm_compile.pipeline import compile_model
from kilnlm_compile.source import locate
from kilnlm_compile.weights import describe_weights

pytestmark = pytest.mark.usefixtures("one_instruction_set")

IDS = np.random.default_rng(0).integers(256, size=620).tolist()
# Of the largest logit.
TOLERANCE = 0.003
# Between them these have every feature that a kernel sees. The rest differ only in their tables.
EVERY_FEATURE = "phi3", "qwen2", "gemma2", "qwen3"


def reference_model(folder, config=None):
    # Only eager attention applies Gemma's cap.
    return AutoModelForCausalLM.from_pretrained(folder, config=config, attn_implementation="eager").requires_grad_(
        False
    )


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].numpy()


def converted(folder, format=F16):
    source = locate(str(folder))
    spec = read_spec(source.config)
    weights = describe_weights(spec, format)
    return map_tensors(source.checkpoint(), spec, weights), spec, weights


def cases():
    for name in FAMILIES:
        for device in "cpu", "webgpu":
            marks = () if device == "cpu" or name in EVERY_FEATURE else pytest.mark.thorough
            yield pytest.param(name, device, marks=marks)


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_logits_match_in_prefill_and_decoding(family_checkpoint, tmp_path, name, device):
    reference = reference_model(family_checkpoint(name))
    expected = logits_of(reference, IDS)
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    artifact = compile_model(family_checkpoint(name), tmp_path / "out", quant="f16", targets=[device])
    with kilnlm.load(artifact.folder, device=device, portable=True) as model:
        close(model.logits(IDS), expected)
        # Single tokens past the ring's end; a short way back; too far back; and across the switch and back again.
        for end in 617, 618, 619, 610, 50, SWITCH, SWITCH + 1, SWITCH + 2, SWITCH - 1:
            list(model.generate(IDS[:end], max_tokens=1))
            close(model.engine.last_logits(), logits_of(reference, IDS[:end])[-1], err_msg=f"after {end} tokens")

        ids = IDS[: SWITCH - 2]
        for chunk in model.generate(list(ids), max_tokens=6, temperature=0, ignore_eos=True):
            last = logits_of(reference, ids)[-1]
            close(last[chunk.token_ids[0]], last.max())
            ids += chunk.token_ids


@pytest.mark.parametrize("name", FAMILIES)
def test_leaving_out_any_feature_would_fail(family_checkpoint, name):
    family, ids = FAMILIES[name], IDS[:200]
    expected, others = logits_of(reference_model(family_checkpoint(name)), ids), {}
    for change in family.without:
        values = TINY_CONFIG | family.config | {"max_position_embeddings": POSITIONS} | change
        others[str(change)] = reference_model(
            family_checkpoint(name), AutoConfig.for_model(name, **copy.deepcopy(values))
        )
    for suffix, value in family.neutral.items():
        others[suffix] = reference_model(family_checkpoint(name))
        for tensor in (tensor for key, tensor in others[suffix].named_parameters() if key.endswith(suffix)):
            tensor.data = torch.full_like(tensor, value)
    for feature, model in others.items():
        assert np.abs(logits_of(model, ids) - expected).max() > 2 * TOLERANCE * np.abs(expected).max(), feature


@pytest.mark.parametrize("name", FAMILIES)
def test_calibration_runs_the_same_model(family_checkpoint, name):
    origins, spec, weights = converted(family_checkpoint(name), Q4)
    with ThreadPoolExecutor(1) as pool:
        observer = observe(origins, spec, weights, [IDS[:200]], pool)
        evidence = next(observer)
        for matrix in (matrix for layer in weights.layers for matrix in layer):
            evidence = observer.send(origins.matrices[matrix].read(range(matrix.rows)))
    last = reference_model(family_checkpoint(name)).model(torch.tensor([IDS[:200]])).last_hidden_state[0].numpy()
    np.testing.assert_allclose(evidence.moments, last.T @ last / len(last), atol=1e-3)


def tensors_of(folder):
    return {name: values.tobytes() for name, values in convert_tensors(*converted(folder), None)}


def test_aquila_is_llama(tiny_checkpoint, checkpoint_copy):
    edit_json(checkpoint_copy / "config.json", model_type="aquila", architectures=["AquilaModel"])
    assert tensors_of(checkpoint_copy) == tensors_of(tiny_checkpoint)


def test_a_gemma_that_also_sees_gives_its_text_model(family_checkpoint, tmp_path):
    text = reference_model(family_checkpoint("gemma3_text"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForCausalLM.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    for original_names in True, False:
        whole.save_pretrained(folder := tmp_path / str(original_names), save_original_format=original_names)
        assert tensors_of(folder) == tensors_of(family_checkpoint("gemma3_text"))


def test_rows_past_the_tokenizer_are_never_sampled(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    save_tokenizer(folder, 261)
    with kilnlm.load(compile_model(folder, tmp_path / "out", quant="f16", targets=["cpu"]).folder) as model:
        chunks = model.generate([5], max_tokens=400, temperature=100, top_k=0, top_p=1, ignore_eos=True, seed=0)
        assert 250 < max(token for chunk in chunks for token in chunk.token_ids) < 261
        assert model.logits([5]).shape == (1, TINY_CONFIG["vocab_size"])

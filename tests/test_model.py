"""The public Python API, on a compiled model."""

import subprocess
import sys

import numpy as np
import pytest

import kilnlm
from kilnlm import KilnError

PROMPT = [5, 6, 7]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tiny_artifact):
    with kilnlm.load(tiny_artifact, device="cpu") as model:
        yield model


def ids(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def reply(model, prompt=PROMPT, **options):
    return model.generate(prompt, **{"max_tokens": 12, "temperature": 0, "ignore_eos": True, **options})


def test_greedy_tokens_follow_the_logits(model):
    tokens = ids(reply(model))
    logits = model.logits(np.array(PROMPT + tokens))
    assert (logits.dtype, logits.shape) == (np.float32, (15, model.artifact.manifest["spec"]["vocab_size"]))
    rows = logits[len(PROMPT) - 1 : -1]
    # Prefill and decoding round differently, so a near tie may go either way.
    np.testing.assert_allclose(rows[range(12), tokens], rows.max(axis=1), atol=0.05 * rows.std())


def test_a_seed_repeats_and_no_seed_does_not(model):
    def sample(seed):
        model.reset()
        return ids(reply(model, temperature=100, top_k=0, top_p=1, seed=seed))

    assert sample(-(2**53) + 1) == sample(-(2**53) + 1) != sample(1)
    assert sample(None) != sample(None)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-50}, {"temperature": 1e-40}])
def test_settings_that_leave_one_choice_are_greedy(model, options):
    assert ids(reply(model, **{"temperature": 2, **options})) == ids(reply(model))


def test_a_reply_ends_when_the_context_is_full(model):
    chunks = list(reply(model, [5] * (model.context_length - 3), max_tokens=None))
    assert [chunk.finish_reason for chunk in chunks] == [None, None, "length"]


def test_chat_is_generate_through_the_template(model):
    chunks = list(model.chat(HELLO, max_tokens=12, temperature=0, ignore_eos=True))
    model.reset()
    assert chunks == list(reply(model, model.template.encode(HELLO)))


def test_numpy_numbers_are_accepted(model):
    assert len(ids(reply(model, np.array(PROMPT, np.uint16), max_tokens=np.int64(2), top_p=np.float32(0.5)))) == 2


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (b"Hi", {}, "list of token ids"),
        (np.ones((1, 3), int), {}, "token id must be"),
        (np.ones(3), {}, "token id must be"),
        (PROMPT, {"temperature": float("nan")}, "temperature must be"),
        (PROMPT, {"temperature": 10**400}, "temperature must be"),
        (PROMPT, {"temperature": np.float16("inf")}, "temperature must be"),
        (PROMPT, {"top_a": 1}, "Unknown option 'top_a'"),
    ],
)
def test_bad_input_fails_at_the_call(model, prompt, options, message):
    with pytest.raises(KilnError, match=message):
        model.generate(prompt, **options)


def test_a_closed_model_refuses_work(tiny_artifact):
    with kilnlm.load(tiny_artifact, device="cpu") as model:
        stream = reply(model)
        next(stream)
    model.close()
    for call in (lambda: next(stream), lambda: reply(model), lambda: model.chat(HELLO), lambda: model.logits(PROMPT)):
        with pytest.raises(KilnError, match="closed"):
            call()


def test_imports_wait_until_they_are_needed(tiny_artifact):
    script = """
import sys, kilnlm
assert not {"numpy", "tokenizers"} & set(sys.modules)
list(kilnlm.load(sys.argv[1], device="cpu").generate("Hi", max_tokens=1))
assert not {"jinja2", "wgpu", "tvm"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script, tiny_artifact]).returncode == 0


def test_a_real_model_answers_and_stops(real_artifact):
    def ask(question, max_tokens):
        return list(model.chat([{"role": "user", "content": question}], temperature=0, max_tokens=max_tokens))

    with kilnlm.load(real_artifact("135M", "q4"), device="cpu") as model:
        answer, chunks = ask("What is the capital of France?", 20), ask("Say hello.", 200)
    assert "Paris" in "".join(chunk.text for chunk in answer)
    assert (chunks[-1].finish_reason, chunks[-1].token_ids) == ("stop", [])

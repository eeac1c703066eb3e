"""Guessing ahead changes no bit of the result, and stops where it does not pay."""

import random
from types import SimpleNamespace

import pytest

import kilnlm
from checkpoints import save_tokenizer
from kilnlm.speculation import DraftModel, Lookup, Speculator
from kilnlm_compile.pipeline import compile_model

PROMPT = [5, 6, 7, 8, 9] * 30
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.3, "top_k": 5, "logprobs": True, "top_logprobs": 2},
    {"temperature": 0.2, "repetition_penalty": 1.02, "frequency_penalty": 0.01, "repeat_last_n": 9},
    {"temperature": 1, "mirostat": 2},
]


def replies(model):
    return [list(model.generate(PROMPT, max_tokens=120, seed=3, ignore_eos=True, **each)) for each in SETTINGS]


@pytest.fixture(scope="module")
def plain(tiny_artifact):
    with kilnlm.load(tiny_artifact, device="cpu", speculate=False) as model:
        return replies(model)


@pytest.mark.parametrize("drafts", [False, True])
def test_the_reply_is_the_one_that_plain_decoding_gives(tiny_artifact, plain, drafts, monkeypatch):
    # As if steps of any size took equally long and guesses were free, so that the machine's speed decides nothing.
    monkeypatch.setattr("kilnlm.speculation._mean", lambda mean, latest: 1.0)
    monkeypatch.setattr("kilnlm.speculation.MARGIN", 0)
    with kilnlm.load(tiny_artifact, device="cpu", draft=tiny_artifact if drafts else None) as model:
        assert replies(model) == plain
        assert model.engine.load().accepted_tokens > (100 if drafts else 0)


def test_a_prompt_gives_the_same_bits_whether_or_not_it_was_cached(tiny_artifact, plain):
    with kilnlm.load(tiny_artifact, device="cpu", speculate=False) as model:
        list(model.generate(PROMPT[:77], max_tokens=1))
        assert replies(model) == replies(model) == plain


def test_a_draft_with_other_tokens_is_refused(tiny_artifact, checkpoint_copy, tmp_path):
    save_tokenizer(checkpoint_copy, 261)
    other = compile_model(checkpoint_copy, tmp_path / "other", quant="f16", targets=()).folder
    with pytest.raises(kilnlm.KilnError, match="different tokens"):
        kilnlm.load(tiny_artifact, device="cpu", draft=other)


def test_lookup_continues_the_latest_match_and_repeats_past_the_end():
    lookup = Lookup(tokens := [1, 2, 3, 4, 5, 9, 1, 2, 3, 6, 7, 1, 2])
    assert list(lookup.chances()) == []
    tokens.append(3)
    lookup.catch_up()
    assert lookup.guesses(7) == [6, 7, 1, 2, 3, 6, 7]


def time_to_write(prompt, text, cost_of_row, cold=0):
    """In plain steps, on an imagined device."""
    speculator, job, total = Speculator(), SimpleNamespace(tokens=list(prompt)), 0
    warm = set()
    while rest := text[len(job.tokens) - len(prompt) :]:
        draft = speculator.propose(job, len(rest) - 1)
        accepted = next((index for index, guess in enumerate(draft) if guess != rest[index]), len(draft))
        job.tokens += rest[: accepted + 1]
        seconds = 1 + cost_of_row * len(draft)
        speculator.observe(len(draft), accepted, seconds + cold * (len(draft) not in warm))
        warm.add(len(draft))
        total += seconds
    return total / len(text)


def test_quoting_is_quick_and_misleading_matches_cost_little():
    rng = random.Random(0)
    document, noise = rng.choices(range(1000), k=1000), rng.choices(range(4), k=2000)
    assert time_to_write(document, document, cost_of_row=0.1) < 1 / 5
    assert time_to_write(document, document, cost_of_row=0.1, cold=100) < 1 / 5
    assert time_to_write(noise[:1000], noise[1000:], cost_of_row=0.5) < 1.02
    assert time_to_write(document, document, cost_of_row=1) < 1.02


def test_a_draft_model_rests_past_its_own_context():
    speculator, job = Speculator(DraftModel(None, context_length=20)), SimpleNamespace(tokens=list(range(25)))
    speculator.observe(0, 0, 1)
    assert speculator.propose(job, 9) == []

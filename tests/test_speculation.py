"""Guessing ahead changes no bit of the result, and stops where it does not pay."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilnlm
from checkpoints import save_tokenizer
from kilnlm.lookup import LONGEST_MATCH, Lookup
from kilnlm.sampling import Draw, Request, Sampling
from kilnlm.speculation import DraftModel, Speculator
from kilnlm_compile.pipeline import compile_model

FREE = {"plain_seconds": 1e9, "row": 0}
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
    monkeypatch.setattr("kilnlm.speculation.StepCosts.observe", lambda costs, *_: vars(costs).update(FREE))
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
    lookup = Lookup(tokens := [1, 2, 3, 4, 5, 9, 1, 2, 3, 6, 7, 0])
    assert list(lookup.chances()) == []
    tokens.append(3)
    lookup.catch_up()
    assert lookup.guesses(7) == [6, 7, 0, 3, 6, 7, 0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 0xD800, 262143]), min_size=1, max_size=80))
def test_lookup_starts_from_the_longest_match(tokens):
    lengths = range(1, LONGEST_MATCH + 1)
    ends = [(n, end) for n in lengths for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]
    lookup = Lookup(tokens)
    assert lookup.guesses(1) == [tokens[max(ends)[1]]] if ends else not list(lookup.chances())


@pytest.mark.parametrize("edit", [[99, 20], [99, 21], [23], [98, 99, 22]], ids=["in", "swap", "out", "both"])
def test_lookup_takes_up_the_copying_one_token_after_an_edit(edit):
    lookup = Lookup(tokens := [*range(40), 20, 50, 21, 50, 22, 50, 23, 50])
    tokens += [*range(20), *edit]
    lookup.catch_up()
    assert lookup.guesses(3) == [edit[-1] + n for n in (1, 2, 3)]


class Imagined:
    """A device, and a draft model's engine beside it. Their clock counts plain steps."""

    vocab_size = 10**6

    def __init__(self, cost_of_row, cold=0, cost_of_guess=0, chance=0):
        vars(self).update(row=cost_of_row, cold=cold, guess=cost_of_guess, chance=chance, now=0, read=0)
        self.rng = random.Random(0)

    def perf_counter(self):
        return self.now

    def generate(self, request):
        self.now += max(len(request.prompt) - self.read, 0) * self.guess * self.row
        self.read = len(request.prompt) + request.max_tokens
        for position in range(len(request.prompt), self.read):
            self.now += self.guess
            yield Draw(self.whole[position] if self.rng.random() < self.chance else 0)

    def time_to_write(self, prompt, text):
        """For each token."""
        speculator, warm = Speculator(DraftModel(self, 10**6) if self.guess else None), set()
        self.whole, request = prompt + text, Request(prompt, Sampling(), len(text))
        job = SimpleNamespace(tokens=list(prompt), request=request, longest=len(self.whole))
        while rest := self.whole[len(job.tokens) :]:
            draft = speculator.propose(job, len(rest) - 1)
            accepted = next((index for index, guess in enumerate(draft) if guess != rest[index]), len(draft))
            job.tokens += rest[: accepted + 1]
            self.now += (seconds := 1 + self.row * len(draft))
            speculator.observe(len(draft), accepted, seconds + self.cold * (len(draft) not in warm))
            warm.add(len(draft))
        return self.now / len(text)


def test_quoting_is_quick_and_misleading_matches_cost_little():
    rng = random.Random(0)
    document, noise = rng.choices(range(1000), k=1000), rng.choices(range(4), k=2000)
    assert Imagined(0.1).time_to_write(document, document) < 1 / 5
    assert Imagined(0.1, cold=100).time_to_write(document, document) < 1 / 5
    assert Imagined(0.5).time_to_write(noise[:1000], noise[1000:]) < 1.02
    assert Imagined(1).time_to_write(document, document) < 1.02


@pytest.mark.parametrize("prompt", [20, 2000])
@pytest.mark.parametrize(
    ("row", "guess", "chance", "most"),
    [(0.05, 0.1, 0.8, 0.6), (0.2, 0.1, 0.1, 1.03), (0.6, 0.4, 0.6, 1.03), (0.2, 0.4, 0.5, 1.03), (0.1, 2, 1, 1.03)],
)
def test_a_draft_model_gains_or_costs_little(prompt, row, guess, chance, most, monkeypatch):
    monkeypatch.setattr("kilnlm.speculation.time", device := Imagined(row, 0, guess, chance))
    tokens = list(range(1, prompt + 2000))
    assert device.time_to_write(tokens[:prompt], tokens[prompt:]) < most


def test_a_draft_model_rests_past_its_own_context():
    speculator, job = Speculator(DraftModel(None, context_length=20)), SimpleNamespace(tokens=list(range(25)))
    speculator.observe(0, 0, 1)
    assert speculator.propose(job, 9) == []

"""The sampler's NumPy reference against transformers, and whole replies against that reference.

`kernels/sampler_cases.py` holds each device's kernels to the same reference.
"""

import argparse
import json
import subprocess
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sampler_reference as reference
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sampler_cases import pack

import kilnlm
from kilnlm import KilnError, plan
from kilnlm.cli.arguments import add_generation_arguments, generation_options
from kilnlm.options import RULES, GenerateOptions, resolve_options
from kilnlm.sampling import Request, Sampler, Sampling
from kilnlm.state import HostState
from kilnlm_compile.kernels.state import state_layout

PROMPT = [5, 6, 7, 6]
PENALTIES = {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "presence_penalty": -0.2}
quick = settings(max_examples=60, deadline=None, derandomize=True)


def off_or(off, low, high):
    return st.just(off) | st.floats(low, high)


@quick
@given(
    st.builds(
        Sampling,
        seed=st.integers(0, 2**32),
        temperature=st.floats(0.1, 3),
        top_k=st.integers(0, 120),
        top_p=off_or(1.0, 0.01, 0.99),
        typical_p=off_or(1.0, 0.01, 0.99),
        min_p=off_or(0.0, 0.001, 0.9),
        repetition_penalty=off_or(1.0, 0.5, 3),
        logit_bias=st.dictionaries(st.integers(1, 99), st.floats(-9, 9), max_size=4),
    )
)
def test_the_reference_matches_transformers(s):
    rng = np.random.default_rng(s.seed)
    logits, history = rng.standard_normal(100) * 2, rng.integers(100, size=30).tolist()
    stages = [
        s.logit_bias and transformers.SequenceBiasLogitsProcessor({(id,): x for id, x in s.logit_bias.items()}),
        transformers.RepetitionPenaltyLogitsProcessor(s.repetition_penalty),
        s.top_k and transformers.TopKLogitsWarper(s.top_k),
        s.typical_p < 1 and transformers.TypicalLogitsWarper(s.typical_p),
        transformers.TopPLogitsWarper(s.top_p),
        transformers.MinPLogitsWarper(s.min_p),
        transformers.TemperatureLogitsWarper(s.temperature),
    ]
    scores = transformers.LogitsProcessorList(filter(None, stages))(torch.tensor([history]), torch.tensor(logits)[None])
    ours = reference.distribution(reference.adjusted(logits, s, history[:10], history[10:]), s)
    np.testing.assert_allclose(ours, scores.softmax(-1)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "mu", "count"),
    [
        # The second differences are 0.2, 0.05, 0.01 and 0.03.
        ({"tfs_z": 0.5}, 0, 1),
        ({"tfs_z": 0.87}, 0, 2),
        ({"tfs_z": 0.95}, 0, 3),
        # The surprises are 1, 2.3, 3.3, 4.3, 6.6 bits and more.
        ({"mirostat": 2}, 0, 1),
        ({"mirostat": 2}, 3, 2),
        ({"mirostat": 2}, 4.4, 4),
    ],
)
def test_the_reference_cuts_where_arithmetic_says(options, mu, count):
    logits = np.log([0.5, 0.2, 0.1, 0.05, 0.01, 0.0000001])
    assert reference.kept(logits, Sampling(temperature=1, **options), mu).tolist() == list(range(count))


def test_the_noise_draws_from_the_distribution():
    shares, seeds = reference.softmax(np.linspace(0, -7, 50)), np.arange(100_000)[:, None]
    draws = np.argmax(np.log(shares) + reference.noise(seeds, 3, np.arange(50)), axis=1)
    expected = shares * len(seeds)
    # Pearson's statistic has a mean of 49 and a deviation of 10.
    assert ((np.bincount(draws, minlength=50) - expected) ** 2 / expected).sum() < 90


@pytest.fixture(scope="module", params=["cpu", "webgpu"])
def model(request, tiny_artifact):
    with kilnlm.load(
        tiny_artifact, device=request.param, threads=1 if request.param == "cpu" else None, portable=True
    ) as model:
        yield model


@pytest.mark.parametrize(
    "s",
    [
        Sampling(logit_bias={6: 9, 9: 8}, logprobs=True, top_logprobs=3, **PENALTIES),
        Sampling(1, 0.8, top_k=4, top_p=0.9, logit_bias={6: 9, 9: 9}, repeat_last_n=3, **PENALTIES),
        Sampling(-2, 0.5, mirostat=2, mirostat_tau=3.5, mirostat_eta=0.9, logprobs=True),
    ],
)
@pytest.mark.parametrize("constrained", [False, True])
def test_a_reply_follows_the_reference(model, s, constrained):
    size, accepted = model.artifact.manifest["spec"]["vocab_size"], []

    def allowed(reply):
        return np.arange(size) % 3 != sum(reply) % 3 if constrained else None

    constraint = SimpleNamespace(mask=lambda: pack(allowed(accepted)), accept=accepted.append) if constrained else None
    draws = list(model.engine.generate(Request(PROMPT, s, 8, constraint=constraint)))
    reply, mu = [draw.token for draw in draws], 2 * s.mirostat_tau
    assert accepted == reply[:-1] * constrained
    for count, (draw, logits) in enumerate(zip(draws, model.logits(PROMPT + reply)[len(PROMPT) - 1 : -1], strict=True)):
        edited = reference.adjusted(logits, s, PROMPT, reply[:count], allowed(reply[:count]))
        token, mu = reference.draw(edited, s, len(PROMPT) - 1 + count, mu)
        logprobs = np.log(reference.softmax(logits))
        assert draw.token == token
        assert draw.logprob == (pytest.approx(logprobs[token], abs=0.01) if s.logprobs else None)
        assert dict(draw.top) == pytest.approx(
            {at: logprobs[at] for at in np.argsort(-logits)[: s.top_logprobs]}, abs=0.01
        )


def entries_of(state, output):
    record = state.output(output)
    words = state.words[record[plan.OUTPUT_ENTRIES_AT] :][: record[plan.OUTPUT_ENTRIES] * plan.ENTRY_WORDS]
    rows = np.reshape(words, (-1, plan.ENTRY_WORDS))
    return sorted((int(token), float(bias.view(np.float32)), int(uses)) for token, bias, uses in rows)


@quick
@given(*[st.lists(st.integers(0, 7), min_size=1, max_size=12)] * 3, st.sampled_from([-1, 1, 2, 5]))
def test_entries_follow_the_window_and_drafts_leave_no_trace(prompt, reply, draft, window):
    s, state = Sampling(logit_bias={2: 0.5}, repeat_last_n=window, **PENALTIES), HostState(state_layout(32, 64, 8))
    sampler = Sampler(Request(prompt, s, 64), 8)
    state.set_sources(list(range(32)))
    for count, token in enumerate(reply):
        tokens, position = [*prompt, *reply[:count], *draft], len(prompt) - 1 + count
        state.clear_lists()
        np.asarray(state.tokens)[:, plan.TOKEN_POSITION] = range(position, position + 32)
        sampler.write(state, 0)
        sampler.write_draft(state, 0, draft)
        for output, end in enumerate(range(position, len(tokens))):
            start = 0 if window < 0 else max(end + 1 - window, 0)
            seen, uses = set(tokens[start:end]), Counter(tokens[max(start, len(prompt)) : end])
            expected = [(id, 0.5 * (id == 2), uses[id] if id in seen else -1) for id in sorted(seen | {2})]
            assert entries_of(state, output) == expected
        sampler.accept(np.int32([token]), 0)


WRITE_IN_NODE = """
import { Sampler } from "./runtime_web/src/sampling.ts";
const [layout, prompt, sampling] = JSON.parse(process.argv[1]);
const sampler = new Sampler({ prompt, sampling, maxTokens: 9 }, layout, 8);
console.log(JSON.stringify([...sampler.write(new Int32Array(layout.words), prompt.length - 1, Int32Array.of(77))]));
"""


def test_both_runtimes_write_the_same_record():
    s = Sampling(-(2**40) - 3, 0.1, 5, 0.2, 0.3, 0.4, 0.5, {1: 0.6}, 0.7, 0.8, 0.9, 3, 2, 1.1, 0.01, True, 7)
    state = HostState(layout := state_layout(32, 64, 8))
    state.add_list(np.zeros(layout["pages"], np.int32))
    state.tokens[0, plan.TOKEN_POSITION] = len(PROMPT) - 1
    Sampler(Request(PROMPT, s, 9, constraint=SimpleNamespace(mask=lambda: np.int32([77]))), 8).write(state, 0)
    command = [
        "node",
        "--import",
        "tsx",
        "--input-type=module",
        "-e",
        WRITE_IN_NODE,
        json.dumps([layout, PROMPT, asdict(s)]),
    ]
    words = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    theirs = HostState(layout)
    theirs.words[: len(words)] = np.int32(words)
    assert theirs.outputs.tolist() == state.outputs.tolist()
    assert entries_of(theirs, 0) == entries_of(state, 0)
    assert words[state.outputs[0, plan.OUTPUT_MASK_AT]] == 77


@pytest.mark.parametrize("s", [Sampling(temperature=1, top_k=5, min_p=0.1), Sampling(repeat_last_n=0, **PENALTIES)])
def test_stages_that_are_off_write_and_read_nothing(s):
    layout = state_layout(32, 64, 8)
    state, sampler = HostState(layout), Sampler(Request(PROMPT, s, 9), 8)
    sampler.write(state, 0)
    assert (len(state.used()), sampler.result_words, sampler.needs_last_token) == (layout["lists_at"], 1, False)


def test_the_state_has_room_for_every_output_at_its_largest():
    context, size = 64, 5000
    state = HostState(state_layout(32, context, size))
    s = Sampling(logit_bias=dict.fromkeys(range(100, 100 + plan.MAX_BIASES), 1), **PENALTIES)
    constraint = SimpleNamespace(mask=lambda: np.int32([-1]))
    state.tokens[0, plan.TOKEN_POSITION] = context - 1
    for output in range(plan.MAX_OUTPUTS):
        state.add_list(np.zeros(context // 32, np.int32))
        Sampler(Request(range(context), s, 1, constraint=constraint), size).write(state, output)
    assert len(entries_of(state, plan.MAX_OUTPUTS - 1)) == plan.MAX_BIASES + context - 1


@pytest.mark.parametrize(
    ("most", "too_many"),
    [
        ({"stop": "😀" * 1024}, {"stop": "a" * 1025}),
        ({"logit_bias": dict.fromkeys(np.arange(1024), 1)}, {"logit_bias": dict.fromkeys(range(1025), 1)}),
    ],
)
def test_limits_of_size(most, too_many):
    resolve_options(most, {}, 2000)
    with pytest.raises(KilnError, match="1024"):
        resolve_options(too_many, {}, 2000)


def test_flags_become_options():
    add_generation_arguments(parser := argparse.ArgumentParser())
    flags = "--logit-bias 5=-100 --logit-bias 7=1.5 --stop a --stop b --presence-penalty -1 --mirostat 2 --seed 0"
    chosen = resolve_options(generation_options(parser.parse_args(flags.split())), {}, 8)
    assert chosen.stop == ("a", "b")
    assert chosen.sampling == replace(Sampling(), logit_bias={5: -100, 7: 1.5}, presence_penalty=-1, mirostat=2)
    assert {*vars(parser.parse_args([])), "logprobs", "top_logprobs"} == {*RULES} == {*GenerateOptions.__annotations__}

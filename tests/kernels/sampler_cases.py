"""The sampler's cases in the kernel table. Each output row has its own settings, written by the runtime's `Sampler`.

A draw is a known function of the distribution and the noise, so it is compared exactly. Most settings get two rows,
with seeds whose noise favours the last token that should be kept, and the first that should not.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import sampler_reference as reference

from kilnlm import plan
from kilnlm.sampling import Request, Sampler, Sampling
from kilnlm_compile.formats import padded
from kilnlm_compile.kernels.sampler.row import Vocabulary
from kilnlm_compile.kernels.vectors import bitcast, convert, select
from kilnlm_compile.sampling import sample_from

# Two slices, of which the second ends in the middle of a vector.
LARGE, SMALL = 17011, 48
RESULTS = plan.MAX_OUTPUTS * (1 + plan.DETAIL_WORDS)
PROMPT, REPLY = 9, 12
WARM = {"temperature": 9}

FILTERS = [
    WARM | {"top_k": 1},
    WARM | {"top_k": 7},
    WARM | {"top_k": 3000},
    WARM | {"top_p": 0},
    WARM | {"top_p": 0.6},
    WARM | {"top_p": 0.9, "spread": 1},
    WARM | {"top_k": 40, "top_p": 0.8, "shift": -1000},
    WARM | {"top_k": 20, "spread": 300, "temperature": 900},
    WARM | {"top_k": 10, "rounded": True},
    WARM | {"min_p": 0.02},
    WARM | {"tfs_z": 0.9, "top_k": 30},
    WARM | {"typical_p": 0.5},
    WARM | {"typical_p": 0.1, "min_p": 0.8, "top_k": 200},
    WARM | {"top_k": 24, "tfs_z": 0.99, "typical_p": 0.7, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 0.7, "mirostat": 2, "mirostat_tau": 4},
    {"temperature": 1.5, "mirostat": 2, "top_p": 0.9, "in_flight": True},
]
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.7}
OTHER_STAGES = [
    {"rounded": True, "logprobs": True, "top_logprobs": 20},
    {"temperature": 1, "logprobs": True, "shift": -1000},
    {"temperature": 1e-40, "top_k": 5},
    {"temperature": 3e38, "allowed": 0.01},
    {"allowed": 0.5, "logprobs": True, "top_logprobs": 3},
    WARM | {"allowed": 0.001, "top_k": 40, "top_p": 0.95},
    WARM | {"biased": True, "top_k": 5, "logprobs": True, "top_logprobs": 1},
    {"repetition_penalty": 5, "in_flight": True},
    {"target": 17, "logprobs": True},
    # Mirostat's next mu depends on every logit that is kept, so these check the penalties' arithmetic too.
    {"temperature": 2, "mirostat": 2, "repetition_penalty": 1.5, "shift": -30},
    {"temperature": 2, "mirostat": 2, "frequency_penalty": 0.9, "presence_penalty": -0.5, "in_flight": True},
    PENALTIES | {"temperature": 2, "mirostat": 2, "biased": True, "allowed": 0.7, "in_flight": True},
    PENALTIES | {"temperature": 2, "mirostat": 2, "repeat_last_n": 4},
    PENALTIES | {"temperature": 2, "mirostat": 2, "repeat_last_n": 1, "in_flight": True},
    PENALTIES | {"temperature": 0.8, "repeat_last_n": 15},
]
# These put hundreds of tokens in order, which software adapters are slow at.
RANKING = [
    WARM | {"tfs_z": 0.95},
    {"temperature": 0.6, "mirostat": 1},
    {"temperature": 0.8, "mirostat": 1, "mirostat_tau": 3, "top_k": 30, "in_flight": True},
]


@dataclass(frozen=True)
class AsNumbers:
    """The results as floats, ids too, so that one tolerance serves all."""

    name = "as_numbers"
    grid = (1, plan.MAX_OUTPUTS)

    def emit(self, k):
        with k.spread(RESULTS) as at:
            word = k.let(k.buffer(plan.SAMPLED, "int32")[at])
            number = select(word >> 20 == 0, convert("float32", word), bitcast("float32", word))
            k.buffer("out", "float32")[at] = number


@cache
def example(size, number, spread=3, shift=0, rounded=False, allowed=None, biased=False, **_):
    """Logits, a history and a mask. The history and the bias meet the likeliest tokens, in every slice."""
    rng = np.random.default_rng(number)
    logits = (rng.standard_normal(size) * spread + shift).astype(np.float32)
    logits[-1] = logits.max() - 0.5
    logits = logits.round() if rounded else logits
    likeliest = np.argsort(-logits)[:12]
    tokens = [*rng.choice(likeliest[number % 2 :], PROMPT + REPLY - 1).tolist(), int(likeliest[0])]
    bias = dict(zip([*likeliest[::3].tolist(), 5], [-100, 1.5, 2.5, -0.5, 9], strict=True)) if biased else {}
    mask = allowed and (rng.random(size) < allowed) | (np.arange(size) % 997 == 3)
    return logits, tokens, bias, mask


def pack(allowed):
    return np.packbits(np.append(allowed, [False] * (-len(allowed) % 32)), bitorder="little").view(np.int32)


@cache
def seed_favouring(token):
    seeds = np.arange(2**15) * (2**32 + 1)
    return int(seeds[reference.noise(seeds, PROMPT + REPLY - 1, token).argmax()])


def fill_row(rig, output, size, number, settings, sampled):
    """Writes an output's record, and returns its logits and what to expect of it."""
    logits, tokens, bias, allowed = example(size, number, **settings)
    s = Sampling(logit_bias=bias, **{name: value for name, value in settings.items() if hasattr(Sampling, name)})
    edited, mu = reference.adjusted(logits, s, tokens[:PROMPT], tokens[PROMPT:], allowed), 1.75 * s.mirostat_tau
    last = reference.kept(edited, s, mu)[-1]
    order = np.argsort(-edited, kind="stable").tolist()
    s = replace(s, seed=seed_favouring(order[min(order.index(last) + output % 2, size - 1)]))

    constraint = None if allowed is None else SimpleNamespace(mask=partial(pack, allowed), accept=id)
    sampler = Sampler(Request(tokens[:PROMPT], s, 99, constraint=constraint), size)
    # The last draw was another row's, which this step overwrites.
    source, in_flight = (output + 1) % plan.MAX_OUTPUTS, settings.get("in_flight")
    for token in tokens[PROMPT : -1 if in_flight else None]:
        earlier = np.full(plan.RESULT_WORDS, 0 if in_flight else mu, np.float32).view(np.int32)
        earlier[0] = token
        sampler.accept(earlier, 0)
    if in_flight:
        sampled[source] = tokens[-1]
        sampled.view(np.float32)[plan.MAX_OUTPUTS + source * plan.DETAIL_WORDS + plan.DETAIL_MU] = mu
    rig.outputs[output, plan.OUTPUT_TOKEN] = own = output + 3
    rig.tokens[own, [plan.TOKEN_ID, plan.TOKEN_POSITION]] = -1 - source if in_flight else tokens[-1], len(tokens) - 1
    sampler.write(rig.host, output, settings.get("target"))

    token, mu = reference.draw(edited, s, len(tokens) - 1, mu)
    token, details = settings.get("target", token), {plan.DETAIL_MU: mu} if s.mirostat and s.temperature else {}
    if s.logprobs:
        total = np.logaddexp.reduce(logits.astype(np.float64))
        details |= {plan.DETAIL_LOGIT: logits[token], plan.DETAIL_LOG_TOTAL: total}
        for rank, each in enumerate(np.argsort(-logits, kind="stable")[: s.top_logprobs]):
            details |= {plan.DETAIL_TOP_IDS + rank: each, plan.DETAIL_TOP_LOGITS + rank: logits[each]}
    return logits, token, details


def sampling(rig, tokens, *, size, settings):
    rig.ops.stage = "sample"
    rig.ops.bounds = replace(rig.ops.bounds, rows=plan.MAX_OUTPUTS)
    count = rig.state[plan.OUTPUT_COUNT] = 2 * len(settings)
    sampled, logits = np.zeros(plan.MAX_OUTPUTS * plan.RESULT_WORDS, np.int32), np.full((count, padded(size)), 1e4)
    rows = [fill_row(rig, output, size, output // 2, settings[output // 2], sampled) for output in range(count)]
    expected = np.where(sampled >> 20 == 0, sampled, sampled.view(np.float32))[:RESULTS]
    for output, (row, token, details) in enumerate(rows):
        logits[output, :size], expected[output] = row, token
        expected[plan.MAX_OUTPUTS + output * plan.DETAIL_WORDS :][list(details)] = list(details.values())

    results, out = rig.buffer(plan.SAMPLED, sampled), rig.buffer("out", np.zeros(RESULTS, np.float32))
    sample_from(rig.ops, rig.buffer(plan.LOGITS, logits.astype(np.float32)), Vocabulary(size, padded(size)))
    rig.ops.launch(AsNumbers(), sampled=results, out=out)
    rig.expected["out"] = expected.astype(np.float32), 2e-4
    return count


SAMPLING = {
    "sample filters": partial(sampling, size=LARGE, settings=FILTERS),
    "sample other stages": partial(sampling, size=LARGE, settings=OTHER_STAGES),
    "sample ranking": partial(sampling, size=LARGE, settings=RANKING),
    "sample small": partial(sampling, size=SMALL, settings=[*FILTERS[1::3], *OTHER_STAGES[::3], RANKING[1]]),
}

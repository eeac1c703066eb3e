"""The sampler in NumPy. It sorts, as the kernels do not, and counts the history afresh."""

import numpy as np


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def adjusted(logits, s, prompt=(), reply=(), allowed=None):
    logits = logits.astype(np.float64)
    if allowed is not None:
        logits[~allowed] = -np.inf
    logits[list(s.logit_bias)] += list(s.logit_bias.values())
    tokens = np.array([*prompt, *reply], int)
    start = 0 if s.repeat_last_n < 0 else max(len(tokens) - s.repeat_last_n, 0)
    seen = np.unique(tokens[start:])
    logits[seen] *= np.where(logits[seen] > 0, 1 / s.repetition_penalty, s.repetition_penalty)
    uses = np.bincount(tokens[max(start, len(prompt)) :], minlength=len(logits))
    return logits - uses * s.frequency_penalty - (uses > 0) * s.presence_penalty


def first(order, keys, count):
    """That many, and whatever ties with the last of them."""
    return order[keys >= keys[min(max(count, 1), len(order)) - 1]]


def tail_free_count(logits, z):
    bends = np.abs(np.diff(softmax(logits), 2))
    past = np.flatnonzero(bends.cumsum() > z * bends.sum())
    return past[0] if len(past) else len(logits)


def mirostat_count(logits, mu, vocab_size):
    ranks = np.arange(1, min(len(logits), 100))
    if not len(ranks):
        return 1
    steps = np.log((ranks + 1) / ranks)
    exponent = max(steps @ -np.diff(logits[:100]) / (steps @ steps), np.float64(1e-9))
    with np.errstate(over="ignore"):
        return int(min(((exponent - 1) * 2**mu / (1 - vocab_size ** (1 - exponent))) ** (1 / exponent), vocab_size))


def kept(logits, s, mu=0.0):
    """The ids that the filters and mirostat leave, likeliest first."""
    ids = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    if s.temperature == 0:
        return ids[:1]
    ids = first(ids, logits[ids], s.top_k or len(ids))
    if s.tfs_z < 1:
        ids = first(ids, logits[ids], tail_free_count(logits[ids[: min(s.top_k or 256, 256)]], s.tfs_z))
    if s.typical_p < 1:
        shares = softmax(logits[ids])
        surprise = -np.log(shares)
        distance = np.abs(surprise - shares @ surprise)
        order = np.argsort(distance, kind="stable")
        ids = ids[np.sort(first(order, -distance[order], np.searchsorted(shares[order].cumsum(), s.typical_p) + 1))]
    if s.top_p < 1:
        ids = first(ids, logits[ids], np.searchsorted(softmax(logits[ids]).cumsum(), s.top_p) + 1)
    ids = ids[np.exp(logits[ids] - logits[ids[0]]) >= s.min_p]
    tempered = logits[ids] / s.temperature
    if s.mirostat == 1:
        ids = first(ids, tempered, mirostat_count(tempered, mu, len(logits)))
    if s.mirostat == 2:
        ids = first(ids, tempered, (softmax(tempered) >= 2**-mu).sum())
    return ids


def distribution(logits, s, mu=0.0):
    ids, shares = kept(logits, s, mu), np.zeros(len(logits))
    shares[ids] = softmax(logits[ids] / (s.temperature or 1))
    return shares


def mix(bits):
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * multiplier % 2**32
    return bits ^ bits >> 16


def noise(seeds, position, ids):
    high, low = np.divmod(np.asarray(seeds, np.uint64), 2**32)
    stream = mix((mix(mix(low ^ 0x9E3779B9) ^ high) + position) % 2**32)
    bits = mix(mix(np.asarray(ids, np.uint64) ^ stream) ^ mix(mix(stream ^ low)))
    return -np.log(-np.log1p(-((bits >> 1) + 0.5) / 2**31))


def draw(logits, s, position, mu=0.0):
    """The token, and mirostat's next mu."""
    shares = distribution(logits, s, mu)
    ids = np.flatnonzero(shares)
    token = int(ids[np.argmax(np.log(shares[ids]) + noise(s.seed % 2**64, position, ids))])
    return token, mu - s.mirostat_eta * (-np.log2(shares[token]) - s.mirostat_tau)

"""One output's settings and logits, as both of the sampler's kernels see them."""

from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.sampler.noise import Noise
from kilnlm_compile.kernels.state import OUTPUTS_AT, State
from kilnlm_compile.kernels.vectors import (
    HUGE,
    LOG2_E,
    Expr,
    all_of,
    any_of,
    bitcast,
    greatest,
    lane_indices,
    least,
    select,
    vector_type,
)

SLICE = 16384
"""The tokens that one group of the survey takes."""
BUCKET = 16
"""The vectors of logits that the survey sums up in one."""
NARROWEST_VECTOR, MOST_THREADS = 4, 1024
MAX_RANKS = 256
LOWEST = -HUGE / 2
"""Tokens that are ruled out read as `-HUGE`, which is below this."""

# What the survey records of each lane of a bucket.
PEAK, MASS, MOMENT, MEASURES = range(4)
# The words of `notes`: mirostat's limit, the logits and ids of the likeliest tokens in order, and the shortlist.
MU_AT, RANKED_LOGITS_AT = range(2)
RANKED_IDS_AT = RANKED_LOGITS_AT + MAX_RANKS
SHORTLIST_AT = RANKED_IDS_AT + MAX_RANKS
# A row is read in two ways: as edited, to draw from, and raw, for log-probabilities.
READINGS = 2


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """The tokens that may be drawn. Any further rows of the model's only pad it."""
    stride: int

    @property
    def slices(self) -> int:
        return -(-self.size // SLICE)

    @property
    def survey_words(self) -> int:
        """Of one reading, as are the next."""
        return MEASURES * self.slices * SLICE // BUCKET

    @property
    def note_words(self) -> int:
        return SHORTLIST_AT + self.slices * SLICE // BUCKET // NARROWEST_VECTOR + MOST_THREADS


class Row:
    """One reading of it. Every condition here is the same for all of a group's threads."""

    def __init__(self, k: Builder, vocabulary: Vocabulary, reading: Expr, editing: bool = False) -> None:
        self._k, self._editing, self.state = k, editing, State(k)
        self.size, self.vectors = vocabulary.size, -(-vocabulary.size // k.lanes)
        # Neighbouring threads have neighbouring buckets, and should read neighbouring vectors.
        self._weave = min(k.threads, SLICE // BUCKET // NARROWEST_VECTOR)
        self.buckets = -(-self.vectors // (BUCKET * self._weave)) * self._weave
        self.bucket_vectors = min(BUCKET, -(-self.vectors // self._weave))
        self._logits = k.buffer(plan.LOGITS, vector_type("float32", k.lanes))
        # Threads edit single logits, which they could not do in a buffer of vectors.
        self.copy = k.buffer("edited", vector_type("float32", 1 if editing else k.lanes))
        self.survey, self.notes = k.buffer("survey", vector_type("float32", k.lanes)), k.buffer("notes", "int32")
        self.start, place = k.let(k.block * (vocabulary.stride // k.lanes)), k.let(k.block * READINGS + reading)
        self._survey_at = k.let(place * (vocabulary.survey_words // k.lanes))
        self.notes_at = k.let(place * vocabulary.note_words)

        self._record = k.let(k.block * plan.OUTPUT_WORDS + OUTPUTS_AT)
        self.raw, self.drawing = k.let(reading == 1), k.let(reading == 0)
        self.wanted = any_of(self.drawing, self.integer(plan.OUTPUT_LOGPROBS) > 0)
        self.temperature = k.let(least(self.number(plan.OUTPUT_TEMPERATURE), 1e20))
        self.sharpness = k.let(LOG2_E / greatest(self.temperature, 1e-20))
        self.mirostat = k.let(self.integer(plan.OUTPUT_MIROSTAT))
        self.has_top_k, self.has_min_p = self.integer(plan.OUTPUT_TOP_K) > 0, self.number(plan.OUTPUT_MIN_P) > 0.0
        self.has_tail_free, self.has_typical, self.has_top_p = (
            k.let(self.number(field) < 1.0) for field in (plan.OUTPUT_TFS_Z, plan.OUTPUT_TYPICAL_P, plan.OUTPUT_TOP_P)
        )
        filters = self.has_top_k, self.has_tail_free, self.has_typical, self.has_top_p, self.has_min_p
        random = k.let(all_of(self.drawing, self.temperature > 0.0))
        self.filtered = k.let(all_of(random, any_of(*filters, self.mirostat > 0)))
        # With no filter every token needs its noise, so the survey adds it, and what is left to do is greedy.
        self.noisy = k.let(all_of(random, tirx.Not(self.filtered)))
        self.masked = k.let(all_of(self.drawing, self.integer(plan.OUTPUT_MASK_AT) > 0))
        entries = self.integer(plan.OUTPUT_ENTRIES) + self.integer(plan.OUTPUT_OWN_USE)
        self.adjusted = k.let(all_of(self.drawing, entries > 0))
        self.edited = k.let(any_of(self.noisy, self.masked, self.adjusted))

    def integer(self, field: int) -> Expr:
        return self.state.word(self._record + field)

    def number(self, field: int) -> Expr:
        return bitcast("float32", self.integer(field))

    def noise(self) -> Noise:
        seed = (bitcast("uint32", self.integer(at)) for at in (plan.OUTPUT_SEED_LOW, plan.OUTPUT_SEED_HIGH))
        position = self.state.position(self.integer(plan.OUTPUT_TOKEN))
        return Noise(self._k, next(seed), next(seed), position, self.temperature)

    def vector_of(self, bucket: Expr, index: Expr) -> Expr:
        """Which of the row's vectors that one of a bucket's is. It may lie past the end."""
        return self._k.let((bucket // self._weave * BUCKET + index) * self._weave + bucket % self._weave)

    def measure_at(self, measure: int, bucket: Expr) -> Expr:
        return self._survey_at + measure * self.buckets + bucket

    def ids(self, vector: Expr) -> Expr:
        return self._k.let(vector * self._k.lanes + lane_indices(self._k.lanes))

    def raw_logits(self, vector: Expr) -> Expr:
        return self._logits[self.start + vector]

    def raw_logit(self, token: Expr) -> Expr:
        k = self._k
        logits = k.let(self.raw_logits(token // k.lanes))
        return k.across_lanes(add, select(lane_indices(k.lanes) == token % k.lanes, logits, 0.0))

    def read(self, vector: Expr, copied: Expr) -> tuple[Expr, Expr]:
        """A vector's token ids and logits. Padding is ruled out."""
        k, ids = self._k, self.ids(vector)
        within, logits = k.let(least(vector, self.vectors - 1)), k.zeros(k.lanes)
        with k.when(copied):
            at = self.start + within
            logits.value = self.copy.load(at * k.lanes, k.lanes) if self._editing else self.copy[at]
        with k.when(tirx.Not(copied)):
            logits.value = self.raw_logits(within)
        return ids, k.let(select(ids < self.size, logits.value, -HUGE))


def weigh(k: Builder, logits: Expr, top: Expr, sharpness: Expr) -> tuple[Expr, Expr]:
    """Probabilities as shares of the top one, and how far the logits are below it."""
    drop = k.let(greatest(logits - top, -1e9))
    return k.let(select(logits > LOWEST, k.exp2(drop * sharpness), 0.0)), drop

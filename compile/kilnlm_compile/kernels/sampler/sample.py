"""The filters, mirostat, the draw and the log-probabilities."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.sampler.kept import CUT_AROUND_CENTRE, CUT_BY_COUNT, CUT_BY_MASS, Kept, Stage
from kilnlm_compile.kernels.sampler.row import MAX_RANKS, MU_AT, READINGS, Row, Vocabulary
from kilnlm_compile.kernels.state import details_at
from kilnlm_compile.kernels.vectors import (
    LOG2_E,
    Expr,
    all_of,
    bitcast,
    clamp,
    convert,
    greatest,
    least,
    select,
)

# How many of the likeliest tokens mirostat 1 fits Zipf's law to, as in its paper.
ZIPF_RANKS = 100


@dataclass(frozen=True)
class Sample:
    """One group draws the token. The other, if asked, measures the raw logits."""

    vocabulary: Vocabulary
    name = "sample"
    grid = (READINGS, 1)

    def emit(self, k: Builder) -> None:
        row = Row(k, self.vocabulary, k.group)
        with k.when(row.wanted):
            stages = _Stages(k, row)
            filters = [
                (row.has_top_k, stages.top_k()),
                (row.has_tail_free, stages.tail_free()),
                (row.has_typical, stages.typical()),
                (row.has_top_p, stages.top_p()),
                (row.has_min_p, stages.min_p()),
                (row.mirostat == 1, stages.mirostat_1()),
                (row.mirostat == 2, stages.mirostat_2()),
                (row.mirostat > 0, stages.weigh_for_mirostat()),
                (row.filtered, stages.draw()),
            ]
            chain = [(all_of(row.filtered, condition), stage) for condition, stage in filters]
            greedy = all_of(row.drawing, tirx.Not(row.filtered))
            stages.kept.run([*chain, (greedy, stages.greedy()), (row.raw, stages.log_probabilities())])
            with k.when(row.drawing):
                stages.report_token()


class _Stages:
    def __init__(self, k: Builder, row: Row) -> None:
        self._k, self._row, self.kept = k, row, Kept(k, row)
        self._sampled, self._details = k.buffer(plan.SAMPLED, "int32"), k.let(details_at(k.block))
        self._mu = bitcast("float32", row.notes[row.notes_at + MU_AT])

    def top_k(self) -> Stage:
        yield self.kept.cut(CUT_BY_COUNT, convert("float32", self._row.integer(plan.OUTPUT_TOP_K)))

    def tail_free(self) -> Stage:
        """Cuts where the sorted probabilities have done that share of their bending."""
        k, row, kept = self._k, self._row, self.kept
        yield kept.rank(select(row.has_top_k, least(row.integer(plan.OUTPUT_TOP_K), MAX_RANKS), MAX_RANKS))

        @contextmanager
        def bends() -> Iterator[tuple[Expr, Expr]]:
            with k.loop(kept.ranked.value - 2) as rank:
                a, b, c = (k.let(k.exp2((kept.ranked_logit(rank + n) - kept.top.value) * LOG2_E)) for n in range(3))
                bend = k.let((a - b) - (b - c))
                yield rank, greatest(bend, 0.0 - bend)

        left, count = k.cell(0.0), k.cell(kept.ranked.value)
        with bends() as (_, bend):
            left.value += bend * row.number(plan.OUTPUT_TFS_Z)
        with bends() as (rank, bend):
            left.value -= bend
            count.value = select(left.value < 0.0, least(count.value, greatest(rank, 1)), count.value)
        kept.raise_floor(kept.ranked_logit(count.value - 1))

    def typical(self) -> Stage:
        """A token's surprise is as far from the entropy as its logit is from the mean logit."""
        kept = self.kept
        yield kept.weigh()
        kept.centre.value = kept.mean.value
        yield kept.cut(CUT_AROUND_CENTRE, kept.mass.value * self._row.number(plan.OUTPUT_TYPICAL_P))
        # It may have dropped the top token.
        yield kept.weigh()

    def top_p(self) -> Stage:
        yield self.kept.weigh()
        yield self.kept.cut(CUT_BY_MASS, self.kept.mass.value * self._row.number(plan.OUTPUT_TOP_P))

    def min_p(self) -> Stage:
        self.kept.raise_floor(self.kept.top.value + self._log(self._row.number(plan.OUTPUT_MIN_P)))
        yield from ()

    def mirostat_1(self) -> Stage:
        """Keeps as many tokens as would give a surprise of mu under Zipf's law."""
        k, row, kept = self._k, self._row, self.kept
        yield kept.rank(ZIPF_RANKS)
        products, squares = k.cell(0.0), k.cell(1e-9)
        with k.loop(kept.ranked.value - 1) as rank:
            step = k.let(k.log2(k.let(1.0 + 1.0 / convert("float32", rank + 1))))
            products.value += step * (kept.ranked_logit(rank) - kept.ranked_logit(rank + 1))
            squares.value += step * step
        exponent = k.let(clamp(products.value / squares.value * row.sharpness, 1e-6, 1e6))
        # At an exponent of 1, the ratio below is zero over zero.
        excess = k.let(select(greatest(exponent - 1.0, 1.0 - exponent) < 1e-4, 1e-4, exponent - 1.0))
        ratio = k.let(excess / (1.0 - k.exp2(excess * -math.log2(row.size))))
        count = k.exp2(clamp((k.log2(ratio) + self._mu) / exponent, 0.0, 24.0))
        yield kept.cut(CUT_BY_COUNT, convert("float32", convert("int32", count)))

    def mirostat_2(self) -> Stage:
        """Drops the tokens whose surprise is over mu."""
        kept, sharpness = self.kept, self._row.sharpness
        yield kept.weigh(sharpness)
        kept.raise_floor(kept.top.value + (self._k.log2(kept.mass.value) - self._mu) / sharpness)

    def weigh_for_mirostat(self) -> Stage:
        yield self.kept.weigh(self._row.sharpness)

    def draw(self) -> Stage:
        yield self.kept.draw()

    def greedy(self) -> Stage:
        yield self.kept.rank(1)

    def log_probabilities(self) -> Stage:
        k, kept = self._k, self.kept
        yield kept.weigh()
        self._report(plan.DETAIL_LOG_TOTAL, kept.top.value + self._log(kept.mass.value))
        count = self._row.integer(plan.OUTPUT_LOGPROBS) - 1
        yield kept.rank(count)
        with k.spread(least(count, kept.ranked.value)) as rank:
            self._sampled[self._details + plan.DETAIL_TOP_IDS + rank] = kept.ranked_id(rank)
            self._sampled[self._details + plan.DETAIL_TOP_LOGITS + rank] = bitcast("int32", kept.ranked_logit(rank))

    def report_token(self) -> None:
        k, row, kept, drawn = self._k, self._row, self.kept, self.kept.token.value
        token = k.let(select(row.integer(plan.OUTPUT_TARGET) > 0, row.integer(plan.OUTPUT_TARGET) - 1, drawn))
        with k.leader():
            self._sampled[k.block] = token
        with k.when(row.integer(plan.OUTPUT_LOGPROBS) > 0):
            self._report(plan.DETAIL_LOGIT, row.raw_logit(token))
        with k.when(all_of(row.filtered, row.mirostat > 0)):
            ids, logits = row.read(drawn // k.lanes, row.edited)
            drop = k.across_lanes(least, select(ids == drawn, logits - kept.top.value, 0.0))
            error = k.log2(kept.mass.value) - drop * row.sharpness - row.number(plan.OUTPUT_MIROSTAT_TAU)
            self._report(plan.DETAIL_MU, self._mu - error * row.number(plan.OUTPUT_MIROSTAT_ETA))

    def _log(self, value: Expr) -> Expr:
        return self._k.log2(self._k.let(value)) * (1 / LOG2_E)

    def _report(self, field: int, value: Expr) -> None:
        value = self._k.let(value)
        with self._k.leader():
            self._sampled[self._details + field] = bitcast("int32", value)

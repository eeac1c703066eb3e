"""The sampler's pass over the whole vocabulary."""

from dataclasses import dataclass

from tvm import tirx

from kilnlm import plan
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.sampler.row import (
    BUCKET,
    MASS,
    MOMENT,
    MU_AT,
    PEAK,
    READINGS,
    SLICE,
    Row,
    Vocabulary,
    weigh,
)
from kilnlm_compile.kernels.state import details_at
from kilnlm_compile.kernels.vectors import (
    HUGE,
    LOG2_E,
    Expr,
    all_of,
    any_of,
    bitcast,
    convert,
    greatest,
    join,
    least,
    select,
    splat,
    split_index,
)


@dataclass(frozen=True)
class Survey:
    """Applies the bias, the penalties and the mask, and notes the highest logits of each bucket.

    The logits stay as they are: a row that changes is written to `edited`. This kernel also reads all that the sampler
    needs of the last step's results, so the next one is free to overwrite them.
    """

    vocabulary: Vocabulary
    name = "survey"

    @property
    def grid(self) -> tuple[int, int]:
        return READINGS * self.vocabulary.slices, 1

    def emit(self, k: Builder) -> None:
        reading, part = map(k.let, split_index(k.group, self.vocabulary.slices))
        row = Row(k, self.vocabulary, reading, editing=True)
        token = k.let(row.state.token(row.integer(plan.OUTPUT_TOKEN), plan.TOKEN_ID))
        with k.when(all_of(k.group == 0, row.mirostat > 0)), k.leader():
            latest = k.buffer(plan.SAMPLED, "int32")[details_at(greatest(-1 - token, 0)) + plan.DETAIL_MU]
            row.notes[row.notes_at + MU_AT] = select(token < 0, latest, row.integer(plan.OUTPUT_MU))
        with k.when(row.adjusted):
            _adjust(k, row, part, row.state.token_id(row.integer(plan.OUTPUT_TOKEN)))
        with k.when(row.wanted):
            _survey(k, row, part)


def _adjust(k: Builder, row: Row, part: Expr, own_token: Expr) -> None:
    """Copies a slice, then rewrites the tokens that have a bias or a penalty."""
    first = k.let(part * (SLICE // k.lanes))
    with k.spread(least(row.vectors - first, SLICE // k.lanes)) as index:
        # LLVM would turn a plain copy into a call to `memcpy`.
        row.copy.store((row.start + first + index) * k.lanes, greatest(row.raw_logits(first + index), -HUGE))
    own_use = k.let(row.integer(plan.OUTPUT_OWN_USE))

    def rewrite(token: Expr, bias: Expr, uses: Expr) -> None:
        with k.when(all_of(token // SLICE == part, token < row.size)):
            uses = k.let(select(all_of(token == own_token, own_use > 0), greatest(uses, 0) + own_use - 1, uses))
            logit, repetition = k.let(row.raw_logit(token) + bias), row.number(plan.OUTPUT_REPETITION_PENALTY)
            repeated = select(uses < 0, logit, select(logit > 0.0, logit / repetition, logit * repetition))
            frequency = convert("float32", uses) * row.number(plan.OUTPUT_FREQUENCY_PENALTY)
            penalty = select(uses > 0, frequency + row.number(plan.OUTPUT_PRESENCE_PENALTY), 0.0)
            row.copy[row.start * k.lanes + token] = repeated - penalty

    k.synchronize()
    # The host may not know this token yet. If it has an entry too, that one is written later, and counts both.
    with k.leader():
        rewrite(own_token, 0.0, splat(-1, 1))
    k.synchronize()
    with k.spread(row.integer(plan.OUTPUT_ENTRIES)) as index:
        at = k.let(row.integer(plan.OUTPUT_ENTRIES_AT) + index * plan.ENTRY_WORDS)
        token, bias, uses = (row.state.word(at + field) for field in range(plan.ENTRY_WORDS))
        rewrite(k.let(token), bitcast("float32", bias), uses)
    k.synchronize()


def _survey(k: Builder, row: Row, part: Expr) -> None:
    noise, buckets = row.noise(), SLICE // BUCKET // k.lanes
    # The first stage to ask for the weight of the whole row gets it from here, at the temperature that it works at.
    untempered = k.let(any_of(row.raw, row.has_typical, row.has_top_p))
    whole = all_of(row.filtered, tirx.Not(any_of(row.has_top_k, row.has_tail_free)))
    weighed = k.let(any_of(row.raw, all_of(whole, any_of(untempered, row.mirostat == 2))))
    sharpness = k.let(select(untempered, LOG2_E, row.sharpness))

    with k.spread(least(row.buckets - part * buckets, buckets)) as offset:
        bucket, peak = k.let(part * buckets + offset), k.cell(splat(-HUGE, k.lanes))
        with k.loop(row.bucket_vectors) as index:
            vector = row.vector_of(bucket, index)
            ids, read = row.read(vector, row.adjusted)
            logits = k.cell(read)
            with k.when(all_of(row.edited, vector < row.vectors)):
                with k.when(row.masked):
                    word, shift = split_index(vector * k.lanes, 32)
                    bits = splat(k.let(row.state.word(row.integer(plan.OUTPUT_MASK_AT) + word) >> shift), k.lanes)
                    allowed = k.let(bits & join([splat(1 << lane, 1) for lane in range(k.lanes)]))
                    logits.value = select(allowed > 0, logits.value, -HUGE)
                with k.when(row.noisy):
                    logits.value = noise.added_to(ids, logits.value)
                row.copy.store((row.start + vector) * k.lanes, logits.value)
            peak.value = greatest(peak.value, logits.value)
        row.survey[row.measure_at(PEAK, bucket)] = peak.value

        with k.when(weighed):
            mass, moment = k.zeros(k.lanes), k.zeros(k.lanes)
            with k.loop(row.bucket_vectors) as index:
                _, read = row.read(row.vector_of(bucket, index), row.edited)
                weight, drop = weigh(k, read, peak.value, sharpness)
                mass.value += weight
                moment.value += weight * drop
            row.survey[row.measure_at(MASS, bucket)] = mass.value
            row.survey[row.measure_at(MOMENT, bucket)] = moment.value

"""The tokens that the filters have kept so far, and the three passes over them that every stage is made of.

Tokens that tie are kept or dropped together. All stages and passes share one loop, each turn of which scans the
shortlist once. So the kernel holds one scan and few barriers, which keeps it small and quick to compile.
"""

from collections.abc import Iterator, Sequence
from operator import add

from tvm import tirx

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.sampler.row import LOWEST, MASS, MOMENT, PEAK, RANKED_IDS_AT, RANKED_LOGITS_AT, Row, weigh
from kilnlm_compile.kernels.sampler.shortlist import Shortlist
from kilnlm_compile.kernels.vectors import HUGE, LOG2_E, Expr, bitcast, convert, greatest, least, select, splat

Pass = int
NO_PASS, WEIGH, RANK, DRAW, CUT_BY_COUNT, CUT_BY_MASS, CUT_AROUND_CENTRE = range(7)
# Far more than a cut takes. The limit is there for logits that are not numbers.
MAX_TURNS = 200

Stage = Iterator[Pass]
"""Emits a stage's code, and yields wherever a pass is to run. Only cells keep their values across a yield."""


class Kept:
    """Those whose logit is at least `floor`, and within a band around `centre`."""

    def __init__(self, k: Builder, row: Row) -> None:
        self._k, self._row, self._list, self._noise = k, row, Shortlist(k, row), row.noise()
        self.top, self._floor, self._whole = k.cell(self._list.top), k.cell(LOWEST), k.cell(1)
        self.centre, self._band = k.cell(0.0), k.cell(LOWEST)
        self.mass, self.mean, self.ranked, self.token = k.cell(0.0), k.cell(0.0), k.cell(0), k.cell(0)
        # What the pass under way was asked for, and how far it has got.
        self._pass, self._target, self._sharpness, self._turns = k.cell(NO_PASS), k.cell(0.0), k.cell(0.0), k.cell(0)
        self._low, self._high, self._stride, self._last_id = (k.cell(0.0) for _ in range(4))

    def cut(self, kind: Pass, target: Expr) -> Pass:
        """Keep the fewest tokens that add up to `target`, and at least one."""
        self._target.value, self._sharpness.value, self._turns.value = greatest(target, 1e-25), LOG2_E, MAX_TURNS
        return kind

    def rank(self, count: Expr) -> Pass:
        """Put up to that many of the likeliest in order, and count them in `ranked`. `token` is the last."""
        self._turns.value, self.ranked.value = count, 0
        return RANK

    def draw(self) -> Pass:
        """Set `token`. This ranks with noise: one turn finds the top score, and the next one its token."""
        self._turns.value, self.ranked.value = 2, 0
        return DRAW

    def weigh(self, sharpness: Expr = LOG2_E) -> Pass:
        """Set `top`, `mass` (in which the top token counts as 1), and the `mean` logit."""
        self._sharpness.value, self._turns.value = sharpness, 1
        return WEIGH

    def raise_floor(self, floor: Expr) -> None:
        self._floor.value, self._whole.value = greatest(self._floor.value, least(floor, self.top.value)), 0

    def ranked_logit(self, rank: Expr) -> Expr:
        return bitcast("float32", self._row.notes[self._row.notes_at + RANKED_LOGITS_AT + rank])

    def ranked_id(self, rank: Expr) -> Expr:
        return self._row.notes[self._row.notes_at + RANKED_IDS_AT + rank]

    def run(self, stages: Sequence[tuple[Expr, Stage]]) -> None:
        """Run in order those whose condition holds."""
        k, current = self._k, self._pass
        conditions, done, running = [k.let(condition) for condition, _ in stages], k.cell(0), k.cell(1)
        with k.repeat_while(running.value > NO_PASS):
            with k.when(current.value == NO_PASS):
                # The code between two yields is one piece. They run in order, until one asks for a pass.
                piece = 0
                for condition, (_, stage) in zip(conditions, stages, strict=True):
                    asked = None
                    while asked != NO_PASS:
                        piece += 1
                        with k.when(tirx.all(condition, current.value == NO_PASS, done.value < piece)):
                            asked = next(stage, NO_PASS)
                            current.value, done.value = asked, piece
                self._start()
            running.value = k.uniform(current.value)
            with k.when(running.value > NO_PASS):
                self._turn(running.value)
                current.value = select(self._turns.value > 0, current.value, NO_PASS)

    def _start(self) -> None:
        central = self._pass.value == CUT_AROUND_CENTRE
        self._low.value = select(central, LOWEST, self._floor.value)
        self._high.value = select(central, 0.0, select(self._pass.value == DRAW, HUGE, self.top.value))
        self._stride.value, self._last_id.value = self._list.stride, -1.0

    def _turn(self, which: Expr) -> None:
        """Splits the tokens at a pivot, by their keys. A key is a logit, its nearness to the centre, or its score."""
        k, row, low, high = self._k, self._row, self._low.value, self._high.value
        weighing, drawing, central = (k.let(which == kind) for kind in (WEIGH, DRAW, CUT_AROUND_CENTRE))
        ranking, cutting = k.let(tirx.any(which == RANK, drawing)), k.let(which >= CUT_BY_COUNT)
        # A cut goes down in growing strides, so as to list little, and then closes in by halves.
        guess = k.let(greatest((low + high) * 0.5, high - self._stride.value))
        pivot = k.let(select(tirx.all(cutting, guess > low), guess, high))
        sums, moments = k.zeros(k.lanes), k.zeros(k.lanes)
        inside, outside = k.cell(splat(HUGE, k.lanes)), k.cell(splat(-HUGE, k.lanes))

        def keys_of(logits: Expr) -> Expr:
            return k.let(select(central, self._nearness(logits), logits))

        def take_weight(logits: Expr, mass: Expr, moment: Expr) -> None:
            weight, drop = weigh(k, logits, self.top.value, self._sharpness.value)
            sums.value += weight * mass
            moments.value += weight * (moment + drop * mass)

        surveyed = k.let(tirx.all(weighing, self._whole.value == 1))
        with k.when(surveyed), k.spread(row.buckets) as bucket:
            take_weight(*(k.let(row.survey[row.measure_at(measure, bucket)]) for measure in (PEAK, MASS, MOMENT)))
            outside.value = splat(self.top.value, k.lanes)
        with k.when(tirx.Not(surveyed)):
            depth = select(tirx.any(weighing, drawing), LOWEST, select(central, self.centre.value + pivot, pivot))
            self._list.extend(k.let(greatest(depth, self._floor.value)))
            outside.value = keys_of(self._only_kept(self._list.rest.value))
            with self._list.scan() as (ids, listed):
                logits = self._only_kept(listed)
                keys = k.cell(keys_of(logits))
                with k.when(drawing):
                    keys.value = select(logits > LOWEST, self._noise.added_to(ids, logits), -HUGE)
                outside.value = greatest(
                    outside.value, select(keys.value < select(weighing, HUGE, pivot), keys.value, -HUGE)
                )
                with k.when(ranking):
                    places = k.let(select(keys.value == pivot, convert("float32", ids), -1.0))
                    inside.value = least(inside.value, select(places > self._last_id.value, places, HUGE))
                    sums.value += select(places > self._last_id.value, 1.0, 0.0)
                with k.when(tirx.Not(ranking)):
                    counted = k.let(select(keys.value >= select(weighing, LOWEST, pivot), 1.0, 0.0))
                    inside.value = least(inside.value, select(keys.value >= pivot, keys.value, HUGE))
                    take_weight(k.let(select(which == CUT_BY_COUNT, self.top.value, logits)), counted, 0.0)
        parts = (add, sums.value), (add, moments.value), (least, inside.value), (greatest, outside.value)
        total, moment, lowest_inside, highest_outside = k.reduce(*parts)

        self._turns.value -= 1
        with k.when(weighing):
            self._weighed(total, moment, highest_outside)
        with k.when(ranking):
            self._ranked(total, lowest_inside, highest_outside)
        with k.when(cutting):
            self._narrowed(total, lowest_inside, highest_outside, central)

    def _weighed(self, mass: Expr, moment: Expr, top: Expr) -> None:
        self.mean.value = self.top.value + moment / mass
        self.mass.value = mass * self._k.exp2((self.top.value - top) * self._sharpness.value)
        self.top.value = top

    def _ranked(self, ties: Expr, first_id: Expr, next_key: Expr) -> None:
        k, row, level = self._k, self._row, self._high
        self.token.value = convert("int32", least(first_id, row.size - 1.0))
        with k.leader():
            row.notes[row.notes_at + RANKED_LOGITS_AT + self.ranked.value] = bitcast("int32", level.value)
            row.notes[row.notes_at + RANKED_IDS_AT + self.ranked.value] = self.token.value
        k.synchronize()
        self.ranked.value += 1
        level.value, self._last_id.value = select(ties > 1.0, level.value, next_key), select(ties > 1.0, first_id, -1.0)
        self._turns.value = select(level.value > LOWEST, self._turns.value, 0)

    def _narrowed(self, total: Expr, inside: Expr, outside: Expr, central: Expr) -> None:
        low, high, target = self._low, self._high, self._target.value
        low.value = select(total >= target, inside, low.value)
        high.value = select(total > target, high.value, select(total < target, outside, inside))
        self._stride.value *= 1.25
        self._turns.value = select(low.value < high.value, self._turns.value, 0)
        self._band.value = select(central, low.value, self._band.value)
        # The band itself says which tokens stay. Its floor only limits the list, so it keeps clear of rounding.
        self.raise_floor(select(central, self.centre.value + low.value - self._list.stride, low.value))

    def _only_kept(self, logits: Expr) -> Expr:
        banded = select(self._nearness(logits) >= self._band.value, logits, -HUGE)
        return self._k.let(select(logits >= self._floor.value, banded, -HUGE))

    def _nearness(self, logits: Expr) -> Expr:
        distance = self._k.let(logits - self.centre.value)
        return least(distance, 0.0 - distance)

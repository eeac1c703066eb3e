"""The tokens that the filters have kept so far, and the passes over them that every stage is made of.

Tokens that tie are kept or dropped together. All stages and passes share one loop, each turn of which scans the
shortlist once. So the kernel holds one scan and few barriers, which keeps it small and quick to compile.
"""

from collections.abc import Iterator, Sequence
from operator import add
from typing import NamedTuple

from tvm import tirx

from kilnlm_compile.kernels.builder import Builder, Cell
from kilnlm_compile.kernels.sampler.row import LOWEST, MASS, MOMENT, PEAK, RANKED_IDS_AT, RANKED_LOGITS_AT, Row, weigh
from kilnlm_compile.kernels.sampler.shortlist import Shortlist
from kilnlm_compile.kernels.vectors import (
    HUGE,
    LOG2_E,
    Expr,
    all_of,
    any_of,
    bitcast,
    clamp,
    convert,
    greatest,
    least,
    select,
    splat,
)

Pass = int
# The passes from `RANK` on look only as far down as a pivot.
NO_PASS, WEIGH, SCORE, CHOOSE, RANK, CUT_BY_COUNT, CUT_BY_MASS, CUT_AROUND_CENTRE = range(8)
# Far more than a cut takes. The limit is there for logits that are not numbers.
MAX_TURNS = 200

Stage = Iterator[Pass]
"""Emits a stage's code, and yields wherever a pass is to run. Only cells keep their values across a yield."""


class _Found(NamedTuple):
    """What a turn adds up in each lane. A pivot splits tokens by their keys: logits, or nearness to the centre."""

    sum: Cell
    """The weight of the keys from the pivot up. In ranking, how many tie at the pivot."""
    moment: Cell
    least: Cell
    """The lowest key from the pivot up. In ranking and drawing, the lowest id."""
    greatest: Cell
    """The highest key below the pivot, or with no pivot the highest of all."""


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
        self._leaders = k.cell(splat(HUGE, k.lanes))

    def cut(self, kind: Pass, target: Expr) -> Pass:
        """Keep the fewest tokens that add up to `target`, and at least one."""
        self._target.value, self._sharpness.value, self._turns.value = greatest(target, 1e-25), LOG2_E, MAX_TURNS
        return kind

    def rank(self, count: Expr) -> Pass:
        """Put up to that many of the likeliest in order, and count them in `ranked`. `token` is the last."""
        self._turns.value, self.ranked.value = count, 0
        return RANK

    def draw(self) -> Pass:
        """Set `token`. One turn finds the top score, and the next the lowest id that has it."""
        self._turns.value = 2
        return SCORE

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
                        with k.when(all_of(condition, current.value == NO_PASS, done.value < piece)):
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
        self._high.value = select(central, 0.0, self.top.value)
        self._stride.value, self._last_id.value = self._list.stride, -1.0
        self._list.restore()

    def _turn(self, which: Expr) -> None:
        k, row, low, high = self._k, self._row, self._low.value, self._high.value
        # A cut goes down in growing strides, so as to list little, and then closes in by halves.
        guess = k.let(greatest((low + high) * 0.5, high - self._stride.value))
        pivot = k.let(select(all_of(which >= CUT_BY_COUNT, guess > low), guess, high))
        found = _Found(k.zeros(k.lanes), k.zeros(k.lanes), k.cell(self._leaders.value), k.cell(splat(-HUGE, k.lanes)))

        surveyed = k.let(all_of(which == WEIGH, self._whole.value == 1))
        with k.when(surveyed), k.spread(row.buckets) as bucket:
            measures = (k.let(row.survey[row.measure_at(measure, bucket)]) for measure in (PEAK, MASS, MOMENT))
            self._add_weight(found, *measures)
            found.greatest.value = splat(self.top.value, k.lanes)
        with k.when(all_of(tirx.Not(surveyed), which != CHOOSE)):
            self._scan(which, pivot, found)
        total, moment, lowest, highest = k.reduce(
            *zip((add, add, least, greatest), (c.value for c in found), strict=True)
        )

        self._turns.value -= 1
        with k.when(which == WEIGH):
            self._weighed(total, moment, highest)
        with k.when(which == SCORE):
            self._leaders.value = select(found.greatest.value < highest, HUGE, found.least.value)
            self._pass.value = CHOOSE
        self.token.value = convert("int32", clamp(lowest, 0.0, row.size - 1.0))
        with k.when(which == RANK):
            self._ranked(total, lowest, highest)
        with k.when(which >= CUT_BY_COUNT):
            self._narrowed(total, lowest, highest, which == CUT_AROUND_CENTRE)

    def _scan(self, which: Expr, pivot: Expr, found: _Found) -> None:
        k, listed = self._k, self._list
        central, partial = k.let(which == CUT_AROUND_CENTRE), k.let(which >= RANK)
        depth = select(central, self.centre.value + pivot - listed.stride * 0.125, select(partial, pivot, LOWEST))
        listed.extend(k.let(greatest(depth, self._floor.value)), select(partial, listed.stride * 0.5, 0.0))

        def keys_of(logits: Expr) -> Expr:
            return k.let(select(central, self._nearness(logits), logits))

        found.sum.value, found.greatest.value = listed.set_aside.value, keys_of(self._only_kept(listed.rest.value))
        with listed.scan() as (ids, read, trim):
            logits = self._only_kept(read)
            keys = keys_of(logits)
            with k.when(which == SCORE):
                scores = k.let(self._noise.added_to(ids, logits))
                rival = k.let(select(scores < found.greatest.value, HUGE, convert("float32", ids)))
                found.least.value = select(scores > found.greatest.value, rival, least(rival, found.least.value))
                found.greatest.value = greatest(found.greatest.value, scores)
            with k.when(which != SCORE):
                below = select(keys < select(partial, pivot, HUGE), keys, -HUGE)
                found.greatest.value = greatest(found.greatest.value, below)
            with k.when(which == RANK):
                places = k.let(select(keys == pivot, convert("float32", ids), -1.0))
                found.least.value = least(found.least.value, select(places > self._last_id.value, places, HUGE))
                found.sum.value += select(places > self._last_id.value, 1.0, 0.0)
            with k.when(any_of(which == WEIGH, which >= CUT_BY_COUNT)):
                counted = k.let(select(keys >= select(partial, pivot, LOWEST), 1.0, 0.0))
                weights = self._add_weight(found, k.let(select(which == CUT_BY_COUNT, self.top.value, logits)), counted)
                found.least.value = least(found.least.value, select(keys >= pivot, keys, HUGE))
                # A vector with no key in the range that is still open adds the same to every later turn of a cut.
                with k.when(all_of(partial, listed.is_long)):
                    undecided = k.across_lanes(greatest, select(keys > self._high.value, -HUGE, keys))
                    trim(k.let(undecided < self._low.value), weights)

    def _add_weight(self, found: _Found, logits: Expr, mass: Expr, moment: Expr = 0.0) -> Expr:
        weight, drop = weigh(self._k, logits, self.top.value, self._sharpness.value)
        found.sum.value += (added := self._k.let(weight * mass))
        found.moment.value += weight * moment + added * drop
        return added

    def _weighed(self, mass: Expr, moment: Expr, top: Expr) -> None:
        self.mean.value = self.top.value + moment / mass
        self.mass.value = mass * self._k.exp2((self.top.value - top) * self._sharpness.value)
        self.top.value = top

    def _ranked(self, ties: Expr, first_id: Expr, next_key: Expr) -> None:
        k, row, level = self._k, self._row, self._high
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
        self._stride.value *= 1.1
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

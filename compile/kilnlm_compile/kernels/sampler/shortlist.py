"""The vectors of a row that hold its highest logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.sampler.row import BUCKET, LOWEST, PEAK, SHORTLIST_AT, Row
from kilnlm_compile.kernels.vectors import HUGE, Expr, bitcast, clamp, convert, greatest, least, select, splat

# Below this many entries, making a list again costs more than trimming it saves.
LONG_LIST = 64


class Shortlist:
    """It grows on demand, if need be to the whole row, so whatever is worked out over it is exact.

    Each thread lists its own buckets, so none waits for another. An entry is a bucket's number, and a bit for each of
    its vectors.
    """

    def __init__(self, k: Builder, row: Row) -> None:
        self._k, self._row = k, row
        highest, lowest = k.cell(splat(-HUGE, k.lanes)), k.cell(splat(HUGE, k.lanes))
        with k.spread(row.buckets) as bucket:
            peak = k.let(row.survey[row.measure_at(PEAK, bucket)])
            highest.value = greatest(highest.value, peak)
            lowest.value = least(lowest.value, select(peak > LOWEST, peak, HUGE))
        self.top, bottom = k.reduce((greatest, highest.value), (least, lowest.value))
        self.stride = k.let(clamp((self.top - bottom) * 0.1, 0.05, 1.5))
        """A fall in the logits that takes in a few times as many tokens."""
        self._count, self._reach, self._trimmed = k.cell(0), k.cell(HUGE), k.cell(0)
        self.is_long = self._count.value > max(LONG_LIST // k.threads, 1)
        self.rest = k.cell(splat(-HUGE, k.lanes))
        """The highest logits that lie too low to be listed."""
        self.set_aside = k.zeros(k.lanes)
        """The weight of the vectors that have been trimmed off."""

    def extend(self, floor: Expr, spare: Expr) -> None:
        """List every token down to `floor`. Going `spare` further may save later calls their work."""
        k, row, rest = self._k, self._row, self.rest
        with k.when(floor < self._reach.value):
            self._reach.value, self._count.value, self._trimmed.value = floor - spare, 0, 0
            rest.value, self.set_aside.value = splat(-HUGE, k.lanes), splat(0.0, k.lanes)

            def reaches(logits: Expr) -> Expr:
                listed = k.let(k.across_lanes(greatest, logits) >= self._reach.value)
                rest.value = select(listed, rest.value, greatest(rest.value, logits))
                return listed

            with k.spread(row.buckets) as bucket, k.when(reaches(k.let(row.survey[row.measure_at(PEAK, bucket)]))):
                entry = k.cell(bucket * 2**BUCKET)
                with k.loop(row.bucket_vectors) as index:
                    _, logits = row.read(row.vector_of(bucket, index), row.edited)
                    entry.value += select(reaches(logits), splat(1, 1) << index, 0)
                row.notes[self._entry_at(self._count.value)] = entry.value
                self._count.value += 1

    def restore(self) -> None:
        """The next `extend` brings back what was trimmed off."""
        self._reach.value = select(self._trimmed.value > 0, HUGE, self._reach.value)

    @contextmanager
    def scan(self) -> Iterator[tuple[Expr, Expr, Callable[[Expr, Expr], None]]]:
        """Ids and logits, a vector at a time. The call trims that vector off if told to, and sets its weight aside."""
        k, row = self._k, self._row
        with k.loop(self._count.value) as index:
            entry = k.cell(row.notes[self._entry_at(index)])
            bucket, bits = k.let(entry.value // 2**BUCKET), k.cell(entry.value % 2**BUCKET)
            with k.repeat_while(bits.value > 0):
                # The exponent of a float is the place of its highest bit.
                place = k.let((bitcast("int32", k.let(convert("float32", bits.value))) >> 23) - 127)
                bit = k.let(splat(1, 1) << place)
                bits.value -= bit

                def trim(condition: Expr, weights: Expr) -> None:
                    entry.value -= select(condition, bit, 0)
                    self.set_aside.value += select(condition, weights, 0.0)
                    self._trimmed.value = 1

                yield *row.read(row.vector_of(bucket, place), row.edited), trim
            row.notes[self._entry_at(index)] = entry.value

    def _entry_at(self, index: Expr) -> Expr:
        return self._row.notes_at + SHORTLIST_AT + index * self._k.threads + self._k.thread

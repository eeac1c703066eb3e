"""Online-softmax attention over the paged cache: one kernel for single tokens, one for blocks of them."""

from dataclasses import dataclass
from functools import reduce

from kilnlm_compile.kernels.attention import Merge, chunk_range, each_sequence, score_of, to_common_top, visible_keys
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.cache import CacheReader, scaled
from kilnlm_compile.kernels.state import PAGE, Heads, State
from kilnlm_compile.kernels.vectors import (
    HUGE,
    greatest,
    join,
    lane,
    least,
    splat,
    split_index,
    total,
)


@dataclass(frozen=True)
class DecodeAttention:
    """A workgroup takes one token, `together` query heads of one KV head, and one of `splits` parts of the context.

    Each round, every thread scores one key. Then threads become lanes over keys by slices of eight dimensions, and
    each keeps a softmax of its own, so that nothing is reduced across the workgroup until the end.
    """

    heads: Heads
    threads: int
    together: int = 1
    splits: int = 1
    name = "attention"

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.queries // self.together * self.splits, 1

    def emit(self, k: GpuBuilder) -> None:
        heads, state, members = self.heads, State(k), range(self.together)
        cache, queries = CacheReader(k, heads, 8), k.buffer("queries", "float32x4")
        slices, vectors = heads.dim // 8, heads.dim // 4
        # The largest power of two that leaves a thread for each slice of each lane.
        key_lanes = min(1 << (self.threads // slices).bit_length() - 1, PAGE)
        team, split = map(k.let, split_index(k.group, self.splits))
        first_head = k.let(team * self.together)
        kv_head = k.let(split_index(first_head, heads.group)[0])
        key_lane, part = map(k.let, split_index(k.thread, slices))
        table, length = k.let(state.page_table(k.block)), k.let(state.position(k.block) + 1)
        query_at = k.let((k.block * heads.queries + first_head) * vectors)
        last_page = k.let((length - 1) // PAGE)

        scores = k.shared("float32", self.together * self.threads)
        tops, weights = [k.cell(-HUGE) for _ in members], [k.zeros(1) for _ in members]
        sums = [(k.zeros(4), k.zeros(4)) for _ in members]

        with k.loop(*chunk_range(k, heads, length, self.threads, split=split, splits=self.splits)) as chunk:
            first_key = k.let(chunk * self.threads)
            key = k.let(first_key + k.thread)
            page = state.page(heads, table, least(key // PAGE, last_page))
            keys_at = k.let(heads.keys_at(page, kv_head, 8) + key % PAGE)
            dots = [k.zeros(4) for _ in members]
            for index, words in enumerate([cache.load(keys_at + index * PAGE) for index in range(slices)]):
                for half in (0, 1):
                    values = cache.floats(words, half)
                    for member, dot in enumerate(dots):
                        dot.value += values * queries[query_at + (member * vectors + 2 * index + half)]
            key_scale = cache.key_scale(page, kv_head, key % PAGE)
            for member, dot in enumerate(dots):
                score = scaled(k.dot(dot.value, splat(1.0, 4)), key_scale)
                scores[member * self.threads + k.thread] = score_of(k, heads, score, key, length)
            k.barrier()

            with k.when(key_lanes * slices == self.threads or key_lane < key_lanes):
                offsets = range(0, self.threads, key_lanes)
                indices = (least(first_key // PAGE + index, last_page) for index in range(self.threads // PAGE))
                pages = [state.page(heads, table, index) for index in indices]
                starts = [k.let(heads.values_at(page, kv_head, 8)) for page in pages]
                rows = [cache.load(starts[at // PAGE] + at % PAGE * slices + k.thread) for at in offsets]
                scales = [cache.value_scale(pages[at // PAGE], kv_head, at % PAGE + key_lane) for at in offsets]
                shares = []
                for member in members:
                    mine = [k.let(scores[member * self.threads + offset + key_lane]) for offset in offsets]
                    top = k.let(reduce(greatest, mine, tops[member].value))
                    fade = k.let(k.exp2(tops[member].value - top))
                    shares.append([k.let(k.exp2(score - top)) for score in mine])
                    tops[member].value = top
                    weights[member].value = weights[member].value * fade + total(shares[-1])
                    for cell in sums[member]:
                        cell.value *= fade
                for index, words in enumerate(rows):
                    for half in (0, 1):
                        values = cache.floats(words, half)
                        for member in members:
                            sums[member][half].value += values * scaled(shares[member][index], scales[index])
            k.barrier()

        # Bring the lanes to a common top, then add them up: a thread for each four dimensions.
        lane_sums, summaries = k.shared("float32x4", key_lanes * vectors), k.shared("float32x2", key_lanes)
        for member in members:
            if member:
                k.barrier()
            with k.when(key_lane < key_lanes):
                for half in (0, 1):
                    lane_sums[k.thread * 2 + half] = sums[member][half].value
                with k.when(part == 0):
                    summaries[key_lane] = join([tops[member].value, weights[member].value])
            k.barrier()
            with k.when(k.thread < vectors):
                pairs = [k.let(summaries[index]) for index in range(key_lanes)]
                top, fades, weight = to_common_top(k, pairs)
                weight = k.let(weight)
                value = total(lane_sums[index * vectors + k.thread] * fade for index, fade in enumerate(fades))
                out = k.buffer("out", "float32x4")
                if self.splits == 1:
                    out[query_at + member * vectors + k.thread] = value / weight
                else:
                    record = k.let(Merge(heads, self.splits).record_at(k.block, first_head + member, split, 4))
                    out[record + k.thread] = value
                    with k.leader():
                        out[record + vectors] = join([top, weight, weight, weight])


@dataclass(frozen=True)
class PrefillAttention:
    """A workgroup takes one head and a block of tokens, and walks the keys 64 at a time.

    A thread keeps four tokens as the lanes of its vectors. It scores them against four keys, and then, once the
    weights have met in shared memory, sums its own dimensions of the values.
    """

    heads: Heads
    tokens: int = 16
    name = "block_attention"

    KEYS = 64
    LANES = 16

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.queries, self.tokens

    @property
    def threads(self) -> int:
        return self.tokens // 4 * self.LANES

    def emit(self, k: GpuBuilder) -> None:
        heads, state, keys, lanes = self.heads, State(k), self.KEYS, self.LANES
        cache, queries = CacheReader(k, heads, 4), k.buffer("queries", "float32x4")
        vectors, quads = heads.dim // 4, self.tokens // 4
        quad, my_lane = map(k.let, split_index(k.thread, lanes))
        kv_head = k.let(split_index(k.group, heads.group)[0])
        first = k.let(k.block * self.tokens)
        end = k.let(least(first + self.tokens, state.rows("layers")))
        tokens = [k.let(least(first + quad * 4 + index, end - 1)) for index in range(4)]
        rows = [k.let((token * heads.queries + k.group) * vectors) for token in tokens]
        my_vectors = [k.let(least(start + my_lane, vectors - 1)) for start in range(0, vectors, lanes)]

        shares, lane_values = k.shared("float32x4", quads * keys), k.shared("float32x4", self.threads)
        top, weight = k.cell(splat(-HUGE, 4)), k.zeros(4)
        sums = [[k.zeros(4) for _ in tokens] for _ in my_vectors]

        with each_sequence(k, state, first, end) as (table, length):
            visible = k.let(join([visible_keys(state, token, table) for token in tokens]))
            with k.loop(*chunk_range(k, heads, length, keys, tokens=self.tokens)) as chunk:
                indices = (least(chunk * (keys // PAGE) + index, (length - 1) // PAGE) for index in range(keys // PAGE))
                pages = [k.let(state.page(heads, table, index)) for index in indices]
                offsets = range(0, keys, lanes)
                starts = [
                    k.let(heads.keys_at(pages[at // PAGE], kv_head, 4) + (at % PAGE + my_lane) * 2) for at in offsets
                ]
                dots = [k.zeros(4) for _ in offsets]
                with k.loop(heads.dim // 8) as part:
                    for half in (0, 1):
                        mine = [k.let(queries[row + part * 2 + half]) for row in rows]
                        columns = [k.let(join([lane(query, dim) for query in mine])) for dim in range(4)]
                        for start, dot in zip(starts, dots, strict=True):
                            key = cache.floats(cache.load(start + part * (2 * PAGE) + half))
                            for dim, column in enumerate(columns):
                                dot.value += column * lane(key, dim)
                places = [(pages[at // PAGE], kv_head, at % PAGE + my_lane) for at in offsets]
                products = [scaled(dot.value, cache.key_scale(*at)) for dot, at in zip(dots, places, strict=True)]
                scores = [
                    k.let(score_of(k, heads, product, chunk * keys + offset + my_lane, visible))
                    for offset, product in zip(offsets, products, strict=True)
                ]
                lane_values[k.thread] = reduce(greatest, scores)
                k.barrier()

                new_top = k.let(reduce(greatest, (lane_values[quad * lanes + at] for at in range(lanes)), top.value))
                fade = k.let(k.exp2(top.value - new_top))
                top.value = new_top
                weight.value *= fade
                for offset, score, place in zip(offsets, scores, places, strict=True):
                    share = k.let(k.exp2(score - new_top))
                    weight.value += share
                    shares[quad * keys + offset + my_lane] = scaled(share, cache.value_scale(*place))
                for cells in sums:
                    for index, cell in enumerate(cells):
                        cell.value *= lane(fade, index)
                k.barrier()

                for index, page in enumerate(pages):
                    values_at = k.let(heads.values_at(page, kv_head, 4))
                    with k.loop(PAGE // 8) as run:
                        for slot in (run * 8 + step for step in range(8)):
                            share = k.let(shares[quad * keys + index * PAGE + slot])
                            for vector, cells in zip(my_vectors, sums, strict=True):
                                values = cache.floats(cache.load(values_at + slot * vectors + vector))
                                for token_index, cell in enumerate(cells):
                                    cell.value += values * lane(share, token_index)

        lane_values[k.thread] = weight.value
        k.barrier()
        scale = k.let(1.0 / total(lane_values[quad * lanes + at] for at in range(lanes)))
        for index, row in enumerate(rows):
            for number, (vector, cells) in enumerate(zip(my_vectors, sums, strict=True)):
                with k.when(first + quad * 4 + index < end), k.when(number * lanes + my_lane < vectors):
                    k.buffer("out", "float32x4")[row + vector] = cells[index].value * lane(scale, index)

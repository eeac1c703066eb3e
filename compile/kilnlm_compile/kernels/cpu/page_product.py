"""Attention's two products with one head's page of the cache, for a band of rows."""

from kilnlm_compile.kernels.cpu.builder import CACHE_LINE, CpuBuilder, Memory
from kilnlm_compile.kernels.state import PAGE
from kilnlm_compile.kernels.vectors import Expr, splat

LINE_HALVES = CACHE_LINE // 2


class PageProduct:
    """Both hold a tile of rows by vectors in registers. Scores have keys in their lanes, outputs have dimensions."""

    def __init__(self, k: CpuBuilder, rows: int, dim: int, page_at: Expr, next_at: Expr, widen: bool) -> None:
        """The page at `next_at` is prefetched. With `widen`, this one becomes floats now, once for many bands."""
        self._k, self._rows, self._dim = k, rows, dim
        self._cache, self._page_at, self._next_at = k.memory("cache", "float16"), page_at, next_at
        self._floats = k.scratch(2 * PAGE * dim) if widen else None
        if self._floats:
            with k.loop(2 * PAGE * dim // LINE_HALVES) as line:
                self._cache.prefetch(next_at + line * LINE_HALVES)
                for at in (line * LINE_HALVES + offset for offset in range(0, LINE_HALVES, k.lanes)):
                    self._floats.store(at, k.from_halves(self._cache.load(page_at + at, k.lanes)))

    def scores(self, queries: Memory, queries_at: Expr, out: Memory) -> None:
        self._multiply(queries, queries_at, self._dim, 0, PAGE, out, 0, None)

    def add_values(self, shares: Memory, out: Memory, out_at: Expr, fades: Memory) -> None:
        self._multiply(shares, 0, PAGE, PAGE * self._dim, self._dim, out, out_at, fades)

    def _multiply(
        self,
        left: Memory,
        left_at: Expr,
        depth: int,
        right_at: int,
        width: int,
        out: Memory,
        out_at: Expr,
        fades: Memory | None,
    ) -> None:
        """`out = out * fades + left @ right`, where `right` is a half of the page."""
        k, lanes, rows = self._k, self._k.lanes, range(self._rows)
        room = min(k.isa.registers * 3 // 4 // self._rows, 8)
        vectors = max(count for count in range(1, room + 1) if width // lanes % count == 0)
        with k.loop(width // (vectors * lanes)) as panel:
            columns = [k.let((panel * vectors + vector) * lanes) for vector in range(vectors)]
            tile = [
                [
                    k.cell(out.load(out_at + row * width + at, lanes) * fades[row]) if fades else k.zeros(lanes)
                    for at in columns
                ]
                for row in rows
            ]
            with k.loop(depth) as step:
                right = self._vectors(k.let(right_at + step * width + columns[0]), vectors)
                for row, cells in enumerate(tile):
                    factor = k.let(splat(left[left_at + row * depth + step], lanes))
                    for cell, vector in zip(cells, right, strict=True):
                        cell.value += vector * factor
            for row, cells in enumerate(tile):
                for column, cell in zip(columns, cells, strict=True):
                    out.store(out_at + row * width + column, cell.value)

    def _vectors(self, at: Expr, count: int) -> list[Expr]:
        k, offsets = self._k, range(0, count * self._k.lanes, self._k.lanes)
        if self._floats:
            return [k.let(self._floats.load(at + offset, k.lanes)) for offset in offsets]
        for offset in range(0, offsets.stop, LINE_HALVES):
            self._cache.prefetch(self._next_at + at + offset)
        return [k.let(k.from_halves(self._cache.load(self._page_at + at + offset, k.lanes))) for offset in offsets]

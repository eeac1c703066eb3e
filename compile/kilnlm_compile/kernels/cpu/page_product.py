"""Attention's two products with one head's page of an f16 cache, for a band of rows."""

from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.cpu.builder import CACHE_LINE, CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.softmax import copy_row
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.kernels.vectors import Expr, splat

LINE_HALVES = CACHE_LINE // 2


class PageProduct:
    """Both hold a tile of rows by vectors in registers. Scores have keys in their lanes, outputs have dimensions."""

    def __init__(self, k: CpuBuilder, heads: Heads, band: int, capacity: int) -> None:
        self._k, self._heads, self._cache = k, heads, k.memory("cache", "float16")
        self._band, self._queries = band, k.scratch(capacity * heads.dim)
        # For many tokens, a page becomes floats once rather than for each band.
        self._floats = k.scratch(2 * PAGE * heads.dim) if capacity >= 2 * heads.group else None

    def load_query(self, row: Expr, queries: Memory, at: Expr) -> None:
        copy_row(self._k, queries, at, self._queries, row * self._heads.dim, self._heads.dim)

    def open(self, page: Expr, next_page: Expr, kv_head: Expr) -> None:
        """The products that follow are with this page, and the next is prefetched meanwhile."""
        k = self._k
        self._page_at, self._next_at = (k.let(self._heads.keys_at(each, kv_head)) for each in (page, next_page))
        if self._floats:
            with k.loop(2 * PAGE * self._heads.dim // LINE_HALVES) as line:
                self._cache.prefetch(self._next_at + line * LINE_HALVES)
                for at in (line * LINE_HALVES + offset for offset in range(0, LINE_HALVES, k.lanes)):
                    self._floats.store(at, k.from_halves(self._cache.load(self._page_at + at, k.lanes)))

    def scores(self, top_row: Expr, out: Memory) -> None:
        dim = self._heads.dim
        self._multiply(self._queries, self._k.let(top_row * dim), dim, 0, PAGE, out, 0, adds=False)

    def add_values(self, shares: Memory, out: Memory, top_row: Expr) -> None:
        dim = self._heads.dim
        self._multiply(shares, 0, PAGE, PAGE * dim, dim, out, self._k.let(top_row * dim), adds=True)

    def _multiply(
        self, left: Memory, left_at: Expr, depth: int, right_at: int, width: int, out: Memory, out_at: Expr, adds: bool
    ) -> None:
        """Stores or adds `left @ right`, where `right` is a half of the page."""
        k, lanes, rows = self._k, self._k.lanes, range(self._band)
        fitting = (count for count in range(1, 9) if _registers(self._band, count) <= k.isa.registers)
        vectors = max(count for count in fitting if width // lanes % count == 0)
        with k.loop(width // (vectors * lanes)) as panel:
            columns = [k.let((panel * vectors + vector) * lanes) for vector in range(vectors)]
            places = [[out_at + row * width + column for column in columns] for row in rows]
            tile = [[k.cell(out.load(at, lanes)) if adds else k.zeros(lanes) for at in row] for row in places]
            with k.loop(depth) as step:
                factors = [splat(left[left_at + row * depth + step], lanes) for row in rows]
                _add_outer_product(
                    k, tile, factors, self._vectors(k.let(right_at + step * width + columns[0]), vectors)
                )
            for cells, row in zip(tile, places, strict=True):
                for cell, at in zip(cells, row, strict=True):
                    out.store(at, cell.value)

    def _vectors(self, at: Expr, count: int) -> list[Expr]:
        k, offsets = self._k, range(0, count * self._k.lanes, self._k.lanes)
        if self._floats:
            return [self._floats.load(at + offset, k.lanes) for offset in offsets]
        for offset in range(0, offsets.stop, LINE_HALVES):
            self._cache.prefetch(self._next_at + at + offset)
        return [k.from_halves(self._cache.load(self._page_at + at + offset, k.lanes)) for offset in offsets]


def _registers(rows: int, vectors: int) -> int:
    """LLVM fetches the next operand before it is done with the last, so two are passing at a time."""
    return rows * vectors + min(rows, vectors) + 2


def _add_outer_product(k: CpuBuilder, tile: list[list[Cell]], rows: list[Expr], columns: list[Expr]) -> None:
    """The shorter side stays in registers while the longer passes through, or the tile would spill."""
    if len(rows) < len(columns):
        tile, rows, columns = [list(cells) for cells in zip(*tile, strict=True)], columns, rows
    held = list(map(k.let, columns))
    for cells, passing in zip(tile, map(k.let, rows), strict=True):
        for cell, value in zip(cells, held, strict=True):
            cell.value += value * passing

"""Reads either kind of cache as floats."""

from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.state import PAGE, Heads
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, join, lane, select, vector_type


def scaled(value: Expr, scale: Expr | None) -> Expr:
    return value if scale is None else value * scale


class CacheReader:
    """Loads, and counts, units of four or eight elements. Only an 8-bit cache has scales, which come apart."""

    def __init__(self, k: GpuBuilder, heads: Heads, unit: int) -> None:
        self._k, self._heads, self._unit = k, heads, unit
        self._words = unit * heads.element_bytes // 4
        self._cache = k.buffer("cache", vector_type("uint32", self._words))

    def load(self, at: Expr) -> Expr:
        return self._k.let(self._cache[at])

    def floats(self, words: Expr, half: int = 0) -> Expr:
        """The first or the second four elements of a unit."""
        k = self._k
        if not self._heads.quantized:
            return k.unpack_four_halves(words, 2 * half)
        word = k.cell(bitcast("int32", words if self._words == 1 else k.let(lane(words, half)))).value
        return k.let(join([convert("float32", word << 24 - 8 * byte >> 24) for byte in range(4)]))

    def key_scale(self, page: Expr, head: Expr, slot: Expr) -> Expr | None:
        return self._scale(page, head, slot)

    def value_scale(self, page: Expr, head: Expr, slot: Expr) -> Expr | None:
        return self._scale(page, head, PAGE + slot)

    def _scale(self, page: Expr, head: Expr, index: Expr) -> Expr | None:
        if not self._heads.quantized:
            return None
        word = self.load(self._heads.scales_at(page, head, self._unit) + index // self._words)
        if self._words == 2:
            word = self._k.let(select(index % 2 == 0, lane(word, 0), lane(word, 1)))
        return self._k.let(bitcast("float32", word))

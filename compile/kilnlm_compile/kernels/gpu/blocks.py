"""Reads weight blocks four rows at a time: one 16-byte load holds the same word of a quad of rows."""

from kilnlm_compile.formats import TILE, padded
from kilnlm_compile.kernels.codes import words_of_chunk
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.vectors import Expr, least, pick, select

QUADS = TILE // 4


class Blocks:
    def __init__(self, k: GpuBuilder, op: Linear) -> None:
        self._k, self._op = k, op
        self._vectors = k.buffer("weights", "uint32x4")

    def at(self, tile: Expr, group: Expr) -> Expr:
        return self._k.let((tile * self._op.input.groups + group) * (self._op.format.block_words // 4))

    def clamp_tile(self, tile: Expr) -> Expr:
        return self._k.let(least(tile, padded(self._op.rows) // TILE - 1))

    def word(self, block: Expr, quad: Expr, index: Expr) -> Expr:
        return self._vectors[block + quad + index * QUADS]

    def chunk_words(self, block: Expr, quad: Expr, chunk: Expr) -> list[Expr]:
        return [self.word(block, quad, index) for index in words_of_chunk(self._op.format, chunk)]

    def scale_words(self, block: Expr, quad: Expr) -> Expr:
        """The load that holds a quad's scales, for `scales` to unpack."""
        return self._vectors[block + self._op.format.scales_at // 4 + quad // 2]

    def scales(self, words: Expr, quad: Expr) -> Expr:
        k = self._k
        words = k.let(words)
        return k.unpack_four_halves(k.let(select(quad % 2 == 0, pick(words, (0, 1)), pick(words, (2, 3)))))

"""The tiled matrix product of prefill in int8, for GPUs that multiply four bytes in one instruction."""

from collections.abc import Sequence
from dataclasses import dataclass

from kilnlm_compile.formats import CHUNKS
from kilnlm_compile.kernels.codes import chunk_codes
from kilnlm_compile.kernels.gpu.blocks import QUADS
from kilnlm_compile.kernels.gpu.builder import GpuBuilder
from kilnlm_compile.kernels.gpu.matmul import MatMul, Staging, Sums
from kilnlm_compile.kernels.gpu.packed import EVERY_BYTE, dot_rows, round_to_bytes
from kilnlm_compile.kernels.gpu.registers import peak
from kilnlm_compile.kernels.gpu.transform import Transform
from kilnlm_compile.kernels.vectors import Expr, bitcast, join, lane, splat, unsigned

# A group of the input is two vectors of bytes, and one that holds the value of their step.
GROUP_VECTORS = 3


@dataclass(frozen=True)
class Pack(Transform):
    """Transforms the input and rounds it to int8."""

    name = "pack"

    def words(self, tokens: int) -> int:
        return tokens * self.input.groups * GROUP_VECTORS * 4

    def _store(self, k: GpuBuilder, group: Expr, values: Sequence[Expr]) -> None:
        words, step = round_to_bytes(k, values, peak(k, values))
        for index, vector in enumerate([join(words[:4]), join(words[4:]), splat(bitcast("uint32", step), 4)]):
            k.buffer("out", "uint32x4")[group * GROUP_VECTORS + index] = vector


@dataclass(frozen=True)
class PackedMatMul(MatMul):
    """Takes its input from `Pack`. Each group is summed in integers and then scaled."""

    def _staging(self, k: GpuBuilder, first_token: Expr, count: Expr) -> Staging:
        return _PackedStaging(k, self, first_token, count, "uint32x4", GROUP_VECTORS)


class _PackedStaging(Staging):
    def _allocate(self) -> None:
        k, quads = self._k, self._quads
        self._weights, self._scales = k.shared("uint32x4", CHUNKS * quads), k.shared("float32x4", quads)
        self._inputs = k.shared("uint32x4", self._tile.tokens * GROUP_VECTORS)

    def _publish_weights(self, chunk: Expr, quad: Expr, words: Sequence[Expr]) -> None:
        k, format = self._k, self._tile.op.format
        # Moves each code's zero to 128, with no carry between bytes. Flipping the top bit then makes it signed.
        moved = chunk_codes(format, words[:-1], chunk) + unsigned(EVERY_BYTE * (128 - format.zero))
        self._weights[chunk * self._quads + quad] = moved ^ unsigned(EVERY_BYTE * 128)
        with k.when(chunk == 0):
            self._scales[quad] = self._blocks.scales(words[-1], quad % QUADS)

    def multiply(self, sums: Sums, quads: Sequence[Expr], tokens: Sequence[Expr]) -> None:
        k = self._k
        codes = [[k.let(self._weights[chunk * self._quads + quad]) for chunk in range(CHUNKS)] for quad in quads]
        scales = [k.let(self._scales[quad]) for quad in quads]
        for cells, token in zip(sums, tokens, strict=True):
            *vectors, step = (k.let(self._inputs[token * GROUP_VECTORS + at]) for at in range(GROUP_VECTORS))
            words = [lane(vector, at) for vector in vectors for at in range(4)]
            for cell, rows, scale in zip(cells, codes, scales, strict=True):
                cell.value += dot_rows(k, rows, words) * (scale * bitcast("float32", lane(step, 0)))

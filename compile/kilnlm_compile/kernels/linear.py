"""The description of a fused matrix product, and the plain way to read its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from kilnlm.plan import Stage
from kilnlm_compile.formats import F16, GROUP, Q4, Format
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.epilogues import Epilogue
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, join, lane, lanes_of, unsigned


@dataclass(frozen=True)
class Input:
    """The rows of `x` that a product reads, and what is done to them first."""

    columns: int
    stage: Stage = "layers"
    """In the `head` stage, row `i` is the token that output `i` names."""
    norm_eps: float | None = None
    """If set, rows are RMS-normalised and multiplied by the `norm` buffer."""

    @property
    def groups(self) -> int:
        return self.columns // GROUP

    @property
    def is_plain(self) -> bool:
        return self.stage == "layers" and self.norm_eps is None

    def norm_factor(self, squares: Expr) -> Expr:
        return 1.0 / tirx.sqrt(squares * (1 / self.columns) + self.norm_eps)


@dataclass(frozen=True)
class Linear:
    """`epilogue(weights @ input)` over `rows` rows of a matrix. A split matrix has one of these for each part."""

    input: Input
    format: Format
    rows: int
    epilogue: Epilogue


def words_of_chunk(format: Format, chunk: Expr) -> list[Expr]:
    """Which of a row's words in a block hold columns `4 * chunk` to `4 * chunk + 3`."""
    if format == F16:
        return [2 * chunk, 2 * chunk + 1]
    return [chunk % format.row_words]


def read_chunk(k: Builder, format: Format, words: Sequence[Expr], chunk: Expr) -> list[Expr]:
    """Those four columns, unscaled, from the words of one row or from vectors of several rows' words."""
    if format == F16:
        return [column for word in words for column in _halves(k, k.let(word))]
    if format == Q4:
        codes = k.let(words[0] >> convert("uint32", k.let(chunk // 4 * 4)))
        return [convert("float32", (codes >> unsigned(8 * byte)) & unsigned(15)) - 8.0 for byte in range(4)]
    codes = k.let(bitcast("int32", words[0]))
    return [convert("float32", (codes << (24 - 8 * byte)) >> 24) for byte in range(4)]


def _halves(k: Builder, words: Expr) -> list[Expr]:
    """The low halves of each word, then the high ones."""
    each = [words] if lanes_of(words) == 1 else [lane(words, index) for index in range(lanes_of(words))]
    pairs = [k.let(k.unpack_halves(word)) for word in each]
    columns = ([lane(pair, half) for pair in pairs] for half in (0, 1))
    return [column[0] if len(column) == 1 else join(column) for column in columns]

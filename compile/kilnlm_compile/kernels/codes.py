"""The plain way to read stored weights: four columns at a time."""

from collections.abc import Sequence

from kilnlm_compile.formats import F16, Format
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.vectors import Expr, convert, join, lane, lanes_of, splat, unsigned


def words_of_chunk(format: Format, chunk: Expr) -> list[Expr]:
    """Which of a row's words in a block hold columns `4 * chunk` to `4 * chunk + 3`."""
    if format == F16:
        return [2 * chunk, 2 * chunk + 1]
    return [plane.low_bit + chunk % plane.width for plane in format.planes]


def chunk_codes(format: Format, words: Sequence[Expr], chunk: Expr) -> Expr:
    """The stored codes of those columns, one in each byte, from one row's words or from vectors of several rows'."""
    codes = None
    for (width, low_bit), word in zip(format.planes, words, strict=True):
        shift = convert("uint32", splat(chunk // width * width, 1))
        bits = word if width == 8 else (word >> shift & unsigned(0x01010101 * (2**width - 1)))
        codes = bits if codes is None else codes | bits << unsigned(low_bit)
    return codes


def read_chunk(k: Builder, format: Format, words: Sequence[Expr], chunk: Expr) -> list[Expr]:
    """The same four columns as floats, unscaled."""
    if format == F16:
        return [column for word in words for column in _halves(k, k.let(word))]
    codes = k.let(chunk_codes(format, words, chunk))
    return [convert("float32", codes >> unsigned(8 * byte) & unsigned(255)) - float(format.zero) for byte in range(4)]


def _halves(k: Builder, words: Expr) -> list[Expr]:
    """The low halves of each word, then the high ones."""
    each = [words] if lanes_of(words) == 1 else [lane(words, index) for index in range(lanes_of(words))]
    pairs = [k.let(k.unpack_halves(word)) for word in each]
    columns = ([lane(pair, half) for pair in pairs] for half in (0, 1))
    return [column[0] if len(column) == 1 else join(column) for column in columns]

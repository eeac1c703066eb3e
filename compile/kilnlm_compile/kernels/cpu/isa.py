"""The instruction sets, and the one thing that each does its own way: dot products of bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from tvm import tirx

from kilnlm_compile.formats import CHUNKS, GROUP, Q8, Format
from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, join, lanes_of, pick, splat, total

Dot = Callable[[Builder, Format, Sequence[Expr], Sequence[Expr], Expr], Expr]
"""`start + sum(weights[i] . inputs[i])`. Every int32 lane of the operands holds four bytes."""
Operands = tuple[Sequence[Expr], Sequence[Expr], Sequence[Expr]]
"""Weights, inputs, and each word of `Isa.offsets` in every lane."""

MOST_OFFSETS = 2


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str
    lanes: int
    registers: int
    attributes: tuple[str, ...]
    """LLVM's names for the extensions used."""
    features: tuple[str, ...]
    """NumPy's names for them, which the runtime checks before it loads the code."""
    dot: Dot
    unsigned_bytes: bool = False
    """Whether `dot` takes 8-bit codes as they are stored. Otherwise it wants them signed."""
    wide_inputs: bool = False
    """Whether `dot` takes each four inputs as two words of int16: the even columns, then the odd ones."""
    side_by_side: int = 1
    """How many vectors of streaming rows a matrix product hands to `dots` at once."""
    streams_past_cache: bool = False
    """Whether kernels heed the runtime's setting of that name. It pays on Zen with AVX2, and is untried elsewhere."""
    llvm_options: tuple[str, ...] = ()

    def dots(self, k: Builder, format: Format, products: Sequence[Operands]) -> list[Expr]:
        return [self.dot(k, format, weights, inputs, offsets[0]) for weights, inputs, offsets in products]

    def offsets(self, k: Builder, format: Format, inputs: Expr) -> Expr:
        """Words that `dots` starts from, to make up for codes that are stored with an offset."""
        return k.across_lanes(add, inputs) * (0 if self.signs(format) else -format.zero)

    def streaming_tokens(self, format: Format) -> int:
        """How many tokens a matrix product streams its weights past at once. With none, it holds the weights."""
        return 0

    def signs(self, format: Format) -> bool:
        return format == Q8 and not self.unsigned_bytes

    @property
    def input_words(self) -> int:
        """Words that hold a group of inputs."""
        return CHUNKS * (1 + self.wide_inputs)

    def pack_inputs(self, codes: Expr) -> Expr:
        """A group's inputs, from int32 lanes to the words that `dot` takes."""
        if not self.wide_inputs:
            return bitcast("int32", convert("int8", codes))
        order = (first + column for first in range(0, GROUP, 4) for column in (0, 2, 1, 3))
        return bitcast("int32", pick(convert("int16", codes), order))


def intrinsic(dtype: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)


def _accumulating(name: str) -> Dot:
    """For processors with an instruction that does it all."""

    def dot(k: Builder, format: Format, weights: Sequence[Expr], inputs: Sequence[Expr], start: Expr) -> Expr:
        for w, x in zip(weights, inputs, strict=True):
            start = intrinsic(str(start.ty.dtype), name, start, bitcast("int8", w), bitcast("int8", x))
        return start

    return dot


def _run_length(largest_weight: int) -> int:
    return (2**15 - 1) // (127 * largest_weight)


def sum_runs(terms: Sequence[Expr], largest_weight: int) -> list[Expr]:
    """Add as many terms at a time as cannot overflow 16 bits."""
    run = _run_length(largest_weight)
    return [total(terms[first : first + run]) for first in range(0, len(terms), run)]


def _avx2_pairs(w: Expr, x: Expr) -> Expr:
    return intrinsic("int16x16", "x86.avx2.pmadd.ub.sw", bitcast("int8", w), bitcast("int8", x))


def _avx2_widen(sums: Expr) -> Expr:
    return intrinsic("int32x8", "x86.avx2.pmadd.wd", sums, splat(tirx.const(1, "int16"), 16))


def _avx2_signed_dot(k: Builder, format: Format, weights: Sequence[Expr], inputs: Sequence[Expr], start: Expr) -> Expr:
    """Offset bytes would saturate, so 8-bit weights hand their signs to the inputs."""

    def signed(a: Expr, by: Expr) -> Expr:
        return intrinsic("int8x32", "x86.avx2.psign.b", bitcast("int8", a), bitcast("int8", by))

    operands = ((signed(w, w), signed(x, w)) if format == Q8 else (w, x) for w, x in zip(weights, inputs, strict=True))
    return start + total(_avx2_widen(_avx2_pairs(*each)) for each in operands)


def _avx2_runs(format: Format) -> list[list[int]]:
    """The chunks whose products are added in 16 bits. Chunks that share stored words are neighbours."""
    order, run = [0, 4, 2, 6, 1, 5, 3, 7], _run_length(2 * format.zero)
    return [order[first : first + run] for first in range(0, CHUNKS, run)]


class _Avx2(Isa):
    """A 16-bit sum starts from its own offset, so it stays as small as with signed codes, and runs twice as far."""

    def dots(self, k: Builder, format: Format, products: Sequence[Operands]) -> list[Expr]:
        """The products advance together, so the multiplier never waits for a sum."""
        if format == Q8:
            return super().dots(k, format, products)
        runs = []
        for index, chunks in enumerate(_avx2_runs(format)):
            sums = [bitcast("int16", offsets[index]) for _, _, offsets in products]
            for chunk in chunks:
                terms = (_avx2_pairs(weights[chunk], inputs[chunk]) for weights, inputs, _ in products)
                sums = [k.let(each + term) for each, term in zip(sums, terms, strict=True)]
            runs.append([k.let(_avx2_widen(each)) for each in sums])
        return list(map(total, zip(*runs, strict=True)))

    def streaming_tokens(self, format: Format) -> int:
        """Held weights would not fit the registers, and unpacking them again costs no more than reloading them."""
        return 4 if format.bits < 8 else 0

    def offsets(self, k: Builder, format: Format, inputs: Expr) -> Expr:
        if format == Q8:
            return super().offsets(k, format, inputs)
        words = []
        for chunks in _avx2_runs(format):
            own = pick(inputs, (4 * chunk + column for chunk in sorted(chunks) for column in range(4)))
            columns = k.across_lanes(add, own, down_to=4)
            words.append(pick(columns, (0, 2)) + pick(columns, (1, 3)))
        return bitcast("int32", convert("int16", join(words) * -format.zero))


def _widening_dot(k: Builder, format: Format, weights: Sequence[Expr], inputs: Sequence[Expr], start: Expr) -> Expr:
    products = [
        convert("int16", bitcast("int8", w)) * convert("int16", bitcast("int8", x))
        for w, x in zip(weights, inputs, strict=True)
    ]

    def add_neighbours(value: Expr) -> Expr:
        value = k.let(value)
        return total(pick(value, range(first, lanes_of(value), 2)) for first in (0, 1))

    runs = (convert("int32", run) for run in sum_runs(products, min(2**format.bits - 1, 128)))
    return start + add_neighbours(total(map(add_neighbours, runs)))


_AVX2 = ("+avx2", "+fma", "+f16c"), ("AVX2", "FMA3", "F16C")
# LLVM would regroup sums and finish one product before the next, which spills the operands that they share.
_KEEP_ORDER = "-x86-machine-combiner:bool=false", "-misched-regpressure:bool=false"
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

AVX512_VNNI = Isa(
    name="avx512vnni",
    architecture="x86_64",
    lanes=16,
    registers=32,
    attributes=(*_AVX2[0], *(f"+{name}" for name in _AVX512)),
    features=(*_AVX2[1], *(name.upper() for name in _AVX512)),
    dot=_accumulating("x86.avx512.vpdpbusd.512"),
    unsigned_bytes=True,
)
AVX2 = _Avx2(
    "avx2", "x86_64", 8, 16, *_AVX2, _avx2_signed_dot, side_by_side=2, streams_past_cache=True, llvm_options=_KEEP_ORDER
)
NEON_DOT = Isa(
    "neondot", "arm64", 4, 32, ("+neon", "+dotprod"), ("ASIMD", "ASIMDDP"), _accumulating("aarch64.neon.sdot")
)
NEON = Isa("neon", "arm64", 4, 32, ("+neon",), ("ASIMD",), _widening_dot)

ISAS = (AVX512_VNNI, AVX2, NEON_DOT, NEON)
"""Best first."""

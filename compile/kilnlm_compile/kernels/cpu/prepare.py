"""The kernel that turns a product's input into int8, and the records that it writes."""

from dataclasses import dataclass
from operator import add

from kilnlm_compile.formats import CHUNKS, F16, GROUP, Format
from kilnlm_compile.kernels.cpu.builder import CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.isa import MOST_OFFSETS
from kilnlm_compile.kernels.linear import Input, hadamard
from kilnlm_compile.kernels.state import State
from kilnlm_compile.kernels.vectors import HUGE, Expr, bitcast, greatest, least, split_index

# The most tokens in a unit of work.
TOKEN_BLOCK = 32
SCALE_AT, OFFSETS_AT = range(2)
INPUTS_AT = OFFSETS_AT + MOST_OFFSETS


def _record_words(format: Format, input_words: int) -> int:
    """One token's group of prepared input: 32 floats, or a scale, what the codes' offset adds, and 32 integers."""
    return GROUP if format == F16 else INPUTS_AT + input_words


def prepared_words(input: Input, format: Format, tokens: int) -> int:
    """Enough for any instruction set."""
    return -(-tokens // TOKEN_BLOCK) * TOKEN_BLOCK * input.groups * _record_words(format, 2 * CHUNKS)


class Records:
    """They lie in the order that a product reads them: `[run of tokens][group][token]`."""

    def __init__(self, k: CpuBuilder, input: Input, format: Format, single: bool = False) -> None:
        self._k, self._groups, self._run = k, input.groups, k.isa.streaming_tokens(format) or TOKEN_BLOCK
        self.size = _record_words(format, k.isa.input_words)
        self.stride = self.size * (1 if single else k.let(least(State(k).rows(input.stage), self._run)))
        """From one group to the next."""

    def start(self, token: Expr) -> Expr:
        run, within = split_index(token, self._run)
        return self._k.let(run * self._groups * self.stride + within * self.size)


@dataclass(frozen=True)
class Prepare:
    """Gathers, transforms and quantizes rows.

    Each stage has a loop of its own, since one group's stages are too long a chain for the processor to overlap.
    """

    input: Input
    format: Format
    name = "prepare"
    grid = (1, 1)

    def emit(self, k: CpuBuilder) -> None:
        input, out = self.input, k.memory("out", "int32")
        values, inverses = k.scratch(input.columns), k.scratch(input.groups)
        factor = self._transform(k, values)
        records = Records(k, input, self.format)
        first = records.start(k.block)
        if self.format == F16:
            with k.loop(input.groups) as group:
                out.store(first + group * records.stride, bitcast("int32", values.load(group * GROUP, GROUP) * factor))
            return
        with k.loop(input.groups) as group:
            # Floats of one sign order as their bits do, and an integer maximum has no NaN to look out for.
            sizes = bitcast("int32", values.load(group * GROUP, GROUP)) & 0x7FFFFFFF
            peak = bitcast("float32", k.across_lanes(greatest, sizes))
            out[first + group * records.stride + SCALE_AT] = bitcast("int32", peak * (factor / 127.0))
            inverses[group] = 127.0 / greatest(peak, 1e-30)
        with k.loop(input.groups) as group:
            at, codes = (
                k.let(first + group * records.stride),
                k.let(k.round(values.load(group * GROUP, GROUP) * inverses[group])),
            )
            out.store(at + INPUTS_AT, k.isa.pack_inputs(codes))
            out.store(at + OFFSETS_AT, k.isa.offsets(k, self.format, codes))

    def _transform(self, k: CpuBuilder, values: Memory) -> Expr:
        """Stores the row but for the norm's factor, which it returns."""
        input, squares = self.input, k.zeros(GROUP)
        x_at = k.let(State(k).source(input.stage, k.block) * input.columns)
        with k.loop(input.groups) as group:
            value = k.let(k.memory("x", "float32").load(x_at + group * GROUP, GROUP))
            squares.value += value * value
            if input.has_gain:
                value *= k.memory("gain", "float32").load(group * GROUP, GROUP)
            else:
                # Not a plain copy, which LLVM would turn into a call to `memcpy`.
                value = greatest(value, -HUGE)
            values.store(group * GROUP, hadamard(k, [value])[0] if input.rotated else value)
        return 1.0 if input.norm_eps is None else k.let(input.norm_factor(k.across_lanes(add, squares.value)))

"""Builds a kernel as a plain function over a range of its grid.

Kernels call nothing, not even the C library, so that they link for any system with no toolchain.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from tvm import DataType, tirx

from kilnlm.devices.native import MAX_BINDINGS, SCRATCH_BYTES
from kilnlm.errors import KilnError
from kilnlm_compile.kernels.builder import Array, Builder, Template, pointer_variable
from kilnlm_compile.kernels.cpu.isa import Isa
from kilnlm_compile.kernels.vectors import (
    LOG2_E,
    Combine,
    Expr,
    bitcast,
    convert,
    greatest,
    lanes_of,
    polynomial,
    splat,
    split_index,
)

CACHE_LINE = 64
# Localities of a prefetch.
KEEP, NON_TEMPORAL = 3, 0
# Adding this rounds a float to an integer, and leaves the integer in its low bits.
ROUNDER = 1.5 * 2**23
EXP2_TERMS = [math.log(2) ** n / math.factorial(n) for n in range(6)]
# log2((1 + z) / (1 - z)) / z, in z squared.
LOG2_TERMS = [2 * LOG2_E / n for n in (1, 3, 5, 7)]
SQRT_HALF_BITS = 0x3F3504F3


class Memory(Array):
    """An array that can also be read and written at any offset, in vectors of any width."""

    def __init__(self, builder: Builder, buffer: Any, lanes: int = 1, start: int = 0) -> None:
        super().__init__(builder, buffer)
        self._lanes, self._start = lanes, start

    def __getitem__(self, index: Expr) -> Expr:
        return self.load(index * self._lanes, self._lanes)

    def __setitem__(self, index: Expr, value: Expr) -> None:
        self.store(index * self._lanes, value)

    def load(self, offset: Expr, lanes: int) -> Expr:
        return super().__getitem__(self._index(offset, lanes))

    def store(self, offset: Expr, value: Expr) -> None:
        value = splat(value, 1)
        self._store(self._index(offset, lanes_of(value)), value)

    def clear(self, offset: Expr, floats: int) -> None:
        # Negative zero, because LLVM turns a loop that stores plain zeros into a call to `memset`.
        self.store(offset, splat(-0.0, floats))

    def prefetch(self, offset: Expr, locality: int = KEEP) -> None:
        address = tirx.address_of(self.load(offset, 1))
        self._builder.emit(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, locality, 1)))

    def _index(self, offset: Expr, lanes: int) -> Expr:
        return offset + self._start if lanes == 1 else tirx.Ramp(offset + self._start, 1, lanes)


class CpuBuilder(Builder):
    key_run = 1
    slot_run = 4
    memory_type = Memory

    def __init__(self, isa: Isa) -> None:
        super().__init__()
        self.isa, self.lanes = isa, isa.lanes
        self.first_row = tirx.Var("first_row", "int32")
        self._scratch = self._declare("scratch", "float32")
        self._scratch_used = CACHE_LINE // 4

    def function(self, name: str, template: Template, bindings: Sequence[str]) -> Any:
        first, end = tirx.Var("first", "int32"), tirx.Var("end", "int32")
        with self.loop(first, end) as unit:
            self.block, self.group = map(self.let, split_index(unit, template.grid[0]))
            template.emit(self)
        bound = self._parameters(bindings)
        unused = [pointer_variable(f"unused{index}", "int8") for index in range(MAX_BINDINGS - len(bound))]
        return self._function(name, [*bound, *unused, self._pointers["scratch"], self.first_row, first, end])

    def let(self, value: Expr) -> Expr:
        # TVM's LLVM generator expands bindings into each other to analyse them, which takes exponential time.
        return self.cell(tirx.convert(splat(value, 1))).value

    def memory(self, name: str, dtype: str) -> Memory:
        array = self.buffer(name, dtype)
        assert isinstance(array, Memory)
        return array

    def scratch(self, floats: int) -> Memory:
        """Memory of the thread's own. Large stack frames would need a helper on Windows."""
        start = self._scratch_used
        self._scratch_used += -(-floats * 4 // CACHE_LINE) * CACHE_LINE // 4
        if self._scratch_used * 4 > SCRATCH_BYTES:
            raise KilnError("This model's rows, or its groups of query heads, are too large for the CPU's kernels.")
        return self.memory_type(self, self._scratch, start=start)

    def setting(self, index: int) -> Expr:
        """One of the runtime's, which lie at the start of the scratch."""
        return self.let(bitcast("int32", Array(self, self._scratch)[index]))

    def opaque(self, value: int) -> Expr:
        """An int32 that LLVM cannot see to be constant."""
        return self.first_row >> 31 ^ value

    def spread(self, items: int) -> AbstractContextManager[Expr]:
        return self.loop(items)

    def reduce(self, *parts: tuple[Combine, Expr]) -> Sequence[Expr]:
        return [self.across_lanes(combine, value) for combine, value in parts]

    def leader(self) -> AbstractContextManager[None]:
        return self.when(True)

    def round(self, value: Expr) -> Expr:
        """To the nearest int32, for values below 2 ** 22."""
        return bitcast("int32", value + ROUNDER) - bitcast("int32", splat(ROUNDER, lanes_of(value)))

    def wrapping(self, combine: Combine, a: Expr, b: Expr) -> Expr:
        # TVM tells LLVM that no arithmetic overflows. LLVM narrows this back to one instruction.
        return convert("uint32", combine(convert("uint64", a), convert("uint64", b)))

    def exp2(self, value: Expr) -> Expr:
        # The floor keeps products of the result clear of denormals, which are slow.
        value = self.let(greatest(value, -100.0))
        shifted = self.let(value + ROUNDER)
        power = polynomial(self.let(value - (shifted - ROUNDER)), EXP2_TERMS)
        return bitcast("float32", bitcast("int32", power) + (bitcast("int32", shifted) << 23))

    def log2(self, value: Expr) -> Expr:
        bits = self.let(bitcast("int32", value))
        exponent = self.let((bits - SQRT_HALF_BITS) >> 23)
        mantissa = self.let(bitcast("float32", bits - (exponent << 23)))
        z = self.let((mantissa - 1.0) / (mantissa + 1.0))
        return z * polynomial(self.let(z * z), LOG2_TERMS) + convert("float32", exponent)

    def unpack_halves(self, word: Expr) -> Expr:
        return self.from_halves(bitcast("float16", word))

    def store_halves(self, name: str, offset: Expr, value: Expr) -> None:
        self.memory(name, "float16").store(offset, self.to_halves(value))

    def from_halves(self, halves: Expr) -> Expr:
        """Use this and `to_halves` in place of casts, which WebAssembly lacks."""
        return convert("float32", halves)

    def to_halves(self, value: Expr) -> Expr:
        return convert("float16", value)

    def _bind(self, name: str, dtype: str) -> Array:
        element = DataType(dtype)
        return self.memory_type(self, self._declare(name, str(element.with_lanes(1))), element.lanes)

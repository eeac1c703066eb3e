"""WebAssembly as an instruction set: its three ways to multiply bytes, and what stands in for f16."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import tirx
from tvm_ffi import structural_map

from kilnlm_compile.formats import Q4, Q8, Format
from kilnlm_compile.kernels.builder import Builder, Template
from kilnlm_compile.kernels.cpu.builder import KEEP, CpuBuilder, Memory
from kilnlm_compile.kernels.cpu.isa import Dot, Isa, intrinsic, sum_runs
from kilnlm_compile.kernels.vectors import Expr, bitcast, convert, join, lanes_of, pick, select, splat, total, unsigned

RELAXED = "+relaxed-simd"
# From an f16's bias of the exponent to an f32's.
REBIAS = 127 - 15
DROPPED_BITS = 23 - 10


class WasmMemory(Memory):
    def prefetch(self, offset: Expr, locality: int = KEEP) -> None:
        """There is no such instruction."""

    def _index(self, offset: Expr, lanes: int) -> Expr:
        # An address may wrap, so LLVM puts a constant into a load only if what it adds to cannot be negative.
        variable, constant = _split_constant(offset)
        return super()._index((variable & 0x7FFFFFFF) + constant, lanes)


def _split_constant(offset: Expr) -> tuple[Expr, int]:
    if isinstance(offset, int | tirx.IntImm) and int(offset) >= 0:
        return 0, int(offset)
    if isinstance(offset, tirx.Add):
        (a, first), (b, second) = _split_constant(offset.a), _split_constant(offset.b)
        return a + b, first + second
    return offset, 0


class WasmBuilder(CpuBuilder):
    memory_type = WasmMemory

    def function(self, name: str, template: Template, bindings: Sequence[str]) -> Any:
        function = super().function(name, template, bindings)
        return function.with_body(_fused(function.body)) if RELAXED in self.isa.attributes else function

    def from_halves(self, halves: Expr) -> Expr:
        # Widening copies the sign, and the mask clears all of its copies but the top one.
        mask, rebias = (self._held(bits, lanes_of(halves)) for bits in (~0x70000000, REBIAS + 127 << 23))
        bits = convert("int32", bitcast("int16", halves)) << DROPPED_BITS & mask
        return bitcast("float32", bits) * bitcast("float32", rebias)

    def to_halves(self, value: Expr) -> Expr:
        """Rounds to the nearest, and to even, for values that an f16 can hold."""
        bits = self.let(bitcast("int32", value))
        size = self.let(bits & 0x7FFFFFFF)
        half_step = (1 << DROPPED_BITS - 1) - 1 + (size >> DROPPED_BITS & 1)
        normal = (size - (REBIAS << 23) + half_step) >> DROPPED_BITS
        # A float's last bit is worth 2 ** -24 at one half, as a subnormal f16's is.
        subnormal = bitcast("int32", bitcast("float32", size) + 0.5) - bitcast("int32", splat(0.5, 1))
        halves = select(size < (REBIAS + 1) << 23, subnormal, normal) | bits >> 16 & 0x8000
        return bitcast("float16", convert("uint16", halves))

    def _held(self, bits: int, lanes: int) -> Expr:
        """LLVM would build a constant that it can see anew in each round of a loop."""
        return splat(self.opaque(bits), lanes)


def _fused(body: Any) -> Any:
    """With each multiply and add as one instruction, where native code has them so: the bits are then the same.

    LLVM does this by itself only for vectors of four. A last bit matters, since it can change how an input is rounded
    to int8, and every later layer then rounds differently.
    """
    widths = set()

    def fuse(node: Any) -> Expr:
        lanes, dtype = lanes_of(node), str(node.ty.dtype)
        product, other = (node.b, node.a) if isinstance(node.b, tirx.Mul) else (node.a, node.b)
        if lanes == 4 or not dtype.startswith("float32") or not isinstance(product, tirx.Mul):
            return node
        operands = product.a, product.b, other
        if lanes > 4:
            widths.add(lanes)
            return tirx.call_extern(dtype, f"fused{lanes}", *operands)
        padded = (join([each] * (4 // lanes)) for each in operands)
        return pick(intrinsic("float32x4", "wasm.relaxed.madd", *padded), range(lanes))

    body = structural_map(body, (tirx.Add, fuse))
    for lanes in sorted(widths):
        body = tirx.AttrStmt(0, "pragma_import_llvm", _wide_fused(lanes), body)
    return body


def _wide_fused(lanes: int) -> str:
    """LLVM IR, since cutting an operand up in TIR would repeat its whole expression for each part."""
    wide, part, lines, result = f"<{lanes} x float>", "<4 x float>", [], "poison"
    for at in range(0, lanes, 4):
        lines += [f"%{name}{at} = call {part} @llvm.vector.extract({wide} %{name}, i64 {at})" for name in "abc"]
        lines.append(f"%s{at} = call {part} @llvm.wasm.relaxed.madd({part} %a{at}, {part} %b{at}, {part} %c{at})")
        lines.append(f"%r{at} = call {wide} @llvm.vector.insert({wide} {result}, {part} %s{at}, i64 {at})")
        result = f"%r{at}"
    head = f"define {wide} @fused{lanes}({wide} %a, {wide} %b, {wide} %c)"
    return "\n".join([head, "{", *lines, f"ret {wide} {result}", "}"])


def _widen(sums: Expr) -> Expr:
    return intrinsic("int32x4", "wasm.extadd.pairwise.signed", sums)


def _simd_dot(k: Builder, format: Format, weights: Sequence[Expr], inputs: Sequence[Expr], start: Expr) -> Expr:
    """Plain SIMD multiplies nothing narrower than 16 bits."""
    columns = [bitcast("int16", word >> unsigned(shift) & unsigned(0x00FF00FF)) for word in weights for shift in (0, 8)]
    operands = [(w, bitcast("int16", x)) for w, x in zip(columns, inputs, strict=True)]
    if format == Q8:
        return start + total(intrinsic("int32x4", "wasm.dot", w, x) for w, x in operands)
    return start + total(map(_widen, sum_runs([w * x for w, x in operands], 2**format.bits - 1)))


def _relaxed(pairs: bool) -> Dot:
    """A relaxed product is the same on all processors only if one operand has seven bits, so q8 goes by halves."""

    def dot(k: Builder, format: Format, weights: Sequence[Expr], inputs: Sequence[Expr], start: Expr) -> Expr:
        if format == Q8:
            low, high = ([word >> unsigned(shift) & unsigned(0x0F0F0F0F) for word in weights] for shift in (0, 4))
            return dot(k, Q4, low, inputs, start) + (dot(k, Q4, high, inputs, splat(0, 4)) << 4)
        operands = [(bitcast("int8", x), bitcast("int8", w)) for w, x in zip(weights, inputs, strict=True)]
        if pairs:
            products = [intrinsic("int16x8", "wasm.relaxed.dot.i8x16.i7x16.signed", *each) for each in operands]
            return start + total(map(_widen, sum_runs(products, 2 * (2**format.bits - 1))))
        for each in operands:
            start = intrinsic("int32x4", "wasm.relaxed.dot.i8x16.i7x16.add.signed", *each, start)
        return start

    return dot


_SIMD = ("+simd128", "+atomics", "+bulk-memory")
_RELAXED = (*_SIMD, RELAXED)
# What an engine leaves of x86's sixteen.
_REGISTERS = 14

# Strength reduction forgets that addresses do not wrap, which costs an addition for each load.
_isa = partial(Isa, unsigned_bytes=True, llvm_options=("-disable-lsr:bool=1",))

WASM_ISAS = (
    _isa("simd", "wasm32", 4, _REGISTERS, _SIMD, (), _simd_dot, wide_inputs=True),
    # One instruction on arm64, and on x86 with VNNI.
    _isa("relaxed", "wasm32", 4, _REGISTERS, _RELAXED, (), _relaxed(pairs=False)),
    # Any other x86 takes three for that, and one for sums of pairs.
    _isa("relaxed-x86", "wasm32", 4, _REGISTERS, _RELAXED, (), _relaxed(pairs=True)),
)

"""Builds a kernel as one workgroup's code."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tvm import ir, tirx

from kilnlm_compile.kernels.builder import Array, Builder, Template
from kilnlm_compile.kernels.vectors import Combine, Expr, ceil_div, join, lane, splat, unsigned

THREADS = 256
# A reduction takes two stages of this fan-in.
FAN_IN = 16


class GpuBuilder(Builder):
    lanes = 4
    key_run = 8

    def __init__(self, threads: int, first_row: int) -> None:
        super().__init__()
        self.threads = threads
        self.first_row = first_row
        self.group, self.block, self._thread = (tirx.Var(name, "int32") for name in ("group", "block", "thread"))
        self.thread = self.let(self._thread)
        self._stages: tuple[Array, Array] | None = None

    def function(self, name: str, template: Template, bindings: Sequence[str]) -> Any:
        template.emit(self)
        body = tirx.SeqStmt(self._scopes.pop())
        axes = {"threadIdx.x": (self._thread, self.threads), "blockIdx.y": (self.block, 65535)}
        for tag, (variable, extent) in (axes | {"blockIdx.x": (self.group, template.grid[0])}).items():
            axis = tirx.IterVar(ir.Range(extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        self._scopes.append([body])
        return self._function(name, self._parameters(bindings))

    def let(self, value: Expr) -> Expr:
        value = tirx.convert(splat(value, 1))
        # TVM's WGSL generator takes every signed binding for a scalar index.
        return self.cell(value).value if str(value.ty.dtype).startswith("int32x") else super().let(value)

    def shared(self, dtype: str, size: int) -> Array:
        buffer = tirx.decl_buffer((size,), dtype, self._fresh("s"), scope="shared", layout=None)
        self._declarations.append(tirx.AllocBuffer(buffer))
        return Array(self, buffer)

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    @contextmanager
    def spread(self, items: Expr) -> Iterator[Expr]:
        with self.loop(ceil_div(items, self.threads)) as step:
            index = self.let(step * self.threads + self.thread)
            with self.when((isinstance(items, int) and items % self.threads == 0) or index < items):
                yield index

    def synchronize(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", "storageBarrier")))

    def uniform(self, value: Expr) -> Expr:
        # WGSL does not trust what comes out of shared memory to be the same for all, unless it is read in this way.
        slot = self.shared("int32", 1)
        with self.leader():
            slot[0] = value
        # TVM would write an address as C does.
        address = tirx.call_extern("int32", "&", slot[0])
        return self.cell(tirx.call_extern("int32", "workgroupUniformLoad", address)).value

    def reduce(self, *parts: tuple[Combine, Expr]) -> Sequence[Expr]:
        if self._stages is None:
            self._stages = self.shared("float32x4", self.threads), self.shared("float32x4", FAN_IN)
        everyone, finalists = self._stages

        def pack(values: list[Expr]) -> Expr:
            return join(values + [splat(0.0, 1)] * (4 - len(values)))

        def fold(rows: Array, first: Expr, stride: int, count: int) -> Expr:
            result = self.cell(rows[first])
            with self.loop(1, count) as index:
                a, b = self.let(result.value), self.let(rows[first + index * stride])
                result.value = pack([combine(lane(a, at), lane(b, at)) for at, (combine, _) in enumerate(parts)])
            return self.let(result.value)

        everyone[self.thread] = pack([self.across_lanes(combine, value) for combine, value in parts])
        self.barrier()
        with self.when(self.thread < FAN_IN):
            finalists[self.thread] = fold(everyone, self.thread, FAN_IN, self.threads // FAN_IN)
        self.barrier()
        result = fold(finalists, 0, 1, FAN_IN)
        return [self.let(lane(result, at)) for at in range(len(parts))]

    def leader(self) -> AbstractContextManager[None]:
        return self.when(self.thread == 0)

    def wrapping(self, combine: Combine, a: Expr, b: Expr) -> Expr:
        return combine(a, b)

    def exp2(self, value: Expr) -> Expr:
        return tirx.call_pure_extern(value.ty.dtype, "exp2", value)

    def log2(self, value: Expr) -> Expr:
        return tirx.call_pure_extern(value.ty.dtype, "log2", value)

    def dot(self, a: Expr, b: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "dot", a, b)

    def abs(self, value: Expr) -> Expr:
        return tirx.call_pure_extern(value.ty.dtype, "abs", value)

    def pack_bytes(self, value: Expr) -> Expr:
        """Four floats from -1 to 1, as the signed bytes of one word, from -127 to 127."""
        # Not marked pure: TVM would substitute the whole history of an integer into each of its uses.
        return tirx.call_extern("uint32", "pack4x8snorm", value)

    def dot_bytes(self, a: Expr, b: Expr) -> Expr:
        """The dot product of two words' signed bytes."""
        return tirx.call_pure_extern("int32", "dot4I8Packed", a, b)

    def quad_swap(self, value: Expr, bit: int) -> Expr:
        """The value of the thread whose number differs from this one's in `bit`, which is 1 or 2.

        Subgroups of every width are made of quads. WGSL does not promise that a quad is four neighbouring threads,
        so a driver that deals them out otherwise fails the check at load.
        """
        return tirx.call_extern(value.ty.dtype, {1: "quadSwapX", 2: "quadSwapY"}[bit], value)

    def quad_lane(self, value: Expr, index: int) -> Expr:
        """The value of one of the quad's four threads."""
        return tirx.call_extern(value.ty.dtype, "quadBroadcast", value, unsigned(index))

    def unpack_halves(self, word: Expr) -> Expr:
        return tirx.call_pure_extern("float32x2", "unpack2x16float", word)

    def unpack_four_halves(self, words: Expr, first: int = 0) -> Expr:
        """The f16 values in lanes `first` and `first + 1`, as float32x4."""
        return self.let(join([self.let(self.unpack_halves(lane(words, first + offset))) for offset in (0, 1)]))

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        return tirx.call_pure_extern("uint32", "pack2x16float", join([low, high]))

    def store_halves(self, name: str, offset: Expr, value: Expr) -> None:
        value = self.let(value)
        words = [self.pack_halves(lane(value, at), lane(value, at + 1)) for at in (0, 2)]
        self.buffer(name, "uint32x2")[offset // 4] = join(words)

    def _bind(self, name: str, dtype: str) -> Array:
        return Array(self, self._declare(name, dtype))

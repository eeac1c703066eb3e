"""Builds TIR statement by statement, so that a template is ordinary Python that unrolls itself.

Templates state their own loops, threads and registers. No scheduling or simplifying pass runs on the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any, Protocol

from tvm import DataType, ir, tirx

from kilnlm.plan import STATE
from kilnlm_compile.kernels.vectors import Combine, Expr, lanes_of, pick, splat

# TVM's calling convention for a bare function, with no packed arguments and no runtime behind it.
PLAIN_FUNCTION = 2
UNBOUNDED = 2**31 - 1


class Template(Protocol):
    """A kernel with all its parameters chosen. Equal templates are one kernel, which is how layers share them."""

    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> tuple[int, int]:
        """The plan's `groups` and `rows_per_group`."""

    def emit(self, k: Any) -> None: ...


class Array:
    """Flat memory, indexed by element. An element may be a vector."""

    def __init__(self, builder: "Builder", buffer: Any) -> None:
        self._builder = builder
        self.buffer = buffer
        self.written = False

    def __getitem__(self, index: Expr) -> Expr:
        return tirx.BufferLoad(self.buffer, [index])

    def __setitem__(self, index: Expr, value: Expr) -> None:
        self._store(index, value)

    def load(self, offset: Expr, lanes: int) -> Expr:
        """A vector from an array of scalars."""
        return self[tirx.Ramp(offset, 1, lanes)]

    def store(self, offset: Expr, value: Expr) -> None:
        self[tirx.Ramp(offset, 1, lanes_of(value))] = self._builder.let(value)

    def _store(self, index: Expr, value: Expr) -> None:
        self.written = True
        self._builder.emit(tirx.BufferStore(self.buffer, splat(value, 1), [index]))


class Cell:
    """A variable. `value` reads it where it is used: take a snapshot with `Builder.let`."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def value(self) -> Expr:
        return self._array[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._array[0] = value


class Builder(ABC):
    """One kernel under construction. Subclasses supply what differs between a CPU and a GPU."""

    lanes: int
    """Floats in the widest vector."""
    key_run: int
    """Dimensions of one key that are adjacent in a cache page."""
    slot_run = 1
    """Slots whose values are interleaved in a page of an 8-bit cache."""
    group: Expr
    """Which of the grid's `groups` this is."""
    block: Expr
    """Which block of `rows_per_group` rows this is."""
    first_row: Expr
    """Where the bound part of a split matrix starts in the whole."""
    threads = 1
    """Those of one group."""
    thread: Expr = 0

    def __init__(self) -> None:
        self._scopes: list[list[Any]] = [[]]
        self._declarations: list[Any] = []
        self._numbers = count()
        self._pointers: dict[str, Any] = {}
        self.bindings: dict[str, Array] = {}

    def buffer(self, name: str, dtype: str) -> Array:
        """A buffer that the launch binds. Bindings are numbered in order of name."""
        if name not in self.bindings:
            self.bindings[name] = self._bind(name, dtype)
        return self.bindings[name]

    def writes(self) -> list[bool]:
        return [self.bindings[name].written for name in sorted(self.bindings)]

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        value = tirx.convert(splat(value, 1))
        variable = tirx.Var(self._fresh("v"), value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def cell(self, initial: Expr) -> Cell:
        initial = splat(initial, 1)
        buffer = tirx.decl_buffer((1,), initial.ty.dtype, self._fresh("r"), scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        cell = Cell(Array(self, buffer))
        cell.value = initial
        return cell

    def zeros(self, lanes: int) -> Cell:
        return self.cell(splat(0.0, lanes))

    @contextmanager
    def loop(self, start: Expr, stop: Expr | None = None) -> Iterator[Expr]:
        start, stop = (0, start) if stop is None else (start, stop)
        extent = stop - start
        extent = extent if isinstance(extent, int) else self.let(extent)
        # Not "i": WGSL has a type called i32.
        index = tirx.Var(self._fresh("n"), "int32")
        with self._scope(lambda body: tirx.For(index, 0, extent, tirx.ForKind.SERIAL, body)):
            yield index if isinstance(start, int) and start == 0 else self.let(start + index)

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self._scope(lambda body: tirx.While(tirx.convert(condition), body))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        """A Python `True` guards nothing, so a template can drop a check that its shapes make needless."""
        if condition is True:
            return self._scope(lambda body: body)
        return self._scope(lambda body: tirx.IfThenElse(tirx.convert(condition), body, None))

    def accumulate(self, name: str, index: Expr, value: Expr) -> None:
        """Add to an element of a bound buffer that no other thread touches."""
        self.buffer(name, str(value.ty.dtype))[index] += value

    def across_lanes(self, combine: Combine, value: Expr, down_to: int = 1) -> Expr:
        while (lanes := lanes_of(value)) > down_to:
            value = self.let(value)
            value = combine(pick(value, range(lanes // 2)), pick(value, range(lanes // 2, lanes)))
        return self.let(value)

    def synchronize(self) -> None:  # noqa: B027
        """Let the group's threads see what each has written to bound buffers."""

    def uniform(self, value: Expr) -> Expr:
        """An int32 that all of the group's threads agree on, in a form that may end a loop around `reduce`."""
        return value

    @abstractmethod
    def spread(self, items: Expr) -> AbstractContextManager[Expr]:
        """A loop whose items the group's threads share. Its body cannot use `reduce`."""

    @abstractmethod
    def reduce(self, *parts: tuple[Combine, Expr]) -> Sequence[Expr]:
        """Combine up to four float values over their lanes and the group's threads. Every thread gets the results."""

    @abstractmethod
    def leader(self) -> AbstractContextManager[None]:
        """Code for one thread of the group."""

    @abstractmethod
    def wrapping(self, combine: Combine, a: Expr, b: Expr) -> Expr:
        """The sum or product of two uint32 values, modulo 2 ** 32."""

    @abstractmethod
    def exp2(self, value: Expr) -> Expr: ...

    @abstractmethod
    def log2(self, value: Expr) -> Expr: ...

    @abstractmethod
    def unpack_halves(self, word: Expr) -> Expr:
        """The two f16 values in one word, as float32x2."""

    @abstractmethod
    def store_halves(self, name: str, offset: Expr, value: Expr) -> None:
        """Write floats as f16 to a bound buffer, `offset` halves from its start."""

    @abstractmethod
    def _bind(self, name: str, dtype: str) -> Array: ...

    def _declare(self, name: str, dtype: str) -> Any:
        pointer = self._pointers[name] = pointer_variable(f"{name}_", dtype)
        buffer = tirx.decl_buffer((UNBOUNDED,), dtype, name, layout=None)
        self._declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def _parameters(self, bindings: Sequence[str]) -> list[Any]:
        """Every launch binds the state, whether its kernel reads it or not."""
        self.buffer(STATE, "int32")
        assert sorted(self.bindings) == list(bindings), f"the kernel uses {sorted(self.bindings)}, not {bindings}"
        return [self._pointers[name] for name in bindings]

    def _function(self, name: str, parameters: Sequence[Any]) -> Any:
        body = _sequence([*self._declarations, *self._scopes[0]])
        attributes = {"global_symbol": name, "calling_conv": PLAIN_FUNCTION, "tirx.noalias": True}
        return tirx.PrimFunc(list(parameters), body).with_attr(attributes)

    @contextmanager
    def _scope(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.emit(wrap(body))

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"


def pointer_variable(name: str, dtype: str) -> Any:
    return tirx.Var(name, ir.PointerType(ir.PrimType(DataType(dtype)), "global"))


def _sequence(statements: list[Any]) -> Any:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)

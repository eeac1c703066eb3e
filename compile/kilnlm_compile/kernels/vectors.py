"""Small operations on TIR values, scalar or vector."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add
from typing import Any

from tvm import tirx

Expr = Any
"""A TIR expression, or a Python number where TIR converts one."""
Combine = Callable[[Expr, Expr], Expr]

# WGSL may assume that no infinity occurs, so masks use a finite number.
HUGE = 1e30
LOG2_E = 1.4426950408889634


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}x{lanes}"


def convert(scalar: str, value: Expr) -> Expr:
    return value.astype(vector_type(scalar, lanes_of(value)))


def bitcast(scalar: str, value: Expr) -> Expr:
    """The same bits as lanes of another type."""
    bits = lanes_of(value) * value.ty.dtype.bits
    return tirx.reinterpret(vector_type(scalar, bits // tirx.const(0, scalar).ty.dtype.bits), value)


def splat(value: Expr, lanes: int) -> Expr:
    """`value` in every lane. A Python float is a float32, and a Python int an int32."""
    if isinstance(value, int | float):
        value = tirx.const(value, "float32" if isinstance(value, float) else "int32")
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def unsigned(value: int) -> Expr:
    return tirx.const(value, "uint32")


def pick(value: Expr, indices: Iterable[int]) -> Expr:
    return tirx.Shuffle([value], list(indices))


def lane(value: Expr, index: int) -> Expr:
    return pick(value, [index])


def join(values: Sequence[Expr]) -> Expr:
    return tirx.Shuffle(list(values), list(range(sum(map(lanes_of, values)))))


def lane_indices(lanes: int) -> Expr:
    return join([splat(index, 1) for index in range(lanes)])


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    condition = tirx.convert(condition)
    chosen, otherwise = (splat(value, 1) for value in (chosen, otherwise))
    lanes = max(map(lanes_of, (condition, chosen, otherwise)))
    return tirx.Select(condition, *(v if lanes_of(v) == lanes else splat(v, lanes) for v in (chosen, otherwise)))


def all_of(*conditions: Expr) -> Expr:
    """With no short circuit: each is a branch, and SwiftShader takes minutes over a loop that holds dozens."""
    return reduce(tirx.bitwise_and, map(tirx.convert, conditions))


def any_of(*conditions: Expr) -> Expr:
    return reduce(tirx.bitwise_or, map(tirx.convert, conditions))


def least(a: Expr, b: Expr) -> Expr:
    return tirx.min(a, b)


def greatest(a: Expr, b: Expr) -> Expr:
    return tirx.max(a, b)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return least(greatest(value, low), high)


def total(values: Iterable[Expr]) -> Expr:
    return reduce(add, values)


def ceil_div(value: Expr, divisor: int) -> Expr:
    return (value + (divisor - 1)) // divisor


def split_index(index: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`divmod` for an index known not to be negative, which spares the sign fix-up."""
    if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
        return index // divisor, index % divisor
    return tirx.truncdiv(index, divisor), tirx.truncmod(index, divisor)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Lowest power first."""
    return reduce(lambda higher, coefficient: higher * x + coefficient, reversed(coefficients))

"""Arithmetic that runs on the host or writes a graph, so that each rule is written once.

On the host a float is a NumPy scalar, an integer is a Python int, which cannot overflow, and a bool is of either kind.
In a graph a value is a `Term`, but a bool that is already known stays a plain bool and leaves no node.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hmlp.ops.builder import Builder
from hmlp.ops.kinds import BOOL


class Writer(Builder):
    """A builder with the values that its nodes refer to."""

    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()
        self.values = list(values)

    def lift(self, x: Any, dtype: np.dtype) -> int:
        if type(x) is Term:
            return x.node
        if x == 0 or dtype.kind == "b":
            return self.const(int(x), dtype)
        self.values.append(dtype.type(x))
        return self.emit("param", dtype, (), len(self.values) - 1)

    def term(self, x: Any, dtype: np.dtype) -> Term:
        return x if type(x) is Term else Term(self, self.lift(x, dtype), dtype)

    def write(self, op: str, dtype: np.dtype, args: tuple[int, ...] = (), attr: Any = None) -> Term:
        return Term(self, self.emit(op, dtype, args, attr), dtype)


def _operator(op: str, dtype: np.dtype | None = None, swapped: bool = False) -> Callable[[Term, Any], Term]:
    def method(x: Term, y: Any) -> Term:
        args = x.node, x.writer.lift(y, x.dtype)
        return x.writer.write(op, x.dtype if dtype is None else dtype, args[::-1] if swapped else args)

    return method


class Term:
    __slots__ = ("dtype", "node", "writer")
    __array_ufunc__ = None  # NumPy's scalars leave their operators to this class.

    def __init__(self, writer: Writer, node: int, dtype: np.dtype) -> None:
        self.writer, self.node, self.dtype = writer, node, dtype

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__ = _operator("divide")
    __lt__, __gt__ = _operator("less", BOOL), _operator("less", BOOL, swapped=True)
    __le__, __ge__ = _operator("less_equal", BOOL), _operator("less_equal", BOOL, swapped=True)
    __eq__ = _operator("equal", BOOL)  # type: ignore[assignment]

    def __neg__(self) -> Term:
        op, _, args, _ = self.writer.nodes[self.node]
        if op == "subtract":  # It differs only in the sign of 0, which a bound ignores.
            return self.writer.write(op, self.dtype, args[::-1])
        return Term(self.writer, args[0], self.dtype) if op == "negative" else call("negative", self)

    def __abs__(self) -> Term:
        return call("absolute", self)

    def __and__(self, other: Any) -> Any:
        if type(other) is Term:
            return Term(self.writer, self.writer.both(self.node, other.node), BOOL)
        return self if other else False

    def __or__(self, other: Any) -> Any:
        if type(other) is Term:
            return Term(self.writer, self.writer.either(self.node, other.node), BOOL)
        return True if other else self

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("a term has no value yet")


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "sign": lambda x: (x > 0) - (x < 0),
    **dict.fromkeys(("minimum", "fmin"), min),
    **dict.fromkeys(("maximum", "fmax"), max),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), int),
}


def call(op: str, *args: Any) -> Any:
    """The ufunc of that name, whose result has its arguments' dtype."""
    for x in args:
        if type(x) is Term:
            return x.writer.write(op, x.dtype, tuple([x.writer.lift(arg, x.dtype) for arg in args]))
    if type(args[0]) is int:
        return _ON_INTEGERS[op](*args)
    return type(args[0])(getattr(math, op)(*args)) if op in ("erf", "erfc") else getattr(np, op)(*args)


def is_false(condition: Any) -> bool:
    """Whether it is known, now, not to hold."""
    return type(condition) is not Term and not condition


def no(condition: Any) -> Any:
    if type(condition) is Term:
        return Term(condition.writer, condition.writer.negate(condition.node), BOOL)
    return not condition


def where(condition: Any, yes: Any, otherwise: Any) -> Any:
    """Of numbers. If the condition is a term, so is one of them."""
    if type(condition) is not Term:
        return yes if condition else otherwise
    writer, dtype = condition.writer, (yes if type(yes) is Term else otherwise).dtype
    args = condition.node, writer.lift(yes, dtype), writer.lift(otherwise, dtype)
    return Term(writer, args[1], dtype) if args[1] == args[2] else writer.write("select", dtype, args)


def lesser(x: Any, y: Any) -> Any:
    """y if either is NaN, which makes it one instruction on x86."""
    return where(x < y, x, y)


def greater(x: Any, y: Any) -> Any:
    """y if either is NaN."""
    return where(x > y, x, y)

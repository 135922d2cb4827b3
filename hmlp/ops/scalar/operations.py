"""Operators, ufuncs, `math.*` and casts for the scalar route, typed and defined as NumPy has them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import get_cython_function_address

from hmlp.ops import kinds, standins
from hmlp.ops.bessel import BESSEL
from hmlp.ops.kinds import COMPUTED, RANGE, WEAK
from hmlp.ops.scalar.internals import cgutils, types
from hmlp.ops.scalar.numbers import (
    Code,
    Lowering,
    Weak,
    foreign,
    kind_of,
    numba_type,
    operation,
    strong_type,
    weak_type,
)

_ORDERS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}


def _floor_divide(x: Any, y: Any) -> Any:
    return np.negative(x) if y < 0 and y == -1 else np.floor_divide(x, y)


def _floor_divide_floats(x: Any, y: Any) -> Any:
    """The quotient that goes with the remainder, so that 1 // 0.1 is 9."""
    if y == 0:
        return np.divide(x, y)
    rest = np.fmod(x, y)
    quotient = np.divide(x - rest, y) - np.float32(rest != 0 and (y < 0) != (rest < 0))
    whole = np.floor(quotient)
    return np.copysign(quotient, np.divide(x, y)) if quotient == 0 else whole + np.float32(quotient - whole > 0.5)


def _remainder_floats(x: Any, y: Any) -> Any:
    rest = np.fmod(x, y)
    return np.copysign(rest, y) if rest == 0 else rest + y if (y < 0) != (rest < 0) else rest


def _heaviside(x: Any, middle: Any) -> Any:
    return middle if x == 0 else x if np.isnan(x) else np.float32(x > 0)


def _spacing(x: Any) -> Any:
    return np.spacing(abs(x) if x == 0 else x)


_ON_FLOATS: dict[str, Any] = {
    "floor_divide": _floor_divide_floats,
    "remainder": _remainder_floats,
    "heaviside": _heaviside,
    "spacing": _spacing,
}


def _power(x: Any, y: Any) -> Any:
    if y < 0:
        raise ValueError
    result, base, rest = np.uint64(1), np.uint64(x), np.uint64(y)
    while rest:
        if rest & np.uint64(1):
            result *= base
        base, rest = base * base, rest >> np.uint64(1)
    return result


def _lcm(x: Any, y: Any) -> Any:
    first, second = np.uint64(x), np.uint64(y)
    first, second = np.negative(first) if x < 0 else first, np.negative(second) if y < 0 else second
    return first // np.gcd(first, second) * second if first and second else np.uint64(0)


def _to_int(x: Any) -> Any:
    if not -(2.0**63) <= x < 2.0**63:
        raise OverflowError
    return np.int64(x)


def _integer(c: Code, name: str, member: Any, x: Any, y: Any = None) -> Any:
    """The integer ufuncs that Numba lacks, or defines otherwise at the edges. None for the rest."""
    b, bits = c.builder, member.bitwidth
    if name == "bitwise_count":
        size = b.select(b.icmp_signed("<", x, x.type(0)), b.neg(x), x) if member.signed else x
        return c.cast(b.ctpop(size), member, types.uint8)
    if name.endswith("_shift"):
        inside = b.icmp_unsigned("<", y, y.type(bits))
        if name == "right_shift" and member.signed:
            return b.ashr(x, b.select(inside, y, y.type(bits - 1)))
        return b.select(inside, (b.shl if name == "left_shift" else b.lshr)(x, y), x.type(0))
    if name in ("remainder", "fmod") and member.signed:
        # The remainder by 0 or -1 is 0, as it is by 1, which never traps.
        divisor = b.select(b.icmp_unsigned("<=", b.add(y, y.type(1)), y.type(1)), y.type(1), y)
        rest = b.srem(x, divisor)
        crosses = b.and_(b.icmp_signed("!=", rest, x.type(0)), b.icmp_signed("<", b.xor(rest, y), x.type(0)))
        return rest if name == "fmod" else b.select(crosses, b.add(rest, y), rest)
    if name == "sign" and not member.signed:
        return b.zext(b.icmp_unsigned("!=", x, x.type(0)), x.type)
    if name in ("floor_divide", "power", "lcm"):
        function = {"floor_divide": _floor_divide, "power": _power, "lcm": _lcm}[name]
        result = member if name == "floor_divide" else types.uint64
        return c.cast(c.context.compile_internal(b, function, result(member, member), [x, y]), result, member)
    return x if name in ("floor", "ceil", "trunc") else None


def _from_scipy(c: Code, name: str, x: Any) -> Any:
    """A call of SciPy's compiled `double name(double, int)`. Only Cython's methods use the second argument."""
    address = c.context.get_constant(types.uintp, get_cython_function_address("scipy.special.cython_special", name))
    unused = c.context.get_constant(types.intc, 0)
    signature = ir.FunctionType(x.type, [x.type, unused.type])
    return c.builder.call(c.builder.inttoptr(address, signature.as_pointer()), [x, unused])


def _ufunc(typing: Any, ufunc: np.ufunc, given: Sequence[Any]) -> Lowering:
    name, names = ufunc.__name__, tuple(map(kind_of, given))
    if name in _ORDERS and all(kind in RANGE for kind in names):
        return types.boolean, lambda c, x, y: c.builder.icmp_signed(
            _ORDERS[name], c.widen(x, given[0]), c.widen(y, given[1])
        )
    loop, kind = kinds.resolve(ufunc, names)
    members, result = [numba_type(kind) for kind in loop], numba_type(kind)
    # Numba knows scipy.special's functions only by their names in math.
    function = next((f for f, n in standins.MATH.items() if n == name and not hasattr(np, n)), ufunc)

    def emit(c: Code, *values: Any) -> Any:
        args = [c.convert(*conversion) for conversion in zip(values, given, members, strict=True)]
        if name in _ON_FLOATS and isinstance(result, types.Float):
            return c.context.compile_internal(c.builder, _ON_FLOATS[name], result(*members), args)
        if name in BESSEL:
            return c.cast(_from_scipy(c, name, c.cast(args[0], result, types.float64)), types.float64, result)
        special = _integer(c, name, members[0], *args) if isinstance(members[0], types.Integer) else None
        return c.call(function, members, args, result) if special is None else special

    return result, emit


def _python(typing: Any, ufunc: np.ufunc, given: Sequence[Any]) -> Lowering:
    """An operator on Python's own numbers."""
    name = ufunc.__name__
    keeps_bools = name in _ORDERS or name.startswith("bitwise")
    members = [Weak("int") if x.kind == "bool" and not keeps_bools else x for x in given]
    result, compute = _ufunc(typing, ufunc, members)
    exact = {"add": "add", "subtract": "sub", "multiply": "mul", "negative": "neg"}.get(name)

    def emit(c: Code, *values: Any) -> Any:
        b, args = c.builder, [c.cast(*cast) for cast in zip(values, given, members, strict=True)]
        if result == types.int64 and exact:
            return c.narrow(getattr(b, exact)(*[c.widen(x, result) for x in args]), result)
        if name in ("divide", "floor_divide", "remainder"):
            c.fail_if(b.not_(c.cast(args[1], members[1], types.boolean)))
        if name == "divide" and result == types.complex128:  # Python's rounding differs from NumPy's.
            return c.call(operator.truediv, members, args, result)
        value = compute(c, *args)
        if name == "left_shift":
            c.fail_if(b.icmp_signed("!=", _integer(c, "right_shift", result, value, args[1]), args[0]))
        if name == "power" and result == types.int64:
            reals = [c.cast(x, result, types.float64) for x in args]
            estimate = c.call(np.power, [types.float64] * 2, reals, types.float64)
            c.context.compile_internal(b, _to_int, types.int64(types.float64), [estimate])
        return value

    return weak_type(result), emit


@functools.cache
def for_operator(function: Any, ufunc: np.ufunc) -> Any:
    def lower(typing: Any, *given: Any) -> Lowering:
        if any(kind_of(x) is None for x in given):
            return foreign(typing, function, given)
        python = function is not ufunc and all(isinstance(x, Weak) for x in given)
        return (_python if python else _ufunc)(typing, ufunc, given)

    return operation(lower)


@functools.cache
def for_math(function: Any) -> Any:
    name = standins.MATH[function]

    def lower(typing: Any, *given: Any) -> Lowering:
        ufunc, names = standins.ufunc_named(name), [kind_of(x) for x in given]
        if name == "log" and len(given) == 2:
            (top, first), (bottom, second) = lower(typing, given[0]), lower(typing, given[1])
            result, divide = _ufunc(typing, np.divide, (top, bottom))
            result = Weak("float") if isinstance(top, Weak) and isinstance(bottom, Weak) else result
            return result, lambda c, x, y: divide(c, first(c, x), second(c, y))
        if None in names or len(given) != ufunc.nin:
            return foreign(typing, function, given)
        members = [types.float64] * 2 if name == "power" and all(kind in RANGE for kind in names) else given
        result, compute = _ufunc(typing, ufunc, members)

        def emit(c: Code, *values: Any) -> Any:
            return compute(c, *[c.cast(*cast) for cast in zip(values, given, members, strict=True)])

        if not all(kind in WEAK for kind in names):
            return result, emit
        if name in ("floor", "ceil", "trunc"):
            return Weak("int"), lambda c, x: _cast(result, "int")[1](c, emit(c, x))
        return weak_type(result), lambda c, *values: c.cast(emit(c, *values), result, weak_type(result))

    return operation(lower)


def _cast(old: Any, kind: str) -> Lowering:
    source, new = kind_of(old), numba_type(kind)
    if source is None or (COMPUTED[source].kind == "c" and COMPUTED[kind].kind not in "bc"):
        raise TypeError(f"cannot convert {old} to {kind}")

    def emit(c: Code, x: Any) -> Any:
        if COMPUTED[kind].kind not in "iu" or (source not in WEAK and kind != "int"):
            return c.cast(x, old, new)
        if source in RANGE:
            return c.narrow(c.widen(x, old), new)
        whole = c.context.compile_internal(c.builder, _to_int, types.int64(strong_type(old)), [x])
        return c.convert(whole, Weak("int"), new)

    return new, emit


@functools.cache
def for_cast(kind: str) -> Any:
    return operation(lambda typing, x: _cast(x, kind))


@functools.cache
def for_extreme(builtin: Any) -> Any:
    def lower(typing: Any, x: Any, y: Any) -> Lowering:
        if kind_of(x) is None or kind_of(y) is None:
            return foreign(typing, builtin, (x, y))
        result = typing.unify_pairs(x, y)
        _, better = _ufunc(typing, np.less if builtin is min else np.greater, (y, x))

        def emit(c: Code, old: Any, new: Any) -> Any:
            chosen = cgutils.alloca_once(c.builder, c.context.get_value_type(result))
            with c.builder.if_else(better(c, new, old)) as branches:
                for branch, value, member in zip(branches, (new, old), (y, x), strict=True):
                    with branch:  # Only the winner has to fit.
                        c.builder.store(c.convert(value, member, result), chosen)
            return c.builder.load(chosen)

        return result, emit

    return operation(lower)


@functools.cache
def check_introspection(function: Any) -> Any:
    """An operation that refuses the arguments for which `function` would describe a stand-in.

    Compiled code has `...` for any captured object, a tuple for a list, and a read-only copy for an array.
    """

    def lower(typing: Any, *given: Any) -> Lowering:
        opaque = types.EllipsisType | types.BaseTuple | types.Module | types.ExceptionClass
        stand_ins = [isinstance(x, opaque) or (isinstance(x, types.Array) and not x.mutable) for x in given]
        if function in (operator.is_, operator.is_not):
            if all(stand_ins):
                raise TypeError("it compares two objects, tuples or captured arrays with `is`")
        elif any(stand_ins[:1]):
            raise TypeError(f"it calls {function.__name__} on an object, a tuple or a captured array")
        return types.none, lambda c, *values: c.context.get_dummy_value()

    return operation(lower)


INTROSPECTION = (operator.is_, operator.is_not, hasattr, getattr, repr, str)
OPERATORS: dict[Any, np.ufunc] = {
    getattr(operator, name): getattr(np, ufunc)
    for name, ufunc in (
        pair.split(":")
        for pair in """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder
        pow:power and_:bitwise_and or_:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift lt:less
        le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative pos:positive
        invert:invert""".split()
    )
} | {abs: np.absolute, pow: np.power}
GIVE_PYTHON_NUMBERS = (len, round, complex, operator.not_, operator.contains, math.isclose)

"""Python's own arithmetic, for operations in which no NumPy scalar takes part.

An int is held in 64 bits. Where Python's would grow past them the op raises `OverflowError`; the bounds
that each int carries rule out most such checks.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from hmlp.ops import kinds, ufuncs
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.kinds import COMPUTED, FLOAT64, INT64, RANGE, Bounds
from hmlp.ops.recorder import Recorder, Value, bounds_of, kind_of

_LEAST, _MOST = RANGE["int"]
_TOO_LARGE = "a Python integer does not fit in 64 bits; use np.int64 or np.uint64 to wrap around"
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_DIVISIONS = ("divide", "floor_divide", "remainder")


def operate(r: Recorder, ufunc: np.ufunc, *args: Any) -> Any:
    """The Python operator that matches the ufunc."""
    r.check_size()
    name = ufunc.__name__
    kind = kinds.promote(kind_of(args[0]), kind_of(args[-1]))
    if name == "divmod":
        return operate(r, np.floor_divide, *args), operate(r, np.remainder, *args)
    if name in ufuncs.COMPARISONS:
        if kind == "complex" and name not in ("equal", "not_equal"):
            raise TypeError("Python's complex numbers have no order")
        return r.symbol(_compare(r, ufunc, *args), "bool")
    if kind == "bool" and name in _BITWISE:
        return weaken(ufuncs.apply(r, ufunc, *args))
    if name in _DIVISIONS:
        r.fault(_is_zero(r, args[1]), ZeroDivisionError, "division by zero")
    if name == "power":
        return _power(r, args[0], args[1], kind)
    if kind == "complex" and name == "divide":
        return r.symbol(_divide_complex(r, r.force(args[0], kind), r.force(args[1], kind)), kind)
    if kind in RANGE and name != "divide":
        return _integer(r, name, *args)
    return weaken(ufuncs.apply(r, ufunc, *args))


def _compare(r: Recorder, ufunc: np.ufunc, x: Any, y: Any) -> int:
    """Python compares an int with a float exactly, so what rounding took from the int breaks a tie."""
    rounded = ufuncs.compare(r, ufunc, x, y)
    whole = x if kind_of(x) == "int" else y
    if {kind_of(x), kind_of(y)} != {"int", "float"} or max(map(abs, bounds_of(whole))) <= 2**53:
        return rounded
    if isinstance(whole, Value):
        low = r.math("bitwise_and", whole._node, r.const(2**11 - 1, INT64))  # The rest fits a float.
        high = r.cast(r.math("subtract", whole._node, low), FLOAT64)
        node = r.math("add", r.math("subtract", high, r.force(whole, "float")), r.cast(low, FLOAT64))
        lost = r.symbol(node, "float")
    else:
        lost = float(whole - int(float(whole)))
    exact = ufuncs.compare(r, ufunc, *((lost, 0) if whole is x else (0, lost)))
    return r.select(ufuncs.compare(r, np.equal, x, y), exact, rounded)


def weaken(x: Any) -> Any:
    """A NumPy scalar as `item` gives it."""
    r, kind = x._recorder, {"b": "bool", "f": "float", "c": "complex"}.get(COMPUTED[x._kind].kind)
    return r.symbol(r.force(x, kind), kind) if kind else to_int(x)


def to_int(x: Any) -> Any:
    r, kind = x._recorder, x._kind
    if kind in RANGE:
        node, (low, high) = r.force(x, "int"), bounds_of(x)
        if high > _MOST:
            r.fault(r.test("less", node, r.zero(node)), OverflowError, _TOO_LARGE)
        return r.symbol(node, "int", (low, min(high, _MOST)))
    if kind == "complex":
        raise TypeError("a Python complex number cannot be converted to int")
    real = r.part("real", x._node) if COMPUTED[kind].kind == "c" else x._node
    r.fault(r.test("isnan", real), ValueError, "cannot convert float NaN to integer")
    limit = ufuncs.constant(r, 2.0**63, real)
    outside = r.either(r.test("less_equal", limit, real), r.test("less", real, r.math("negative", limit)))
    r.fault(outside, OverflowError, "cannot convert a float that is infinite or past 64 bits to integer")
    return r.symbol(r.cast(real, INT64), "int", RANGE["int"])


def _is_zero(r: Recorder, x: Any) -> int:
    if not isinstance(x, Value):
        return FALSE if x else TRUE
    return r.compare_integers("equal", x, 0) if x._kind in RANGE else r.negate(r.truth(x))


def _divide_complex(r: Recorder, x: int, y: int) -> int:
    """Smith's method. Python divides by the scaled denominator, where NumPy multiplies by its inverse."""
    (a, b), (c, d) = ((r.part("real", z), r.part("imag", z)) for z in (x, y))
    flat = r.test("less_equal", r.math("absolute", d), r.math("absolute", c))
    large, small = r.select(flat, c, d), r.select(flat, d, c)
    ratio = r.math("divide", small, large)
    scale = r.math("add", large, r.math("multiply", small, ratio))
    a_ratio, b_ratio = r.math("multiply", a, ratio), r.math("multiply", b, ratio)
    real = r.select(flat, r.math("add", a, b_ratio), r.math("add", a_ratio, b))
    imag = r.select(flat, r.math("subtract", b, a_ratio), r.math("subtract", b_ratio, a))
    return r.complex(r.math("divide", real, scale), r.math("divide", imag, scale))


def _integer(r: Recorder, name: str, *args: Any) -> Any:
    spans = [bounds_of(x) for x in args]
    if not all(kinds.within(span, "int") for span in spans):
        raise OverflowError(_TOO_LARGE)
    x = r.force(args[0], "int")
    if name == "positive" or (name == "absolute" and spans[0][0] >= 0):
        return r.symbol(x, "int", spans[0])
    if name.endswith("shift"):
        r.fault(r.signed(args[1]), ValueError, "negative shift count")
    if name.endswith("shift") or name in _DIVISIONS:
        nodes = [x, ufuncs.divisor(r, args[1], "int")]
    else:
        nodes = [x, *(r.force(y, "int") for y in args[1:])]
    result, bounds = r.math(name, *nodes), _bounds(name, *spans)
    if not kinds.within(bounds, "int"):
        r.fault(_overflows(r, name, result, *nodes), OverflowError, _TOO_LARGE)
    return r.symbol(result, "int", (max(bounds[0], _LEAST), min(bounds[1], _MOST)))


def _bounds(name: str, x: Bounds, y: Bounds = (0, 0)) -> Bounds:
    size = max(-x[0], x[1])
    if name in ("negative", "invert"):
        return -x[1] - (name == "invert"), -x[0] - (name == "invert")
    if name == "absolute":
        return 0, size
    if name == "remainder":
        return min(y[0] + 1, 0), max(y[1] - 1, 0)
    if name == "floor_divide":
        if y[0] < 0:
            return -size, size
        y = max(y[0], 1), max(y[1], 1)
    if name in _BITWISE:
        if name == "bitwise_and" and max(x[0], y[0]) >= 0:
            return 0, min(high for low, high in (x, y) if low >= 0)
        top = 1 << max(max(end, ~end).bit_length() for end in (*x, *y))
        return 0 if min(x[0], y[0]) >= 0 else -top, top - 1
    if name.endswith("shift"):
        y = min(max(y[0], 0), 64), min(max(y[1], 0), 64)
    corners = [_MONOTONIC[name](p, q) for p in x for q in y]
    return min(corners), max(corners)


_MONOTONIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}


def _overflows(r: Recorder, name: str, result: int, x: int, y: int = FALSE) -> int:
    if name in ("add", "subtract"):
        fell = r.test("less", result, x) if name == "add" else r.test("less", x, result)
        return r.test("bitwise_xor", fell, r.test("less", y, r.zero(y)))
    if name == "left_shift":
        return r.test("not_equal", r.math("right_shift", result, y), x)
    if name in ("multiply", "power"):  # A wrapped result is at least 2**64 from the true one.
        estimate = r.math(name, r.cast(x, FLOAT64), r.cast(y, FLOAT64))
        error = r.math("absolute", r.math("subtract", estimate, r.cast(result, FLOAT64)))
        return r.test("less", r.const(2**62, FLOAT64), error)
    least = r.test("equal", x, r.const(_LEAST, INT64))
    return r.both(least, r.test("equal", y, r.const(-1, INT64))) if name == "floor_divide" else least


def _power(r: Recorder, x: Any, y: Any, kind: str) -> Any:
    if kind in RANGE and not r.decide(r.signed(y)):  # A negative exponent gives a float.
        (low, high), most = bounds_of(x), bounds_of(y)[1]
        size = max(-low, high, 1) ** min(most, 64)
        result = ufuncs.power(r, x, y if not isinstance(y, Value) else _positive(r, y, most), "int")
        if size > _MOST:
            overflows = _overflows(r, "power", result, r.force(x, "int"), r.force(y, "int"))
            r.fault(overflows, OverflowError, _TOO_LARGE)
        return r.symbol(result, "int", (0 if low >= 0 else max(-size, _LEAST), min(size, _MOST)))
    if kind == "complex":
        return r.symbol(ufuncs.power(r, x, y, kind), kind)
    result, base = ufuncs.power(r, x, y, "float"), r.force(x, "float")
    finite = r.test("isfinite", base)
    if isinstance(y, Value):
        finite = r.both(finite, r.test("isfinite", r.force(y, "float")))
    elif not np.isfinite(float(y)):
        finite = FALSE
    infinite, zero = r.both(finite, r.test("isinf", result)), _is_zero(r, x)
    if isinstance(y, Value) or y < 0:
        r.fault(r.both(infinite, zero), ZeroDivisionError, "0.0 cannot be raised to a negative power")
    r.fault(r.both(infinite, r.negate(zero)), OverflowError, "a power of Python floats is out of range")
    if kind_of(y) == "float" and not (kind_of(x) in RANGE and bounds_of(x)[0] >= 0):
        message = "a negative Python float to a fractional power is complex; convert it with complex() first"
        r.fault(r.both(finite, r.test("isnan", result)), ValueError, message)
    return r.symbol(result, "float")


def _positive(r: Recorder, x: Value, most: int) -> Any:
    return r.symbol(r.force(x, "int"), "int", (0, most))

"""NumPy's ufuncs on bools, integers and floats. No bit pattern traps or gives an undefined value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from hmlp.jit.ir import BOOL, F32, F64, I32, I64, U8, Value, Variable, suffix
from hmlp.microkernels.lanes import each_lane
from hmlp.microkernels.math import elementary, floats

Table = dict[str, Callable[..., Value]]


def _unsigned(x: Value) -> Value:
    return x.cast(f"u{x.dtype.itemsize}")


def _absolute(x: Value) -> Value:
    return (x < 0).select(-x, x)


def _shift_left(x: Value, count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    return (_unsigned(count) < width).select(x << (count & (width - 1)), 0)


def _shift_right(x: Value, count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    if x.dtype.kind == "i":
        return x >> _unsigned(count).intrinsic("umin", width - 1).cast(x.dtype)
    return (count < width).select(x >> (count & (width - 1)), 0)


def _truncated_division(x: Value, y: Value) -> tuple[Value, Value]:
    """C's quotient and remainder, but both are 0 for a divisor of 0, and the least integer / -1 wraps."""
    trivial = y.eq(0) | y.eq(-1) if x.dtype.kind == "i" else y.eq(0)
    divisor = trivial.select(1, y)
    if y.is_constant:  # LLVM multiplies instead.
        quotient = x // divisor
    elif x.dtype.itemsize == 8:
        (quotient,) = each_lane(lambda top, bottom: (top // bottom,), x, divisor)
    else:
        # No CPU divides vectors of integers. A float of twice the width never rounds up to a whole quotient.
        real, whole = (F64, x.dtype) if x.dtype.itemsize == 4 else (F32, I32)
        quotient = (x.cast(real) / divisor.cast(real)).cast(whole).cast(x.dtype)
    quotient = trivial.select(x * y, quotient)
    return quotient, trivial.select(0, x - quotient * y)


def _floored_division(x: Value, y: Value) -> tuple[Value, Value]:
    quotient, rest = _truncated_division(x, y)
    crossed = rest.ne(0) & ((rest ^ y) < 0)
    return quotient - crossed.cast(x.dtype), crossed.select(rest + y, rest)


def _power(x: Value, y: Value) -> Value:
    """Squares and multiplies, once for each bit of the longest exponent."""
    code, lanes, exponent = x.code, max(x.lanes, y.lanes), _unsigned(y)
    longest = exponent
    if y.lanes > 1:
        longest = code.call(f"llvm.vector.reduce.or.{suffix(y.dtype, y.lanes)}", exponent.dtype, 1, exponent)
    length = 64 - code.call("llvm.ctlz.i64", I64, 1, longest.cast(I64), code.constant(False, BOOL))
    product, square, rest = Variable(code.constant(1, x.dtype, lanes)), Variable(x), Variable(exponent)
    with code.loop(0, length):
        product.set((rest.get() & 1).ne(0).select(product.get() * square.get(), product.get()))
        square.set(square.get() * square.get())
        rest.set(rest.get() >> 1)
    return product.get()


def _extreme(wins: Value, x: Value, y: Value, tested: Value) -> Value:
    """x where it wins or `tested` is NaN, else y."""
    # The first choice is one instruction on x86. The fence stops LLVM from merging it with the second.
    return floats.isnan(tested).select(x, wins.select(x, y).intrinsic("arithmetic.fence"))


_COMMON: Table = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.eq,
    "not_equal": Value.ne,
}

_INTEGER: Table = {
    **_COMMON,
    "fma": lambda x, y, z: x * y + z,
    "floor_divide": lambda x, y: _floored_division(x, y)[0],
    "remainder": lambda x, y: _floored_division(x, y)[1],
    "fmod": lambda x, y: _truncated_division(x, y)[1],
    "power": _power,
    "absolute": _absolute,
    "sign": lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    **dict.fromkeys(("minimum", "fmin"), lambda x, y: (x < y).select(x, y)),
    **dict.fromkeys(("maximum", "fmax"), lambda x, y: (x > y).select(x, y)),
    **dict.fromkeys(("isnan", "isinf"), lambda x: x.code.constant(False, BOOL)),
    "isfinite": lambda x: x.code.constant(True, BOOL),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda x: x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": _shift_left,
    "right_shift": _shift_right,
    "bitwise_count": lambda x: _absolute(x).intrinsic("ctpop").cast(U8),
}

_FLOAT: Table = {
    **_COMMON,
    **elementary.FUNCTIONS,
    "fma": Value.fma,
    "divide": operator.truediv,
    "floor_divide": lambda x, y: floats.divide_with_remainder(x, y)[0],
    "remainder": lambda x, y: floats.divide_with_remainder(x, y)[1],
    "absolute": floats.fabs,
    "minimum": lambda x, y: _extreme(x < y, x, y, x),
    "maximum": lambda x, y: _extreme(x > y, x, y, x),
    "fmin": lambda x, y: _extreme(x < y, x, y, y),
    "fmax": lambda x, y: _extreme(x > y, x, y, y),
    **{
        name: getattr(floats, name)
        for name in "fmod sign copysign isnan isinf isfinite signbit floor ceil trunc rint sqrt".split()
    },
}


def apply(name: str, args: Sequence[Value]) -> Value:
    """The ufunc of that name, or `fma`."""
    return (_FLOAT if args[0].dtype.kind == "f" else _INTEGER)[name](*args)

"""Building blocks for floats, from instructions that every target has: none needs a library symbol."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hmlp.jit.ir import F32, Value
from hmlp.microkernels.lanes import c_function, patched


def fraction_bits(x: Value) -> int:
    return 23 if x.dtype == F32 else 52


def bits(x: Value) -> Value:
    return x.view(f"u{x.dtype.itemsize}")


def signbit(x: Value) -> Value:
    return x.view(f"i{x.dtype.itemsize}") < 0


def fabs(x: Value) -> Value:
    return x.intrinsic("fabs")


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def copysign(magnitude: Value | float, sign: Value) -> Value:
    return sign.code.align(magnitude, sign)[0].intrinsic("copysign", sign)


def isnan(x: Value) -> Value:
    return x.ne(x)


def isinf(x: Value) -> Value:
    return fabs(x).eq(math.inf)


def isfinite(x: Value) -> Value:
    return fabs(x) < math.inf


def at_most(x: Value, limit: Value | float) -> Value:
    """The smaller of the two, or x if either is NaN. One instruction on x86."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: Value | float) -> Value:
    return (x < limit).select(limit, x)


def leading(x: Value, count: int) -> Value:
    """x cut to its first `count` significant bits, so that products of such parts are exact."""
    return (bits(x) & -(1 << (fraction_bits(x) + 1 - count))).view(x.dtype)


def rint(x: Value) -> Value:
    # From this size on floats are whole, so adding it rounds away the fraction.
    size, whole = fabs(x), 2.0 ** fraction_bits(x)
    by_adding = copysign((size < whole).select(size + whole - whole, size), x)
    return x.code.can_round().select(x.intrinsic("rint"), by_adding)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).select(nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return copysign(floor(fabs(x)), x)


def sign(x: Value) -> Value:
    return (fabs(x) > 0).select(copysign(1, x), fabs(x))


def fmod(x: Value, y: Value) -> Value:
    """Exact. Only a quotient too long to multiply without rounding goes to the C library."""
    top, bottom = fabs(x).cast(np.float64), fabs(y).cast(np.float64)
    quotient = top / bottom + 2.0**52 - 2.0**52
    if x.dtype == F32:
        rest = top - quotient * bottom
    else:
        high = leading(bottom, 26)
        rest = top - quotient * high - quotient * (bottom - high)
    rest = (rest < 0).select(rest + bottom, rest)  # The quotient was rounded up.
    result = copysign((top < bottom).select(top, rest).cast(x.dtype), x)
    unusual = ((quotient > 2.0**25) | (top > 2.0**1023)) & (bottom > 0)
    return patched((result,), unusual, c_function("fmod"), x, y)[0]


def divide_with_remainder(x: Value, y: Value) -> tuple[Value, Value]:
    """`divmod` as NumPy defines it, signs of zeros included."""
    rest = fmod(x, y)
    crossed = rest.ne(0) & ((y < 0) ^ (rest < 0))
    quotient = (x - rest) / y
    quotient = crossed.select(quotient - 1, quotient)
    whole = floor(quotient)
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    plain = x / y
    whole = y.eq(0).select(plain, quotient.eq(0).select(copysign(0, plain), whole))
    return whole, crossed.select(rest + y, rest.eq(0).select(copysign(0, y), rest))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    total = x.code.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total

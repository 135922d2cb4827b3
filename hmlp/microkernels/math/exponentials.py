"""exp, log, power and their relatives, on float32 and float64 vectors.

Exponentials write x = n ln 2 + r and scale a polynomial in r by 2^n. Logarithms write x = 2^k (1 + f), with
1 + f between sqrt(1/2) and sqrt(2), and use log(1 + f) = 2 atanh(s) for s = f / (2 + f).
Every product that has to be exact is of short factors, so nothing relies on a fused multiply-add.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hmlp.jit.ir import F32, F64, Value
from hmlp.microkernels.lanes import c_function, patched
from hmlp.microkernels.math import polynomials
from hmlp.microkernels.math.floats import (
    at_least,
    at_most,
    bits,
    copysign,
    fabs,
    fraction_bits,
    isinf,
    leading,
    polynomial,
    rint,
    signbit,
    sqrt,
)

_LN2, _LOG2_E = math.log(2), math.log2(math.e)


def _bias(x: Value) -> int:
    return 127 if x.dtype == F32 else 1023


def _lift(x: Value) -> int:
    """2^(n + this) is normal for each n that can give a nonzero result. One lower, its bits are all 0."""
    return fraction_bits(x) + 1


def _limits(x: Value, unit: float = _LN2) -> tuple[float, float]:
    """Arguments at which an exponential surely is 0, and infinity."""
    return -(_bias(x) + _lift(x)) * unit, (_bias(x) + 1.25) * unit


def _nearest(x: Value, factor: float, offset: int) -> tuple[Value, Value]:
    """The whole number n nearest to x * factor, and the bits of 2^(n + offset)."""
    # The sum has no room for a fraction, and ends in the bits of the biased exponent.
    shifter = 1.5 * 2.0 ** fraction_bits(x) + _bias(x) + offset
    shifted = x.fma(factor, shifter)
    return shifted - shifter, bits(shifted) << fraction_bits(x)


def _reduced(x: Value, offset: int) -> tuple[Value, Value]:
    """r, and the bits of 2^(n + offset)."""
    n, scale = _nearest(x, _LOG2_E, offset)
    high, low = polynomials.LN2[x.dtype.itemsize]
    return n.fma(-low, n.fma(-high, x)), scale


def _scaled(y: Value, scale: Value, x: Value) -> Value:
    """y 2^n, from the bits of 2^(n + bias) as `_nearest` gives them. n has the sign of x.

    2^n may be no float, so it comes as two factors. At the lower limit the second is exactly 0: far
    arguments do not underflow, which takes some CPUs over a hundred cycles.
    """
    first = signbit(x).select(x.code.constant(2.0 ** -_lift(x), x.dtype), 2)
    return y * first * (scale - bits(first)).view(x.dtype)


def _expm1_reduced(r: Value) -> Value:
    return polynomial(r, polynomials.EXPM1[r.dtype.itemsize]).fma(r * r, r)


def _clamped(x: Value, unit: float = _LN2) -> Value:
    low, high = _limits(x, unit)
    return at_most(at_least(x, low), high)


def exp(x: Value) -> Value:
    """The hot spot of kernel sums, so it spends the 4 ulp on a shorter polynomial."""
    x = _clamped(x)
    r, scale = _reduced(x, _bias(x))
    return _scaled(polynomial(r, (1, *polynomials.EXP[x.dtype.itemsize])), scale, x)


def bounded_exp(x: Value) -> Value:
    """The same bits as `exp` in 12 instructions instead of 16, for x that is at most 64, or NaN."""
    r, scale = _reduced(at_least(x, _limits(x)[0]), _lift(x))
    lowered = [2.0 ** -_lift(x) * coefficient for coefficient in (1, *polynomials.EXP[x.dtype.itemsize])]
    return polynomial(r, lowered) * scale.view(x.dtype)


def close_exp(x: Value) -> Value:
    """exp to about 1 ulp, for formulas that add errors of their own."""
    x = _clamped(x)
    r, scale = _reduced(x, _bias(x))
    return _scaled(_expm1_reduced(r) + 1, scale, x)


def exp2(x: Value) -> Value:
    x = _clamped(x, 1)
    n, scale = _nearest(x, 1, _bias(x))
    return _scaled(_expm1_reduced((x - n) * _LN2) + 1, scale, x)


def expm1(x: Value) -> Value:
    r, scale = _reduced(at_most(at_least(x, -40), _limits(x)[1]), -1)
    half = scale.view(x.dtype)  # Of 2^n, which may overflow when the result does not.
    return (fabs(x) < 2.0**-60).select(x, _expm1_reduced(r).fma(half, half - 0.5) * 2)


def tanh(x: Value) -> Value:
    r, scale = _reduced(at_most(fabs(x), 20) * 2, 0)
    grown = _expm1_reduced(r).fma(scale.view(x.dtype), scale.view(x.dtype) - 1)
    return copysign(grown / (grown + 2), x)


def _near_overflow(x: Value) -> Value:
    return fabs(x) > _bias(x) * _LN2


def sinh(x: Value) -> Value:
    grown = expm1(fabs(x))
    usual = copysign((grown + grown / (grown + 1)) * 0.5, x)
    return patched((usual,), _near_overflow(x), c_function("sinh"), x)[0]


def cosh(x: Value) -> Value:
    grown = close_exp(fabs(x))
    return patched((grown.fma(0.5, 0.5 / grown),), _near_overflow(x), c_function("cosh"), x)[0]


def _split(x: Value, subnormals: bool = True) -> tuple[Value, Value]:
    """k and f, for a positive, finite x."""
    dtype, width = x.dtype, fraction_bits(x)
    excess = x.code.constant(2.0**width + _bias(x), dtype)
    if subnormals:
        small = x < float(np.finfo(dtype).smallest_normal)
        x = x * small.select(x.code.constant(2.0**width, dtype), 1)
        excess = small.select(excess + width, excess)
    root = bits(x.code.constant(math.sqrt(0.5), dtype))
    moved = bits(x) + ((_bias(x) << width) - root)  # The exponent now steps up at sqrt(2).
    # Below the bits of 2^width an integer reads as a float; AVX2 has no conversion from int64.
    k = ((moved >> width) | ((_bias(x) + width) << width)).view(dtype) - excess
    return k, ((moved & ((1 << width) - 1)) + root).view(dtype) - 1


def _shortfall(f: Value, coefficients: Sequence[float] | None = None) -> Value:
    """f - log(1 + f). It is small, and so is the part of the logarithm's error that comes from it."""
    s = f / (f + 2)
    square = s * s
    return s * (-square).fma(polynomial(square, coefficients or polynomials.LOG[f.dtype.itemsize]), f)


def _joined(k: Value, f: Value, shortfall: Value) -> Value:
    high, low = polynomials.LN2[k.dtype.itemsize]
    return k.fma(high, f - k.fma(-low, shortfall))


def _in_domain(x: Value, logarithm: Value) -> Value:
    """The logarithm, with the right values where x is not positive and finite."""
    edge = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(logarithm, edge)


def log(x: Value) -> Value:
    k, f = _split(x)
    return _in_domain(x, _joined(k, f, _shortfall(f)))


def log2(x: Value) -> Value:
    k, f = _split(x)
    return _in_domain(x, (f - _shortfall(f)).fma(_LOG2_E, k))


def log10(x: Value) -> Value:
    """Rounds only once at full size, so that powers of ten give whole numbers."""
    k, f = _split(x)
    (two, two_low), (e, e_low) = polynomials.LOG10_2[x.dtype.itemsize], polynomials.LOG10_E[x.dtype.itemsize]
    short = leading(f, (fraction_bits(x) + 1) // 2)
    first, second = k * two, short * e
    total = first + second
    rest = (f - short - _shortfall(f)).fma(e + e_low, k.fma(two_low, short * e_low))
    return _in_domain(x, total + (first - total + second + rest))


def log1p(x: Value) -> Value:
    whole = x + 1
    k, f = _split(whole, subnormals=False)
    lost = (x - (whole - 1)) / whole  # What rounding the sum took from the logarithm.
    return x.eq(0).select(x, _in_domain(whole, _joined(k, f, _shortfall(f) - lost)))


def logaddexp(x: Value, y: Value) -> Value:
    down = x.eq(y).select(0, -fabs(x - y))  # Equal infinities have no difference.
    r, scale = _reduced(at_least(down, _limits(x)[0]), _lift(x))
    unit = 2.0 ** -_lift(x)
    f = _expm1_reduced(r).fma(unit, unit) * scale.view(x.dtype)
    # Below the floor log(1 + f) rounds to f, and the squares would be slow subnormals.
    floored = at_least(f, 2.0 ** -(_lift(x) + 4))
    shortfall = _shortfall(floored, polynomials.LOG_TO_TWO[x.dtype.itemsize])
    return (x > y).select(x, y) + (f - (f < floored).select(0, shortfall))


def arcsinh(x: Value) -> Value:
    square = x * x
    usual = copysign(log1p(fabs(x) + square / (sqrt(square + 1) + 1)), x)
    return patched((usual,), isinf(square), c_function("asinh"), x)[0]


def arccosh(x: Value) -> Value:
    over = (x < 1).select(math.nan, x - 1)
    square = over.fma(over, over + over)
    return patched((log1p(over + sqrt(square)),), isinf(square), c_function("acosh"), x)[0]


def arctanh(x: Value) -> Value:
    size = (fabs(x) > 1).select(math.nan, fabs(x))
    twice = size + size
    return copysign(log1p(twice + twice * size / (1 - size)) * 0.5, x)


def _power32(x: Value, y: Value) -> Value:
    """x^y for x >= 0. float64 has the digits that the product y log(x) needs."""
    x = x.cast(F64)
    k, f = _split(x, subnormals=False)
    logarithm = _in_domain(x, k.fma(_LN2, f - _shortfall(f, polynomials.LOG_FOR_POWER32)))
    exponent = at_most(at_least(logarithm * y.cast(F64), -120), 120)
    n, scale = _nearest(exponent, _LOG2_E, 0)
    r = n.fma(-_LN2, exponent)
    return (polynomial(r, (1, 1, *polynomials.EXPM1[4])) * scale.view(F64)).cast(F32)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) to 64 bits, as a part of 26 bits and the rest."""
    k, f = _split(x)
    # atanh(f / (2 + f)) = atanh(s) + atanh(d), where s is so short that 2/3 of its cube is exact.
    s, short = leading(f / (f + 2), 13), leading(f, 40)
    d = (f - (s + s) - s * short - s * (f - short)) / (-s).fma(f, f + 2)
    square = s * s
    cube = square * s
    (third, third_low), (ln2, ln2_low) = polynomials.TWO_THIRDS, polynomials.LN2[8]
    tail = polynomial(square, (third_low, *polynomials.LOG_FOR_POWER64)).fma(cube, k * ln2_low)
    terms = k * ln2, s + s, cube * third, d.fma((d * d).fma(2 / 3, 2), tail)
    high = leading(terms[0] + terms[1] + terms[2] + terms[3], 26)
    return high, terms[0] - high + terms[1] + terms[2] + terms[3]


def _power64(x: Value, y: Value) -> Value:
    """x^y for x >= 0. It rounds only once at full size, so a result that is a float comes out exactly."""
    high, low = _long_log(x)
    # Past this size every result is 0, 1 or infinity. The limit also keeps infinity out of the parts.
    y = at_most(at_least(y, -(2.0**80)), 2.0**80)
    short = (fabs(y) < 2.0**-1000).select(y, leading(y, 26))  # Never 0 for a nonzero y.
    product = _in_domain(x, high) * short
    exponent = _clamped(product)
    rest = exponent.eq(product).select((y - short).fma(high, y * low), 0)
    n, scale = _nearest(exponent, _LOG2_E, _bias(x))
    r_high, r_low = n.fma(-polynomials.LN2[8][0], exponent), n.fma(-polynomials.LN2[8][1], rest)
    r, total = r_high + r_low, r_high + 1
    small = polynomial(r, polynomials.EXPM1[8]).fma(r * r, 1 - total + r_high + r_low)
    return _scaled(total + small, scale, exponent)


def power(x: Value, y: Value) -> Value:
    size = (_power32 if x.dtype == F32 else _power64)(fabs(x), y)
    whole = rint(y).eq(y)
    odd = whole & rint(y * 0.5).ne(y * 0.5)
    result = (signbit(x) & odd).select(-size, size)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & isinf(y))).select(1, result)

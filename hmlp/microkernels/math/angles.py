"""Trigonometric functions and their inverses, on float32 and float64 vectors."""

from __future__ import annotations

import math

from hmlp.jit.ir import F64, Value
from hmlp.microkernels.lanes import c_function, patched
from hmlp.microkernels.math import polynomials
from hmlp.microkernels.math.floats import bits, copysign, fabs, polynomial, signbit, sqrt


def is_far(x: Value) -> Value:
    """Where the count of quarter turns is too long for exact products with the parts of pi / 2."""
    return fabs(x) > 2.0**20


def _odd(t: Value, table: dict[int, tuple[float, ...]]) -> Value:
    square = t * t
    return (polynomial(square, table[t.dtype.itemsize]) * square).fma(t, t)


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    """Right unless `is_far(x)`."""
    # |x| = n pi/2 + r. Near a multiple of pi/2 most digits cancel, so float32 too is reduced in float64.
    r, shifter = fabs(x).cast(F64), 1.5 * 2.0**52
    shifted = r.fma(2 / math.pi, shifter)
    n = shifted - shifter
    for part in polynomials.HALF_PI[x.dtype.itemsize]:
        r = n.fma(-part, r)
    r, turns = r.cast(x.dtype), bits(shifted).cast(f"u{x.dtype.itemsize}")
    sine, cosine = _odd(r, polynomials.SIN), polynomial(r * r, (1, -0.5, *polynomials.COS[x.dtype.itemsize]))
    top = 8 * x.dtype.itemsize - 1
    swapped = signbit((turns << top).view(x.dtype))

    def signed(value: Value, sign: Value) -> Value:
        return (bits(value) ^ (sign & (1 << top))).view(x.dtype)

    return (
        signed(swapped.select(cosine, sine), (turns << (top - 1)) ^ bits(x)),
        signed(swapped.select(sine, cosine), (turns + 1) << (top - 1)),
    )


def sin(x: Value) -> Value:
    return patched(sin_and_cos(x)[:1], is_far(x), c_function("sin"), x)[0]


def cos(x: Value) -> Value:
    return patched(sin_and_cos(x)[1:], is_far(x), c_function("cos"), x)[0]


def tan(x: Value) -> Value:
    sine, cosine = sin_and_cos(x)
    return patched((sine / cosine,), is_far(x), c_function("tan"), x)[0]


def _plus_eighths(angle: Value, count: Value | float) -> Value:
    """angle + count pi/4, for a count from 0 to 4."""
    high, low = polynomials.QUARTER_PI[angle.dtype.itemsize]
    angle, count = angle.code.align(angle, count)
    return count.fma(high, count.fma(low, angle))


def arctan2(y: Value, x: Value) -> Value:
    steep = fabs(y) > fabs(x)
    small, large = steep.select(fabs(x), fabs(y)), steep.select(fabs(y), fabs(x))
    # Scaled so that the sum below cannot overflow, nor the comparison meet subnormals.
    one = x.code.constant(1, x.dtype)
    scale = (large < 1).select(2.0**60, (large > 2.0**100).select(0.25, one))
    small, large = small * scale, large * scale
    # Past pi/8 the angle is measured from the diagonal.
    diagonal = (small >= large * math.tan(math.pi / 8)) & (small > 0)
    ratio = diagonal.select(small - large, small) / diagonal.select(small + large, large)
    angle, count = _odd(small.eq(large).select(0, ratio), polynomials.ARCTAN), diagonal.select(one, 0)
    for mirrored, eighths in ((steep, 2), (signbit(x), 4)):
        angle, count = mirrored.select(-angle, angle), mirrored.select(eighths - count, count)
    return copysign(_plus_eighths(angle, count), y)


def arctan(x: Value) -> Value:
    return arctan2(x, x.code.constant(1, x.dtype))


def _arcsin_reduced(x: Value) -> tuple[Value, Value]:
    """Whether |x| > 1/2; there acos |x| = 2 asin(sqrt((1 - |x|) / 2)), and elsewhere asin |x|."""
    outer = fabs(x) > 0.5
    angle = _odd(outer.select(sqrt(fabs(x).fma(-0.5, 0.5)), fabs(x)), polynomials.ARCSIN)
    return outer, outer.select(angle + angle, angle)


def arcsin(x: Value) -> Value:
    outer, angle = _arcsin_reduced(x)
    return copysign(outer.select(_plus_eighths(-angle, 2), angle), x)


def arccos(x: Value) -> Value:
    outer, angle = _arcsin_reduced(x)
    count = outer.select((x < 0).select(x.code.constant(4, x.dtype), 0), 2)
    return _plus_eighths(copysign(angle, outer.select(x, -x)), count)

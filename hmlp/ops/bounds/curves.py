"""Bounds on the elementary functions.

They are good to 4 ulp and not monotone to the bit, so a value at an end of the interval is moved outward.
rules.py says what a rule is.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from hmlp.ops.bounds.identities import vanishing_point
from hmlp.ops.bounds.interval import Ends, Interval, Rule
from hmlp.ops.bounds.terms import call, greater, lesser, no, where

_ULPS = 32  # The error at the end and that at a point inside, with room for the C library's and NumPy's functions.


@functools.cache
def _errors(dtype: np.dtype) -> tuple[float, float]:
    """Relative and absolute."""
    info = np.finfo(dtype)
    return _ULPS * float(info.eps), float(info.smallest_normal)


def widened(low: Any, high: Any, absolute: float = 0) -> tuple[Any, Any]:
    """An infinite end that should move inward becomes NaN, which means unknown."""
    relative, tiny = _errors(low.dtype)
    return low - (abs(low) * relative + (tiny + absolute)), high + (abs(high) * relative + (tiny + absolute))


def _within(x: Interval, least: float, most: float) -> Ends:
    """The part of x in a function's domain, and whether some of it is NaN or outside."""
    low = greater(x.low, x.dtype.type(least)) if x.whole.low < least else x.low
    high = lesser(x.high, x.dtype.type(most)) if x.whole.high > most else x.high
    return low, high, x.nan | x.may_be_below(least) | x.may_be_above(most)


def monotone(
    op: str,
    domain: tuple[float, float] = (-math.inf, math.inf),
    image: tuple[float, float] = (-math.inf, math.inf),
    rises: bool = True,
    keeps_sign: bool = False,
) -> Rule:
    def rule(out: Interval, x: Interval) -> Ends:
        first, last, nan = _within(x, *domain)
        low, high = widened(call(op, first if rises else last), call(op, last if rises else first))
        if x.on_host:  # A graph's ends are cut to these.
            least = 0 if keeps_sign and x.low >= 0 else image[0]
            most = 0 if keeps_sign and x.high <= 0 else image[1]
            low, high = greater(low, x.dtype.type(least)), lesser(high, x.dtype.type(most))
        return low, high, nan

    return rule


def exponential(op: str) -> Rule:
    plain = monotone(op, image=(0, math.inf))

    def rule(out: Interval, x: Interval) -> Ends:
        low, high, nan = plain(out, x)  # type: ignore[misc]
        return low, where(x.may_be_above(vanishing_point(op, x.dtype)), high, x.dtype.type(0)), nan

    return rule


def sqrt(out: Interval, x: Interval) -> Ends:
    """It is correctly rounded."""
    low, high, nan = _within(x, 0, math.inf)
    return call("sqrt", low), call("sqrt", high), nan


def _misses(x: Interval, angle: float, period: float) -> Any:
    """Whether x surely holds no angle + k * period."""

    def test(x: Interval) -> Any:
        first, last = widened(x.low * (1 / period), x.high * (1 / period), _errors(x.dtype)[0])
        return call("floor", last - angle / period) < first - angle / period

    return test(x.whole) or (not x.on_host and test(x))


def wave(op: str, peak: float) -> Rule:
    """sin or cos. Between a peak and a trough, the extremes are at the ends."""

    def rule(out: Interval, x: Interval) -> Ends:
        first, last, one = call(op, x.low), call(op, x.high), x.dtype.type(1)
        low, high = widened(lesser(first, last), greater(first, last))
        if x.on_host:
            low, high = greater(low, -one), lesser(high, one)
        low = where(_misses(x, peak + math.pi, 2 * math.pi), low, -one)
        return low, where(_misses(x, peak, 2 * math.pi), high, one), x.nan | x.may_be_infinite()

    return rule


def tan(out: Interval, x: Interval) -> Ends:
    (low, high), rises = widened(call("tan", x.low), call("tan", x.high)), _misses(x, math.pi / 2, math.pi)
    return where(rises, low, out.low), where(rises, high, out.high), x.nan | x.may_be_infinite()


def arctan2(out: Interval, y: Interval, x: Interval) -> Ends | None:
    return (*widened(x.dtype.type(-math.pi), x.dtype.type(math.pi)), x.nan | y.nan) if x.on_host else None


def hypot(out: Interval, x: Interval, y: Interval) -> Ends:
    """Of magnitudes. With an infinity, even NaN gives infinity."""
    low, high = widened(call("hypot", x.low, y.low), call("hypot", x.high, y.high))
    low = greater(low, x.dtype.type(0)) if x.on_host else low
    return low, where(x.nan | y.nan, out.high, high), x.nan | y.nan


def logaddexp(out: Interval, x: Interval, y: Interval) -> Ends:
    """Near 0 its two parts cancel, so the error is absolute."""
    low, high = call("logaddexp", x.low, y.low), call("logaddexp", x.high, y.high)
    return *widened(low, high, _errors(x.dtype)[0]), x.nan | y.nan


def power(out: Interval, x: Interval, y: Interval) -> Ends:
    """Monotone in each argument for a positive base, and in the base for an odd, positive exponent."""
    exponent = y.whole.low if y.whole.low == y.whole.high and not y.whole.nan else math.nan
    if exponent > 0 and exponent % 2 == 1:
        return *widened(call("power", x.low, y.low), call("power", x.high, y.low)), x.nan
    (bases, top_bases), (exponents, top_exponents) = x.ends(y.sign), y.ends(0)
    low = functools.reduce(lesser, [call("power", base, p) for base in bases for p in exponents])
    high = functools.reduce(greater, [call("power", base, p) for base in top_bases for p in top_exponents])
    low, high = widened(low, high)
    low = greater(low, x.dtype.type(0)) if x.on_host else low
    # -0 to a negative power may be -inf, and NaN to the power 0 is 1, as is 1 to the power NaN.
    is_negative = x.may_be_below(0)
    is_plain = no(is_negative | (x.may_be_at_most(0) & y.may_be_below(0)) | (x.nan & y.may_be_zero()) | y.nan)
    nan = x.nan | y.nan | (False if exponent % 1 == 0 else is_negative)
    return where(is_plain, low, out.low), where(is_plain, high, out.high), nan

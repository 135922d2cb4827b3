"""The rules for choices, comparisons and logic. rules.py says what a rule is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hmlp.ops.bounds.identities import surely_equal, surely_zero
from hmlp.ops.bounds.interval import Ends, Interval, Rule, extremes, greatest, is_anything, least
from hmlp.ops.bounds.terms import call, greater, lesser, no, where
from hmlp.ops.kinds import BOOL


def select(out: Interval, c: Interval, x: Interval, y: Interval) -> Ends:
    if out.dtype == BOOL:
        return (no(c.high) | x.low) & (c.low | y.low), (c.high & x.high) | (no(c.low) & y.high), False
    if c.whole.low == c.whole.high:
        taken = x if c.whole.low else y
        return taken.low, taken.high, taken.nan
    if c.op in ("less", "less_equal"):  # Python's min and max. They give y if either is NaN.
        if c.args[0] is x and c.args[1] is y:
            return lesser(x.low, y.low), where(x.nan, y.high, lesser(x.high, y.high)), y.nan
        if c.args[0] is y and c.args[1] is x:
            return where(x.nan, y.low, greater(x.low, y.low)), greater(x.high, y.high), y.nan
    low, high = y.low, y.high
    if not c.is_exact:
        low = where(c.high, least(out, [x.low, y.low]), low)
        high = where(c.high, greatest(out, [x.high, y.high]), high)
    return where(c.low, x.low, low), where(c.low, x.high, high), (c.high & x.nan) | (no(c.low) & y.nan)


def extreme(pick: Callable[[Any, Any], Any]) -> Rule:
    return lambda out, x, y: (pick(x.low, y.low), pick(x.high, y.high), x.nan | y.nan)


def extreme_of_numbers(pick: Callable[[Any, Any], Any]) -> Rule:
    """fmin or fmax: where one is NaN it gives the other."""

    def rule(out: Interval, x: Interval, y: Interval) -> Ends:
        low, high = pick(x.low, y.low), pick(x.high, y.high)
        for missing, other in ((x.nan, y), (y.nan, x)):
            low = where(missing, call("fmin", low, other.low), low)
            high = where(missing, call("fmax", high, other.high), high)
        return low, high, x.nan & y.nan

    return rule


def ordered(compare: Callable[[Any, Any], Any]) -> Rule:
    return lambda out, x, y: (no(x.hides_nan() | y.hides_nan()) & compare(x.high, y.low), compare(x.low, y.high), False)


def equal(out: Interval, x: Interval, y: Interval) -> Ends:
    if x.dtype.kind == "c":
        return surely_zero(x) & surely_zero(y), True, False
    is_unknown = any(is_anything(a) or (a.is_vague and (b.is_vague or b.is_exact)) for a, b in ((x, y), (y, x)))
    return surely_equal(x, y), is_unknown or (x.low <= y.high) & (y.low <= x.high), False


def opposite(low: Any, high: Any, nan: Any = False) -> Ends:
    return no(high), no(low), False


def bitwise(op: str, on_bools: Rule) -> Rule:
    def rule(out: Interval, x: Interval, y: Interval) -> Ends | None:
        if out.dtype == BOOL:
            return on_bools(out, x, y)
        low, high = out.low, out.high
        if x.on_host and (tops := [z.high for z in (x, y) if z.low >= 0]):
            if op == "bitwise_and" or len(tops) == 2:
                low, high = 0, min(tops) if op == "bitwise_and" else (1 << max(tops).bit_length()) - 1
        is_known, value = x.surely_one_value() & y.surely_one_value(), call(op, x.low, y.low)
        return where(is_known, value, low), where(is_known, value, high), False

    return rule


def invert(out: Interval, x: Interval) -> Ends:
    if x.dtype == BOOL:
        return opposite(x.low, x.high)
    ones = -1 if x.dtype.kind == "i" else extremes(x.dtype)[1]
    return ones - x.high, ones - x.low, False

"""The rules for roundings, whole quotients, shifts and casts. rules.py says what a rule is."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from hmlp.ops.bounds.interval import Ends, Interval, Rule, corners, on_host
from hmlp.ops.bounds.terms import Term, call, no, where
from hmlp.ops.kinds import BOOL


def stepped(op: str) -> Rule:
    return lambda out, x: (call(op, x.low), call(op, x.high), x.nan)


def rint(out: Interval, x: Interval) -> Ends:
    if x.is_float and not x.on_host:
        shifter = 1.5 / float(np.finfo(x.dtype).eps)  # Adding it rounds a small number, in fewer instructions.
        if -shifter / 4 < x.whole.low and x.whole.high < shifter / 4:
            term = x.low.writer.term(shifter, x.dtype)
            return x.low + term - term, x.high + term - term, x.nan
    return call("rint", x.low), call("rint", x.high), x.nan


def _has_whole_quotients(x: Interval, y: Interval) -> bool:
    """Whether y is positive and x // y is the floor of the exact quotient, which makes it monotone."""
    x, y = x.whole, y.whole
    if not x.is_float:
        return y.low > 0
    return bool(0 < y.low <= y.high < math.inf and max(-x.low, x.high) / y.low < 1 / 16 / np.finfo(x.dtype).eps)


def floor_divide(out: Interval, x: Interval, y: Interval) -> Ends | None:
    if not _has_whole_quotients(x, y):
        return None
    return *corners(out, functools.partial(call, "floor_divide"), x, 1, y, -x.sign), x.nan | y.nan


def remainder(out: Interval, x: Interval, y: Interval) -> Ends | None:
    if not y.whole.low > 0:
        return None
    low, high = on_host(0, x.dtype), y.high if x.is_float else y.high - 1
    if _has_whole_quotients(x, y):
        rises = y.surely_one_value() & (call("floor_divide", x.low, y.low) == call("floor_divide", x.high, y.low))
        low, high = (
            where(rises, call("remainder", x.low, y.low), low),
            where(rises, call("remainder", x.high, y.low), high),
        )
    return low, high, x.nan | y.nan | x.may_be_infinite()


def shift(op: str, direction: int) -> Rule:
    def rule(out: Interval, x: Interval, count: Interval) -> Ends | None:
        if not 0 <= count.whole.low <= count.whole.high < 8 * x.dtype.itemsize:
            return None
        return *corners(out, functools.partial(call, op), x, 1, count, direction * x.sign), False

    return rule


def cast(out: Interval, x: Interval) -> Ends | None:
    dtype = out.dtype
    if dtype == BOOL:
        return no(x.may_be_zero()), x.nan | x.may_be_below(0) | x.may_be_above(0), False
    if x.is_float and dtype.kind != "f" and not x.whole.surely_finite():
        return None

    def converted(end: Any) -> Any:
        if type(end) is Term:
            return end.writer.write("cast", dtype, (end.node,))
        return x.dtype.type(end).astype(dtype) if dtype.kind == "f" else int(end)

    return converted(x.low), converted(x.high), x.nan

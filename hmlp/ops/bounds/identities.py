"""Proves from a node's structure that it is 0, or equal to another, without bounding all that it is made of.

`select(r2 < 4, force, 0)` is 0 wherever `r2` is at least 4, whatever the force may be.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.ops.bounds.interval import Interval
from hmlp.ops.bounds.terms import is_false, no

_DEEPEST = 60  # To stay within Python's stack.
_KEEP_ZERO = "negative absolute sqrt cbrt sign cast real imag sin tan arcsin arctan sinh tanh arcsinh expm1 log1p erf"
_CHOICES = ("select", "minimum", "maximum", "fmin", "fmax")
_GIVEN = ("input", "load")

Zero = Callable[[Interval], Any]


def vanishing_point(op: str, dtype: np.dtype) -> Any:
    """From this argument down, exp or exp2 is a quarter of the least subnormal number or less, and gives 0."""
    info = np.finfo(dtype)
    return dtype.type((info.minexp - info.nmant - 2) * (math.log(2) if op == "exp" else 1))


def _by_ends(x: Interval) -> Any:
    return no(x.nan | x.may_be_below(0) | x.may_be_above(0))


def _provided(first: Any, second: Callable[[], Any]) -> Any:
    return False if is_false(first) else first & second()


def _product(zero: Zero, x: Interval, y: Interval) -> Any:
    return zero(x) if x is y else _provided(zero(x), y.surely_finite) | _provided(zero(y), x.surely_finite)


def _summand(zero: Zero, x: Interval) -> Any:
    """A coordinate's range may well end at 0, but x - y is not worth a test."""
    return False if x.op == "input" and x.is_float and not is_zero(x) else zero(x)


def _sum(zero: Zero, node: Interval, x: Interval, y: Interval) -> Any:
    are_opposed = x.sign * y.sign == (-1 if node.op == "add" else 1)
    if are_opposed and node.sign and (x.op in _CHOICES or y.op in _CHOICES):  # As in 1 - min(r, 1).
        return _by_ends(node)
    return _provided(_summand(zero, x), lambda: _summand(zero, y))


def _extreme(zero: Zero, node: Interval, x: Interval, y: Interval) -> Any:
    def loses(z: Interval) -> Any:
        return no(z.nan | (z.may_be_above(0) if "max" in node.op else z.may_be_below(0)))

    return _provided(zero(x), lambda: loses(y)) | _provided(zero(y), lambda: loses(x))


def _underflows(zero: Zero, node: Interval, x: Interval) -> Any:
    return no(x.nan | x.may_be_above(vanishing_point(node.op, node.dtype)))


# Each takes the test for an argument, the node and its arguments.
_ZERO: dict[str, Callable[..., Any]] = {
    "select": lambda zero, _, c, x, y: (no(c.high) | zero(x)) & (c.low | zero(y)),
    "complex": lambda zero, _, x, y: zero(x) & zero(y),
    **dict.fromkeys(_KEEP_ZERO.split(), lambda zero, _, x: zero(x)),
    "multiply": lambda zero, _, x, y: _product(zero, x, y),
    "fma": lambda zero, _, x, y, z: _provided(_summand(zero, z), lambda: _product(zero, x, y)),
    "divide": lambda zero, _, x, y: _provided(zero(x), lambda: no(y.nan | y.may_be_zero())),
    "power": lambda zero, _, x, y: _provided(zero(x), lambda: no(y.nan | y.may_be_at_most(0))),
    **dict.fromkeys(("add", "subtract"), _sum),
    **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _extreme),
    **dict.fromkeys(("exp", "exp2"), _underflows),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda zero, node, x: _by_ends(node)),
}
_FOR_EVERY_DTYPE = ("select", "complex", "cast", "negative")


def is_zero(x: Interval) -> bool:
    """Throughout the whole problem."""
    whole = x.whole
    return bool(whole.low == 0 and whole.high == 0 and not whole.nan)


def surely_zero(x: Interval, depth: int = 0) -> Any:
    if x.zero is None:
        x.zero = _surely_zero(x, depth)
    return x.zero


def _surely_zero(x: Interval, depth: int) -> Any:
    whole, kind = x.whole, x.dtype.kind
    if is_zero(x):
        return True
    if depth == _DEEPEST or (kind != "c" and not whole.low <= 0 <= whole.high):
        return False
    has_rule = x.op in _FOR_EVERY_DTYPE or (x.op in _ZERO if kind == "f" else x.op == "multiply" and kind != "c")
    if has_rule and not x.is_exact and kind != "b":
        return _ZERO[x.op](lambda arg: surely_zero(arg, depth + 1), x, *x.args)
    if kind == "b":
        return no(x.high)
    if kind == "c" or x.is_vague:
        return False
    # Floats that are given, such as weights, are tested only if their range ends at 0, which shows that some are 0.
    is_worth_it = kind != "f" or (x.sign and (x.is_exact or x.op in _GIVEN))
    return _by_ends(x) if is_worth_it else False


def surely_equal(x: Interval, y: Interval) -> Any:
    for new, old in ((x, y), (y, x)):
        if is_zero(old) and not x.on_host and new.op not in _GIVEN:
            return surely_zero(new)
        if new.op in _CHOICES and any(arg is old for arg in new.args[-2:]):  # A step of a fold leaves its state.
            return no(old.nan) & _picks(new, old)
    if x is y:
        return no(x.nan)
    if x.is_vague or y.is_vague:
        return False
    return no(x.hides_nan() | y.hides_nan()) & (x.high <= y.low) & (y.high <= x.low)


def _picks(choice: Interval, old: Interval) -> Any:
    first, second = choice.args[-2:]
    if choice.op == "select":
        return choice.args[0].low if first is old else no(choice.args[0].high)
    other = second if first is old else first
    if other.is_vague:
        return False
    return no(other.nan) & (other.high <= old.low if "max" in choice.op else old.high <= other.low)

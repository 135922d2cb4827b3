"""The interval of each op, from those of its arguments.

A rule takes `out` and the arguments, and gives (low, high, nan), or None if it knows nothing. `out` is what is
already known of the result: anything on the host, and in a graph its range over the whole problem. An end that
comes out as NaN means unknown, and becomes that of `out`.

The bounds are on the computed values. Rounding to nearest is monotone, so the op itself, in its own dtype, gives
them for all but the elementary functions.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hmlp.ops.bounds import choices, curves, steps
from hmlp.ops.bounds.curves import monotone
from hmlp.ops.bounds.interval import Ends, Interval, Rule, corners, extremes, is_anything, on_host
from hmlp.ops.bounds.terms import Term, Writer, call, greater, is_false, lesser, no, where
from hmlp.ops.kinds import BOOL

_SIGNED = ("negative", "multiply", "divide", "cast")  # Their magnitude follows from their arguments'.


# Sums and products


def _cancels(x: Interval, y: Interval, sign: int) -> Any:
    """Whether x + sign * y may be NaN."""
    if not x.is_float:
        return False
    up, down = y.may_be_at_least(math.inf), y.may_be_at_most(-math.inf)
    up, down = (up, down) if sign > 0 else (down, up)
    return x.nan | y.nan | (x.may_be_at_most(-math.inf) & up) | (x.may_be_at_least(math.inf) & down)


def _zero_times_infinity(x: Interval, y: Interval) -> Any:
    nan = x.nan | y.nan
    for first, second in ((x, y), (y, x)) if x is not y else ():
        if not is_false(infinite := first.may_be_infinite()):
            nan = nan | (infinite & second.may_be_zero())
    return nan


def _factors(x: Interval, y: Interval) -> tuple[Interval, Interval]:
    """Factors with the same product, in which a square shows: t * t is |t| * |t|, and t * w * t is |t| * w * |t|."""
    if x is y:
        return magnitude(x), magnitude(x)
    for product, t in ((x, y), (y, x)):
        if product.op == "multiply" and t.sign <= 0 and (product.args[0] is t) != (product.args[1] is t):
            return applied("multiply", t.dtype, (magnitude(t), product.args[product.args[0] is t])), magnitude(t)
    return x, y


def _multiply(out: Interval, x: Interval, y: Interval) -> Ends:
    x, y = _factors(x, y)
    return *corners(out, operator.mul, x, y.sign, y, x.sign), _zero_times_infinity(x, y)


def _fma(out: Interval, x: Interval, y: Interval, z: Interval) -> Ends:
    if x.on_host:  # It has no fma. The product before rounding is within one step of the rounded one.
        product = Interval(x.dtype, *_multiply(out, x, y))
        if x.is_float:
            product.low, product.high, _ = _cut(out, product.low, product.high, False)
            product.low = product.low and np.nextafter(product.low, out.low)
            product.high = product.high and np.nextafter(product.high, out.high)
        return product.low + z.low, product.high + z.high, _cancels(product, z, 1)
    nan = out.nan and _cancels(applied("multiply", x.dtype, (x, y)), z, 1)
    x, y = _factors(x, y)
    bottom, top = (lambda a, b: call("fma", a, b, z.low)), (lambda a, b: call("fma", a, b, z.high))
    return *corners(out, bottom, x, y.sign, y, x.sign, top), nan


def _divide(out: Interval, x: Interval, y: Interval) -> Ends:
    """A divisor of 0 may have either sign."""
    (low, high), pole = corners(out, operator.truediv, x, y.sign, y, -x.sign), y.may_be_zero()
    nan = x.nan | y.nan | (pole & x.may_be_zero()) | (x.may_be_infinite() & y.may_be_infinite())
    return where(pole, out.low, low), where(pole, out.high, high), nan


# Magnitudes


def magnitude(x: Interval) -> Interval:
    """The interval of |x|. It may stay away from 0 although x has both signs: see `_least_wrapped`."""
    if x.sign > 0:
        return x
    if x.magnitude is None:
        x.magnitude = applied("absolute", x.dtype, (x,), whole=None if x.on_host else magnitude(x.whole))
    return x.magnitude


def _absolute(out: Interval, x: Interval) -> Ends:
    if x.sign:
        return (x.low, x.high, x.nan) if x.sign > 0 else (-x.high, -x.low, x.nan)
    if not x.on_host and _is_wrapped(x):
        low = greater(_least_wrapped(x), out.low)
    else:
        low = greater(greater(x.low, -x.high), on_host(0, x.dtype))
    return low, greater(-x.low, x.high), x.nan


def _is_wrapped(x: Interval, depth: int = 4) -> bool:
    """Whether x is a difference in a periodic box, or a multiple of one."""
    if x.is_exact or x.is_vague or not x.is_float:
        return False
    if x.op == "fma" and x.attr == "wrap":
        minus_period, turns, d = x.args
        if turns.op != "rint" or turns.args[0].op != "multiply":
            return False
        scaled, inverse = turns.args[0].args
        return scaled is d and minus_period.is_exact and inverse.is_exact and inverse.sign > 0
    return depth > 0 and x.op in (*_SIGNED, "select") and any(_is_wrapped(arg, depth - 1) for arg in x.args)


def _least_wrapped(x: Interval) -> Any:
    """A lower bound on |x| for x = d - L * turns, which rises with d, and drops from L / 2 to -L / 2 at each turn.

    Across one drop, x is at least its first value before it and at most its last value after it.
    """
    if x.op == "select":  # A coordinate that has no period is not wrapped.
        return applied(x.op, x.dtype, (x.args[0], *map(magnitude, x.args[1:])), writer=x.low.writer).low
    if x.op in _SIGNED:
        sizes = tuple(map(magnitude, x.args))
        return sizes[0].low if x.op == "negative" else applied(x.op, x.dtype, sizes).low
    if (quick := _least_by_centres(x)) is not None:
        return quick
    minus_period, turns, d = x.args
    first, last = call("fma", minus_period.low, turns.low, d.low), call("fma", minus_period.low, turns.high, d.high)
    drops = turns.high - turns.low
    least = where(drops == 0, greater(first, -last), where(drops <= 1, lesser(first, -last), 0))
    return where(x.nan, 0, least)


def _least_by_centres(x: Interval) -> Any:
    """The same in a third of the instructions, for a difference of points that lie near enough to the box.

    The distance to the nearest multiple of L changes no faster than d, so it is at least that of the middle of d
    less half its width. `slack` covers every rounding, here and in x itself.
    """
    minus_period, turns, d = x.args
    if d.op != "subtract" or x.whole.nan:
        return None
    inverse, real = turns.args[0].args[1], x.dtype.type
    reach = sum(max(-float(each.whole.low), float(each.whole.high)) for each in (*d.args, minus_period))
    slack = 16 * float(np.finfo(real).eps) * reach + 16 * float(np.finfo(real).smallest_normal)
    is_inverse = abs(float(minus_period.whole.low) * float(inverse.whole.low) + 1) <= 2 * float(np.finfo(real).eps)
    is_one_period = minus_period.whole.low == minus_period.whole.high and inverse.whole.low == inverse.whole.high
    if not (
        is_one_period and is_inverse and slack < -1e-3 * minus_period.whole.high and reach < np.finfo(real).max / 4
    ):
        return None
    left, right = (each.low if each.is_exact else (each.low + each.high) * real(0.5) for each in d.args)
    half = sum([(each.high - each.low) * real(0.5) for each in d.args if not each.is_exact], real(slack))
    middle = left - right
    return abs(call("fma", minus_period.low, call("rint", middle * inverse.low), middle)) - half


def _copysign(out: Interval, x: Interval, y: Interval) -> Ends:
    size = magnitude(x)
    low = where(y.nan | y.may_be_at_most(0), -size.high, size.low)
    return low, where(y.nan | y.may_be_at_least(0), size.high, -size.low), x.nan


def _power(out: Interval, x: Interval, y: Interval) -> Ends | None:
    if not x.is_float:
        return None
    is_even = y.whole.low == y.whole.high and y.whole.low % 2 == 0
    return curves.power(out, magnitude(x) if is_even else x, y)


# The table

_UNIT, _POSITIVE = (-1, 1), (0, math.inf)
_COSH = monotone("cosh", image=_POSITIVE)

RULES: dict[str, Rule] = {
    "add": lambda out, x, y: (x.low + y.low, x.high + y.high, _cancels(x, y, 1)),
    "subtract": lambda out, x, y: (x.low - y.high, x.high - y.low, _cancels(x, y, -1)),
    "negative": lambda out, x: (-x.high, -x.low, x.nan),
    "multiply": _multiply,
    "fma": _fma,
    "divide": _divide,
    "sqrt": curves.sqrt,
    "cast": steps.cast,
    "absolute": _absolute,
    "copysign": _copysign,
    "select": choices.select,
    "minimum": choices.extreme(lesser),
    "maximum": choices.extreme(greater),
    "fmin": choices.extreme_of_numbers(lesser),
    "fmax": choices.extreme_of_numbers(greater),
    "less": choices.ordered(operator.lt),
    "less_equal": choices.ordered(operator.le),
    "equal": choices.equal,
    "not_equal": lambda out, x, y: choices.opposite(*choices.equal(out, x, y)),
    "isnan": lambda out, x: (False, x.nan, False),
    "isinf": lambda out, x: (False, x.may_be_infinite(), False),
    "isfinite": lambda out, x: (x.surely_finite(), True, False),
    "signbit": lambda out, x: (no(x.nan | x.may_be_at_least(0)), x.nan | x.may_be_at_most(0), False),
    "bitwise_and": choices.bitwise("bitwise_and", lambda out, x, y: (x.low & y.low, x.high & y.high, False)),
    "bitwise_or": choices.bitwise("bitwise_or", lambda out, x, y: (x.low | y.low, x.high | y.high, False)),
    "bitwise_xor": choices.bitwise("bitwise_xor", lambda out, x, y: choices.opposite(*choices.equal(out, x, y))),
    "invert": choices.invert,
    "bitwise_count": lambda out, x: (0, 8 * x.dtype.itemsize, False) if x.on_host else None,
    "left_shift": steps.shift("left_shift", 1),
    "right_shift": steps.shift("right_shift", -1),
    "floor_divide": steps.floor_divide,
    "remainder": steps.remainder,
    "fmod": lambda out, x, y: steps.remainder(out, x, y) if x.sign > 0 else None,
    "rint": steps.rint,
    **{op: steps.stepped(op) for op in ("floor", "ceil", "trunc", "sign")},
    **{op: curves.exponential(op) for op in ("exp", "exp2")},
    **{op: monotone(op, domain=_POSITIVE) for op in ("log", "log2", "log10")},
    **{op: monotone(op, keeps_sign=True) for op in ("cbrt", "expm1", "sinh", "arcsinh", "arctan")},
    **{op: monotone(op, image=_UNIT, keeps_sign=True) for op in ("tanh", "erf")},
    **{op: monotone(op, domain=_UNIT, keeps_sign=True) for op in ("arcsin", "arctanh")},
    "log1p": monotone("log1p", domain=(-1, math.inf), keeps_sign=True),
    "arccos": monotone("arccos", domain=_UNIT, image=_POSITIVE, rises=False),
    "arccosh": monotone("arccosh", domain=(1, math.inf), image=_POSITIVE),
    "erfc": monotone("erfc", image=(0, 2), rises=False),
    "cosh": lambda out, x: _COSH(out, magnitude(x)),
    "hypot": lambda out, x, y: curves.hypot(out, magnitude(x), magnitude(y)),
    "power": _power,
    "logaddexp": curves.logaddexp,
    "sin": curves.wave("sin", math.pi / 2),
    "cos": curves.wave("cos", 0),
    "tan": curves.tan,
    "arctan2": curves.arctan2,
}


# Applying a rule

# Without NaN, the ends of these lie within the whole problem's by themselves. Those of the others are cut to fit.
_TIGHT = frozenset(
    """
    add subtract negative multiply fma divide sqrt cast absolute select minimum maximum fmin fmax
    invert left_shift right_shift floor_divide rint floor ceil trunc sign
    """.split()
)
# If one argument of these may be anything, so may the result.
_SPREAD = frozenset("add subtract multiply fma less less_equal".split())
_EQUALITIES = ("equal", "not_equal")


def _cut(out: Interval, low: Any, high: Any, nan: Any) -> Ends:
    return greater(low, out.low), lesser(high, out.high), nan


@functools.cache
def _anything(dtype: np.dtype) -> Interval:
    return Interval(dtype, *extremes(dtype))


def _rule(op: str, dtype: np.dtype, args: Sequence[Interval]) -> Rule | None:
    is_complex = dtype.kind == "c" or (args[-1].dtype.kind == "c" and op not in _EQUALITIES)
    return None if is_complex else RULES.get(op)


def _on_host(op: str, dtype: np.dtype, args: Sequence[Interval]) -> Interval:
    out, rule = _anything(dtype), _rule(op, dtype, args)
    ends = rule and rule(out, *args)
    if ends and dtype.kind == "f":
        return Interval(dtype, *_cut(out, *ends))
    if ends and out.low <= ends[0] <= ends[1] <= out.high:
        return Interval(dtype, ends[0], ends[1], False)
    found = Interval(dtype, out.low, out.high, out.nan)
    found.is_vague = True  # It has no rule, or is an integer that may overflow.
    return found


def exact(term: Term, whole: Interval) -> Interval:
    is_known = term.dtype == BOOL and whole.low == whole.high
    end = bool(whole.low) if is_known else term
    nan = term.writer.write("isnan", BOOL, (term.node,)) if whole.nan and whole.is_float else bool(whole.nan)
    found = Interval(term.dtype, end, end, nan, whole)
    found.is_exact = True
    return found


def bounded(writer: Writer, whole: Interval, ends: Ends | None) -> Interval:
    """An interval in a graph, with those ends or else the whole problem's."""
    dtype = whole.dtype
    low, high, nan = ends or (whole.low, whole.high, whole.nan)
    if dtype == BOOL and whole.low == whole.high:
        return exact(writer.term(whole.low, BOOL), whole)
    if dtype.kind not in "bc":
        low, high = writer.term(low, dtype), writer.term(high, dtype)
    found = Interval(dtype, low, high, nan if whole.nan else False, whole)
    found.is_vague = ends is None or (dtype == BOOL and is_false(low) and is_false(no(high)))
    return found


def _in_graph(writer: Writer, op: str, args: Sequence[Interval], attr: Any, whole: Interval) -> Interval:
    dtype = whole.dtype
    if all([x.is_exact for x in args]):
        nodes = tuple([writer.lift(x.low, x.dtype) for x in args])
        return exact(writer.write(op, dtype, nodes, None if op == "exp" else attr), whole)
    rule = _rule(op, dtype, args)
    if rule is None or whole.is_vague or (dtype == BOOL and whole.low == whole.high):
        return bounded(writer, whole, None)
    if any([x.is_vague for x in args]) and op not in _EQUALITIES:
        is_logic = dtype == BOOL and args[-1].dtype == BOOL  # `exact & vague` may still be surely false.
        if not is_logic and all([x.is_vague or x.is_exact for x in args]):
            return bounded(writer, whole, None)
        if op in _SPREAD and any(map(is_anything, args)):
            return bounded(writer, whole, None)
    ends = rule(whole, *args)
    if ends and dtype != BOOL and (op not in _TIGHT or whole.nan or any([x.whole.nan for x in args])):
        ends = _cut(whole, *ends)
    return bounded(writer, whole, ends)


def applied(
    op: str,
    dtype: np.dtype,
    args: tuple[Interval, ...],
    attr: Any = None,
    whole: Interval | None = None,
    writer: Writer | None = None,
) -> Interval:
    """The interval of a node that depends on its arguments alone. `whole` saves finding that again."""
    if args[0].on_host:
        found = _on_host(op, dtype, args)
    else:
        whole = whole or applied(op, dtype, tuple([x.whole for x in args]), attr)
        found = _in_graph(writer or args[0].low.writer, op, args, attr, whole)
    found.op, found.args, found.attr = op, args, attr
    return found

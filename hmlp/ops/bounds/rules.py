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
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hmlp.ops.bounds import curves
from hmlp.ops.bounds.curves import Ends, Rule, monotone
from hmlp.ops.bounds.identities import surely_equal, surely_zero
from hmlp.ops.bounds.interval import Interval, extremes, on_host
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


def _least(out: Interval, values: Sequence[Any]) -> Any:
    """NaN if any is."""
    return functools.reduce(functools.partial(call, "minimum") if out.nan else lesser, values)


def _greatest(out: Interval, values: Sequence[Any]) -> Any:
    return functools.reduce(functools.partial(call, "maximum") if out.nan else greater, values)


def _corners(
    out: Interval, f: Callable[..., Any], x: Interval, x_direction: int, y: Interval, y_direction: int, top: Any = None
) -> tuple[Any, Any]:
    """The extremes of an f that is monotone in each argument. `top` takes its place for the upper one."""
    (xs, top_xs), (ys, top_ys) = x.ends(x_direction), y.ends(y_direction)
    low = _least(out, [f(a, b) for a in xs for b in ys])
    return low, _greatest(out, [(top or f)(a, b) for a in top_xs for b in top_ys])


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
    return *_corners(out, operator.mul, x, y.sign, y, x.sign), _zero_times_infinity(x, y)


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
    return *_corners(out, bottom, x, y.sign, y, x.sign, top), nan


def _divide(out: Interval, x: Interval, y: Interval) -> Ends:
    """A divisor of 0 may have either sign."""
    (low, high), pole = _corners(out, operator.truediv, x, y.sign, y, -x.sign), y.may_be_zero()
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
    return depth > 0 and x.op in _SIGNED and any(_is_wrapped(arg, depth - 1) for arg in x.args)


def _least_wrapped(x: Interval) -> Any:
    """A lower bound on |x| for x = d - L * turns, which rises with d, and drops from L / 2 to -L / 2 at each turn.

    Across one drop, x is at least its first value before it and at most its last value after it.
    """
    if x.op in _SIGNED:
        sizes = tuple(map(magnitude, x.args))
        return sizes[0].low if x.op == "negative" else applied(x.op, x.dtype, sizes).low
    minus_period, turns, d = x.args
    first, last = call("fma", minus_period.low, turns.low, d.low), call("fma", minus_period.low, turns.high, d.high)
    drops = turns.high - turns.low
    least = where(drops == 0, greater(first, -last), where(drops <= 1, lesser(first, -last), 0))
    return where(x.nan, 0, least)


def _copysign(out: Interval, x: Interval, y: Interval) -> Ends:
    size = magnitude(x)
    low = where(y.nan | y.may_be_at_most(0), -size.high, size.low)
    return low, where(y.nan | y.may_be_at_least(0), size.high, -size.low), x.nan


def _power(out: Interval, x: Interval, y: Interval) -> Ends | None:
    if not x.is_float:
        return None
    is_even = y.whole.low == y.whole.high and y.whole.low % 2 == 0
    return curves.power(out, magnitude(x) if is_even else x, y)


# Choices


def _select(out: Interval, c: Interval, x: Interval, y: Interval) -> Ends:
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
        low = where(c.high, _least(out, [x.low, y.low]), low)
        high = where(c.high, _greatest(out, [x.high, y.high]), high)
    return where(c.low, x.low, low), where(c.low, x.high, high), (c.high & x.nan) | (no(c.low) & y.nan)


def _extreme(pick: Callable[[Any, Any], Any]) -> Rule:
    return lambda out, x, y: (pick(x.low, y.low), pick(x.high, y.high), x.nan | y.nan)


def _extreme_of_numbers(pick: Callable[[Any, Any], Any]) -> Rule:
    """fmin or fmax: where one is NaN it gives the other."""

    def rule(out: Interval, x: Interval, y: Interval) -> Ends:
        low, high = pick(x.low, y.low), pick(x.high, y.high)
        for missing, other in ((x.nan, y), (y.nan, x)):
            low = where(missing, call("fmin", low, other.low), low)
            high = where(missing, call("fmax", high, other.high), high)
        return low, high, x.nan & y.nan

    return rule


# Comparisons and logic


def _ordered(compare: Callable[[Any, Any], Any]) -> Rule:
    return lambda out, x, y: (no(x.hides_nan() | y.hides_nan()) & compare(x.high, y.low), compare(x.low, y.high), False)


def _equal(out: Interval, x: Interval, y: Interval) -> Ends:
    if x.dtype.kind == "c":
        return surely_zero(x) & surely_zero(y), True, False
    return surely_equal(x, y), _is_anything(x) or _is_anything(y) or (x.low <= y.high) & (y.low <= x.high), False


def _opposite(low: Any, high: Any, nan: Any = False) -> Ends:
    return no(high), no(low), False


def _bitwise(op: str, on_bools: Rule) -> Rule:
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


def _invert(out: Interval, x: Interval) -> Ends:
    if x.dtype == BOOL:
        return _opposite(x.low, x.high)
    ones = -1 if x.dtype.kind == "i" else extremes(x.dtype)[1]
    return ones - x.high, ones - x.low, False


# Whole numbers


def _stepped(op: str) -> Rule:
    return lambda out, x: (call(op, x.low), call(op, x.high), x.nan)


def _rint(out: Interval, x: Interval) -> Ends:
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


def _floor_divide(out: Interval, x: Interval, y: Interval) -> Ends | None:
    if not _has_whole_quotients(x, y):
        return None
    return *_corners(out, functools.partial(call, "floor_divide"), x, 1, y, -x.sign), x.nan | y.nan


def _remainder(out: Interval, x: Interval, y: Interval) -> Ends | None:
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


def _shift(op: str, direction: int) -> Rule:
    def rule(out: Interval, x: Interval, count: Interval) -> Ends | None:
        if not 0 <= count.whole.low <= count.whole.high < 8 * x.dtype.itemsize:
            return None
        return *_corners(out, functools.partial(call, op), x, 1, count, direction * x.sign), False

    return rule


def _cast(out: Interval, x: Interval) -> Ends | None:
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
    "cast": _cast,
    "absolute": _absolute,
    "copysign": _copysign,
    "select": _select,
    "minimum": _extreme(lesser),
    "maximum": _extreme(greater),
    "fmin": _extreme_of_numbers(lesser),
    "fmax": _extreme_of_numbers(greater),
    "less": _ordered(operator.lt),
    "less_equal": _ordered(operator.le),
    "equal": _equal,
    "not_equal": lambda out, x, y: _opposite(*_equal(out, x, y)),
    "isnan": lambda out, x: (False, x.nan, False),
    "isinf": lambda out, x: (False, x.may_be_infinite(), False),
    "isfinite": lambda out, x: (x.surely_finite(), True, False),
    "signbit": lambda out, x: (no(x.nan | x.may_be_at_least(0)), x.nan | x.may_be_at_most(0), False),
    "bitwise_and": _bitwise("bitwise_and", lambda out, x, y: (x.low & y.low, x.high & y.high, False)),
    "bitwise_or": _bitwise("bitwise_or", lambda out, x, y: (x.low | y.low, x.high | y.high, False)),
    "bitwise_xor": _bitwise("bitwise_xor", lambda out, x, y: _opposite(*_equal(out, x, y))),
    "invert": _invert,
    "bitwise_count": lambda out, x: (0, 8 * x.dtype.itemsize, False) if x.on_host else None,
    "left_shift": _shift("left_shift", 1),
    "right_shift": _shift("right_shift", -1),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": lambda out, x, y: _remainder(out, x, y) if x.sign > 0 else None,
    "rint": _rint,
    **{op: _stepped(op) for op in ("floor", "ceil", "trunc", "sign")},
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


def _is_anything(x: Interval) -> bool:
    return x.is_vague and (x.whole.low, x.whole.high) == extremes(x.dtype)[:2]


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
    if dtype == BOOL:
        low, high = (True, True) if whole.low else (low, high) if whole.high else (False, False)
    elif dtype.kind != "c":
        low, high = writer.term(low, dtype), writer.term(high, dtype)
    found = Interval(dtype, low, high, nan if whole.nan else False, whole)
    found.is_vague = ends is None or (dtype == BOOL and type(low) is not Term and type(high) is not Term)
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
        has_no_box = dtype != BOOL or args[-1].dtype != BOOL
        if has_no_box and all([x.is_vague or x.is_exact for x in args]):
            return bounded(writer, whole, None)
        if op in _SPREAD and any(map(_is_anything, args)):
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

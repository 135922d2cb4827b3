"""NumPy's ufuncs on symbols, in terms of the graph's operations."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.ops import kinds
from hmlp.ops.bessel import BESSEL
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.graph import UFUNCS
from hmlp.ops.kinds import COMPUTED, RANGE
from hmlp.ops.recorder import Recorder, Value, kind_of

# As (the graph's comparison, whether the arguments swap).
COMPARISONS = {
    "less": ("less", False),
    "less_equal": ("less_equal", False),
    "greater": ("less", True),
    "greater_equal": ("less_equal", True),
    "equal": ("equal", False),
    "not_equal": ("equal", False),
}
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
_ON_BOOLS = dict.fromkeys(["add", "maximum", "fmax"], "bitwise_or") | dict.fromkeys(
    ["multiply", "minimum", "fmin"], "bitwise_and"
)
_BY_CONSTANT = frozenset("floor_divide remainder fmod left_shift right_shift".split())
_REAL_ONLY = frozenset("erf erfc gamma gammaln expit logit ndtr xlogy xlog1py".split())


def apply(r: Recorder, ufunc: np.ufunc, *args: Any) -> Any:
    """The ufunc of symbols and plain numbers."""
    r.check_size()
    name = ufunc.__name__
    if name in COMPARISONS:
        return r.symbol(compare(r, ufunc, *args), "bool_")
    if name in _LOGICAL:
        return r.symbol(_logic(r, _LOGICAL[name], *map(r.truth, args)), "bool_")
    if name == "logical_not":
        return r.symbol(r.negate(r.truth(args[0])), "bool_")
    if name == "divmod":
        return apply(r, np.floor_divide, *args), apply(r, np.remainder, *args)
    if name == "modf":
        x = r.symbol(r.convert(args[0], kind := kinds.resolve(np.rint, (kind_of(args[0]),))[1]), kind)
        return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)
    if name not in UFUNCS and name not in _DERIVED:
        r.refuse(f"{name} has no vector form")
    loop, result = kinds.resolve(ufunc, tuple([kind_of(x) for x in args]))
    kind = loop[0]
    if name in _REAL_ONLY and COMPUTED[kind].kind == "c":
        r.refuse(f"{name} of a complex number has no vector form")
    if name in ("power", "float_power"):
        return r.symbol(power(r, args[0], args[1], kind), result)
    if name in _BY_CONSTANT and kind in RANGE:
        return r.symbol(r.math(name, r.convert(args[0], kind), divisor(r, args[1], kind)), result)
    nodes = [r.convert(x, kind) for x in args]
    if kind in RANGE:
        if name in ("isnan", "isinf", "isfinite"):
            return r.symbol(TRUE if name == "isfinite" else FALSE, result)
        if name in ("floor", "ceil", "trunc") or (name == "absolute" and RANGE[kind][0] == 0):
            return r.symbol(nodes[0], result)
        if kind == "bool_":
            return r.symbol(_logic(r, _ON_BOOLS.get(name, name), *nodes), result)
    if name in _DERIVED:
        return r.symbol(_DERIVED[name](r, *nodes), result)
    return r.symbol(r.emit(name, COMPUTED[result], tuple(nodes)), result)


def is_standard(ufunc: np.ufunc) -> bool:
    """Whether the ufunc is the one that NumPy or scipy.special has under its name."""
    return any(vars(m).get(ufunc.__name__) is ufunc for m in (np, sys.modules.get("scipy.special", np)))


def _logic(r: Recorder, name: str, *nodes: int) -> int:
    if name == "invert":
        return r.negate(*nodes)
    if name == "bitwise_xor":
        return r.test(name, *nodes)
    return r.both(*nodes) if name == "bitwise_and" else r.either(*nodes)


def compare(r: Recorder, ufunc: np.ufunc, x: Any, y: Any) -> int:
    op, swap = COMPARISONS[ufunc.__name__]
    if swap:
        x, y = y, x
    pair = kind_of(x), kind_of(y)
    if pair[0] in RANGE and pair[1] in RANGE:
        node = r.compare_integers(op, x, y)
    else:
        kind = kinds.promote(*pair)
        node = r.test(op, r.force(x, kind), r.force(y, kind))
    return r.negate(node) if ufunc is np.not_equal else node


def divisor(r: Recorder, x: Any, kind: str) -> int:
    """An integer divisor or shift count. A constant one is compiled in, which makes it far cheaper."""
    if isinstance(x, Value) or not kinds.within((int(x), int(x)), kind):
        return r.convert(x, kind)
    return r.const(int(x), COMPUTED[kind])


# Products and roots for these stay within 4 ulp, and overflow only where the power does.
_SMALL_EXPONENTS = {"f": (-3, -2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4), "c": (1, 2, 3)}


def power(r: Recorder, base: Any, exponent: Any, kind: str) -> int:
    x = r.convert(base, kind)
    known = not isinstance(exponent, Value)
    if kind in RANGE:
        if known and 0 <= exponent <= 64:
            return _repeated(r, x, int(exponent))
        y = r.convert(exponent, kind)
        r.fault(r.signed(exponent), ValueError, "integers to negative integer powers are not allowed")
        return r.math("power", x, y)
    if not known or exponent not in _SMALL_EXPONENTS[COMPUTED[kind].kind]:
        return r.math("power", x, r.convert(exponent, kind))
    small = float(exponent.real)
    whole = int(abs(small))
    if small == -3:
        return _inverse_product(r, _repeated(r, x, 2), x)
    if small.is_integer():
        return _repeated(r, x if small >= 0 else _reciprocal(r, x), whole)
    x = r.select(r.test("equal", x, constant(r, -math.inf, x)), constant(r, math.inf, x), x)  # As pow at -inf.
    root = r.math("sqrt", x)
    if whole != 1:  # The root of -0 is -0, and only one more factor of x cancels that sign.
        root = r.math("absolute", root)
    if whole == 0:
        return root if small > 0 else _reciprocal(r, root)
    rest = _repeated(r, x, whole)
    return r.math("multiply", rest, root) if small > 0 else _inverse_product(r, rest, root)


def _inverse_product(r: Recorder, x: int, y: int) -> int:
    """1 / (x y) for two powers of one base. It is scaled, since x y may overflow where the result is not yet 0."""
    is_large = r.test("less", r.const(1, r.dtype(x)), x)
    scale = r.select(is_large, constant(r, 2.0**-60, x), constant(r, 2.0**60, x))
    return r.math("divide", scale, r.math("multiply", x, r.math("multiply", scale, y)))


def _repeated(r: Recorder, x: int, count: int) -> int:
    if count < 2:
        return x if count else r.const(1, r.dtype(x))
    half = _repeated(r, x, count // 2)
    square = r.math("multiply", half, half)
    return r.math("multiply", x, square) if count % 2 else square


def constant(r: Recorder, value: float, like: int) -> int:
    return r.param(value.hex(), value, r.dtype(like))


def to_half(r: Recorder, x: int) -> int:
    """A float32 or float64 rounded to the nearest float16, as a float32."""
    dtype, size = r.dtype(x), r.math("absolute", x)
    word, digits = np.dtype(f"u{dtype.itemsize}"), int(np.finfo(dtype).nmant)
    exponent = r.const(2 ** (8 * dtype.itemsize - 1) - 2**digits, word)
    binade = r.emit("bitcast", dtype, (r.math("bitwise_and", r.emit("bitcast", word, (x,)), exponent),))
    # Adding this pushes all but float16's 10 fraction bits off the end.
    pad = r.math("maximum", binade, constant(r, 2.0**-14, x))
    pad = r.math("multiply", pad, constant(r, 2.0 ** (digits - 10), x))
    rounded = r.math("subtract", r.math("add", size, pad), pad)
    overflows = r.test("less_equal", r.const(65520, dtype), size)
    rounded = r.select(overflows, constant(r, math.inf, x), rounded)
    return r.cast(r.math("copysign", rounded, x), kinds.FLOAT32)


def _scaled(factor: float) -> Callable[[Recorder, int], int]:
    return lambda r, x: r.math("multiply", x, constant(r, factor, x))


def _reciprocal(r: Recorder, x: int) -> int:
    if r.dtype(x).kind in "iu":
        r.refuse("reciprocal of an integer has no vector form")
    return r.math("divide", r.const(1, r.dtype(x)), x)


def _conjugate(r: Recorder, z: int) -> int:
    if r.dtype(z).kind != "c":
        return z
    return r.complex(r.part("real", z), r.math("negative", r.part("imag", z)))


def _heaviside(r: Recorder, x: int, middle: int) -> int:
    step = r.select(r.test("isnan", x), x, r.cast(r.test("less", r.zero(x), x), r.dtype(x)))
    return r.select(r.test("equal", x, r.zero(x)), middle, step)


def _expit(r: Recorder, x: int) -> int:
    odds = r.emit("exp", r.dtype(x), (r.math("negative", x),), "divisor")
    return _reciprocal(r, r.math("add", r.const(1, r.dtype(x)), odds))


def _logit(r: Recorder, x: int) -> int:
    rest = r.math("subtract", r.const(1, r.dtype(x)), x)
    excess = r.math("subtract", r.math("add", x, x), r.const(1, r.dtype(x)))
    near_half = r.math("log1p", r.math("divide", excess, rest))
    return r.select(r.test("less", x, constant(r, 0.3, x)), r.math("log", r.math("divide", x, rest)), near_half)


def _ndtr(r: Recorder, x: int) -> int:
    wide = r.cast(x, kinds.FLOAT64)  # The tail magnifies the rounding of the argument.
    return r.cast(_scaled(0.5)(r, r.math("erfc", _scaled(-math.sqrt(0.5))(r, wide))), r.dtype(x))


def _times(log: str) -> Callable[[Recorder, int, int], int]:
    def build(r: Recorder, x: int, y: int) -> int:
        vanishes = r.both(r.test("equal", x, r.zero(x)), r.negate(r.test("isnan", y)))
        return r.select(vanishes, r.zero(x), r.math("multiply", x, r.math(log, y)))

    return build


def _entr(r: Recorder, x: int) -> int:
    inside = r.math("subtract", r.zero(x), _times("log")(r, x, x))
    return r.select(r.test("less", x, r.zero(x)), constant(r, -math.inf, x), inside)


def _rel_entr(r: Recorder, first: int, second: int) -> int:
    x, y = (r.symbol(r.cast(node, kinds.FLOAT64), "float64") for node in (first, second))
    ratio = x / y
    log = np.where((ratio > sys.float_info.min) & (ratio < math.inf), np.log(ratio), np.log(x) - np.log(y))
    value = x * np.where((ratio > 0.5) & (ratio < 2), np.log1p((x - y) / y), log)
    value = np.where((x > 0) & (y > 0), value, np.where((x == 0) & (y >= 0), 0, math.inf))
    return r.cast(r.convert(np.where(np.isnan(x) | np.isnan(y), math.nan, value), "float64"), r.dtype(first))


_DERIVED: dict[str, Callable[..., int]] = {
    "positive": lambda r, x: x,
    "fabs": lambda r, x: r.math("absolute", x),
    "square": lambda r, x: r.math("multiply", x, x),
    "float_power": lambda r, x, y: r.math("power", x, y),
    "reciprocal": _reciprocal,
    "conjugate": _conjugate,
    "heaviside": _heaviside,
    "deg2rad": _scaled(math.pi / 180),
    "radians": _scaled(math.pi / 180),
    "rad2deg": _scaled(180 / math.pi),
    "degrees": _scaled(180 / math.pi),
    "exp10": lambda r, x: r.math("power", r.const(10, r.dtype(x)), x),
    "expit": _expit,
    "logit": _logit,
    "ndtr": _ndtr,
    "xlogy": _times("log"),
    "xlog1py": _times("log1p"),
    "entr": _entr,
    "rel_entr": _rel_entr,
    **BESSEL,
}

"""The derivative of each of the graph's operations, written on symbols.

A rule takes the result y and the arguments, and gives the partial derivative by each argument. A bool stands for a
choice: where it is true the partial is 1, and elsewhere the argument has no part in the result, even if it is NaN.
Every rule is made of operations that have rules, so derivatives of any order follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

Fold = Callable[[Any, str, Any], Any]  # Folds a symbol over an index, by the ufunc of that name, from a start.

# Their derivative is 0 wherever they have one.
STEPS = frozenset("floor ceil trunc rint sign floor_divide".split())

# The asymptotic series of log(x) - 1 / (2 x) - digamma(x), in powers of 1 / x². From x = 10 on it is within 1e-15.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)
_DIGAMMA_SHIFT = 10


def _flat_at_zero(at: Any, slope: Any) -> Any:
    """Roots and norms have derivative 0 at 0, so that equal points have finite gradients."""
    return np.where(at == 0, 0, slope)


def _power(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    is_flat = (b == 0) | ((a == 0) & (b > 0) & (b < 1))
    return np.where(is_flat, 0, b * a ** (b - 1)), np.where((a == 0) & (b >= 0), 0, y * np.log(a))


def _arctan2(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    size = np.hypot(a, b)
    return _flat_at_zero(size, b / size / size), _flat_at_zero(size, -a / size / size)


def _first_if(wins: Any) -> tuple[Any, Any]:
    return wins, ~wins


def _digamma(given: Any) -> Any:
    x = given.astype(np.float64)
    z = np.where(x < 0.5, 1 - x, x)
    far = z + _DIGAMMA_SHIFT
    inverse_square = 1 / (far * far)
    series = reduce(lambda total, c: (total + c) * inverse_square, _DIGAMMA_SERIES[::-1], 0)
    value = np.log(far) - 0.5 / far - series - sum(1 / (z + k) for k in range(_DIGAMMA_SHIFT))
    return np.where(x < 0.5, value - math.pi / np.tan(math.pi * (x - np.rint(x))), value).astype(given.dtype)


def _tagged(op: str, tag: str, *args: Any) -> Any:
    r = args[0]._recorder
    return r.symbol(r.emit(op, r.dtype(args[0]._node), tuple([x._node for x in args]), tag), args[0]._kind)


def bounded_exp(x: Any) -> Any:
    """For an x that is at most about 0."""
    return _tagged("exp", "bounded", x)


def as_constant(x: Any, least: Any) -> Any:
    """The greater of two symbols, with no derivative."""
    return _tagged("maximum", "constant", x, least)


def share(term: Any, total: Any) -> Any:
    """exp(term - total), where `total` is a logarithm of a sum that has that term. It is 0 for an empty sum."""
    gap = term - np.where(total == -math.inf, 0, total)
    r = gap._recorder
    return bounded_exp(_tagged("minimum", "rounding", gap, r.typed(r.zero(gap._node))))


def product_of_zeros(count: Any, total: Any, squares: Any) -> Any:
    """The product of `count` numbers that are all 0, with its first two derivatives, from their sum and squares'."""
    return np.where(count == 0, 1, np.where(count == 1, total, np.where(count == 2, (total * total - squares) / 2, 0)))


PARTIALS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    "cast": lambda y, a: (1,),
    "select": lambda y, condition, a, b: (0, *_first_if(condition)),
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "negative": lambda y, a: (-1,),
    "multiply": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, 1),
    "divide": lambda y, a, b: (1 / b, -y * (1 / b)),
    **dict.fromkeys(("remainder", "fmod"), lambda y, a, b: (1, np.rint((y - a) / b))),
    "power": _power,
    "absolute": lambda y, a: (np.sign(a),),
    "copysign": lambda y, a, b: (np.sign(a) * np.copysign(1, b), 0),
    # The first argument wins a tie.
    "minimum": lambda y, a, b: _first_if((a <= b) | np.isnan(a)),
    "maximum": lambda y, a, b: _first_if((a >= b) | np.isnan(a)),
    "fmin": lambda y, a, b: _first_if((a <= b) | np.isnan(b)),
    "fmax": lambda y, a, b: _first_if((a >= b) | np.isnan(b)),
    ("minimum", "rounding"): lambda y, a, b: (1, 0),  # Only a rounding error can make a the greater.
    ("maximum", "constant"): lambda y, a, b: (0, 0),
    "sqrt": lambda y, a: (_flat_at_zero(y, 0.5 / y),),
    "cbrt": lambda y, a: (_flat_at_zero(y, 1 / (3 * y * y)),),
    "hypot": lambda y, a, b: (_flat_at_zero(y, a / y), _flat_at_zero(y, b / y)),
    "exp": lambda y, a: (y,),
    ("exp", "divisor"): lambda y, a: (np.where(np.isinf(y), 0, y),),  # The quotient is flat where this overflows.
    "exp2": lambda y, a: (y * math.log(2),),
    "expm1": lambda y, a: (np.exp(a),),
    "log": lambda y, a: (1 / a,),
    "log2": lambda y, a: (1 / math.log(2) / a,),
    "log10": lambda y, a: (1 / math.log(10) / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "logaddexp": lambda y, a, b: (share(a, y), share(b, y)),
    "sin": lambda y, a: (np.cos(a),),
    "cos": lambda y, a: (-np.sin(a),),
    "tan": lambda y, a: (1 + y * y,),
    "arcsin": lambda y, a: (1 / np.sqrt((1 - a) * (1 + a)),),
    "arccos": lambda y, a: (-1 / np.sqrt((1 - a) * (1 + a)),),
    "arctan": lambda y, a: (1 / (1 + a * a),),
    "arctan2": _arctan2,
    "sinh": lambda y, a: (np.cosh(a),),
    "cosh": lambda y, a: (np.sinh(a),),
    "tanh": lambda y, a: ((1 - y) * (1 + y),),
    "arcsinh": lambda y, a: (1 / np.hypot(a, 1),),
    "arccosh": lambda y, a: (1 / (np.sqrt(a - 1) * np.sqrt(a + 1)),),
    "arctanh": lambda y, a: (1 / ((1 - a) * (1 + a)),),
    "erf": lambda y, a: (2 / math.sqrt(math.pi) * np.exp(-a * a),),
    "erfc": lambda y, a: (-2 / math.sqrt(math.pi) * np.exp(-a * a),),
    "gamma": lambda y, a: (y * _digamma(a),),
    "gammaln": lambda y, a: (_digamma(a),),
}


def is_first(fits: Any, index: Any, fold: Fold) -> Any:
    """Whether this is the lowest value of the index at which the bool `fits` holds."""
    place, nowhere = index.astype(np.int32), np.iinfo(np.int32).max
    return place == fold(np.where(fits, place, nowhere), "minimum", nowhere)


def _winner(y: Any, element: Any, index: Any, fold: Fold) -> Any:
    return is_first((element == y) | (np.isnan(element) & np.isnan(y)), index, fold)


def _product_of_others(y: Any, element: Any, index: Any, fold: Fold) -> Any:
    """The product over its element, with the zeros kept apart."""
    is_zero = element == 0
    factor, zero = np.where(is_zero, 1, element), np.where(is_zero, element, 0)
    others = [fold(part, "add", 0) - part for part in (is_zero.astype(np.int32), zero, zero * zero)]
    return fold(factor, "multiply", 1) / factor * product_of_zeros(*others)


# By a fold's ufunc. A rule takes the result, the element, the index and a `Fold` over it, and gives one partial.
FOLD_PARTIALS: dict[str, Callable[[Any, Any, Any, Fold], Any]] = {
    "add": lambda y, element, index, fold: 1,
    "multiply": _product_of_others,
    "logaddexp": lambda y, element, index, fold: share(element, y),
    **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _winner),
}

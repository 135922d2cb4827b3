"""The reductions that fold over j, written on symbols. A state is a tuple, and any two states merge in any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hmlp.ops import kinds

State = Sequence[Any]

# The running peak moves only when an exponent passes it by more than this. Each move then shrinks the total
# so far by a factor of e at least, so the rounding errors of a long rising row do not pile up.
_SLACK = 1.0
_NEGLIGIBLE = -60.0
_NOBODY = np.int64(2**63 - 1)  # The j of a row without pairs.


class Monoid(NamedTuple):
    term: Callable[[Any, Any], State]  # Takes a pair's value and its j.
    merge: Callable[[State, State], State]
    identity: tuple[np.generic, ...]
    result: Callable[..., np.ndarray]  # Takes the arrays of the final state's members.
    is_sum: bool = False
    has_exp: bool = False  # Whether `merge` has an exp, which cannot overflow.


def unless_negligible(exponent: Any) -> Any:
    """The logarithm of a term beside one of about 1, or -inf if not even 2**32 such terms would change their sum.

    Its exp is then never subnormal, which takes some CPUs over a hundred cycles.
    """
    return np.where(exponent < _NEGLIGIBLE, -math.inf, exponent)


def scaled_sum(c: Any, x: Any, *, are_alike: bool = False) -> Any:
    """The sum of two numbers, each given as (exponent, factor), for one exp. Factors that `are_alike` count terms."""
    (peak, total), (exponent, factor) = c, x
    gap = exponent - peak
    rises = gap > _SLACK
    gap = np.where(rises, -gap, gap)  # An `if` would trace one exp on each side.
    ratio = np.exp(unless_negligible(gap) if are_alike else gap)
    return np.where(rises, exponent, peak), total * np.where(rises, ratio, 1) + factor * np.where(rises, 1, ratio)


def _computed(dtype: np.dtype) -> Any:
    return kinds.COMPUTED[kinds.of_dtype(dtype, "the result")].type


def _sum(dtype: np.dtype) -> Monoid:
    dtype = np.zeros(0, dtype).sum().dtype
    number = _computed(dtype)
    return Monoid(lambda x, j: (x.astype(number),), lambda c, x: (c[0] + x[0],), (number(0),), _as(dtype), is_sum=True)


def _as(dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    return lambda state: state.astype(dtype, copy=False)


def _worst(dtype: np.dtype, is_min: bool) -> np.generic:
    return _computed(dtype)(kinds.RANGE.get(kinds.of_dtype(dtype, "the result"), (-math.inf, math.inf))[is_min])


def _extreme(dtype: np.dtype, is_min: bool) -> Monoid:
    better, number = np.minimum if is_min else np.maximum, _computed(dtype)
    return Monoid(
        lambda x, j: (x.astype(number),), lambda c, x: (better(c[0], x[0]),), (_worst(dtype, is_min),), _as(dtype)
    )


def _place_of_extreme(dtype: np.dtype, is_min: bool) -> Monoid:
    def merge(c: State, x: State) -> State:
        """NaN beats every number, as in NumPy."""
        (old, old_j), (new, new_j) = c, x
        is_no_worse = np.isnan(new) | (new <= old if is_min else new >= old)
        is_no_better = np.isnan(old) | (old <= new if is_min else old >= new)
        wins = is_no_worse & (~is_no_better | (new_j < old_j))
        return np.where(wins, new, old), np.where(wins, new_j, old_j)

    number, identity = _computed(dtype), (_worst(dtype, is_min), _NOBODY)
    return Monoid(lambda x, j: (x.astype(number), j), merge, identity, lambda _, j: np.where(j == _NOBODY, -1, j))


def _logsumexp(dtype: np.dtype) -> Monoid:
    dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
    number = _computed(dtype)
    limits = np.finfo(number)

    def term(x: Any, j: Any) -> State:
        """Infinity could not be taken from itself, so it moves to the factor."""
        x = x.astype(number)
        is_infinite = x > limits.max
        return np.where(is_infinite, limits.max, x), np.where(is_infinite, number(math.inf), number(1)).astype(
            np.float64
        )

    result = lambda peak, total: (peak + np.log(total)).astype(dtype)
    return Monoid(term, partial(scaled_sum, are_alike=True), (limits.min, np.float64(0)), result, has_exp=True)


# For values of a dtype.
MONOIDS: dict[str, Callable[[np.dtype], Monoid]] = {
    "sum": _sum,
    "min": lambda dtype: _extreme(dtype, True),
    "max": lambda dtype: _extreme(dtype, False),
    "argmin": lambda dtype: _place_of_extreme(dtype, True),
    "argmax": lambda dtype: _place_of_extreme(dtype, False),
    "logsumexp": _logsumexp,
}

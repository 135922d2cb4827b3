"""What is known of one node's values within a box of inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hmlp.ops.bounds.terms import Term, call, greater, lesser, no

Ends = tuple[Any, Any, Any]  # low, high and nan.
Rule = Callable[..., Ends | None]


class Interval:
    """`low <= value <= high` for each value but NaN, and `nan` holds if one may be NaN.

    For a bool, `low` thus means "surely" and `high` means "maybe". Where every value is NaN, the ends mean nothing.
    Elsewhere they are numbers within `whole`, so what is known of the whole problem's values holds for them too.

    `op`, `args` and `attr` are those of the node, for rules that look further back.
    """

    __slots__ = "_whole args attr dtype high is_exact is_vague low magnitude nan op zero".split()

    def __init__(self, dtype: np.dtype, low: Any, high: Any, nan: Any, whole: Interval | None = None) -> None:
        self.dtype, self.low, self.high, self.nan, self._whole = dtype, low, high, nan, whole
        self.op: str = "input"
        self.args: tuple[Interval, ...] = ()
        self.attr: Any = None
        self.is_exact = False  # It depends on no boxed input: both ends are the node itself.
        self.is_vague = False  # It depends on the box, but no more is known than `whole`.
        self.magnitude: Interval | None = None  # Kept by `rules.magnitude`.
        self.zero: Any = None  # Kept by `identities.surely_zero`.

    @property
    def whole(self) -> Interval:
        """The interval over the whole problem, in plain numbers. On the host that is this one."""
        return self._whole or self

    @property
    def on_host(self) -> bool:
        return self._whole is None

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def sign(self) -> int:
        """1 if no value in the whole problem is negative, else -1 if none is positive, else 0."""
        whole = self.whole
        return 1 if whole.low >= 0 else -1 if whole.high <= 0 else 0

    # The tests below cost no instruction where the whole problem's range answers them.

    def may_be_below(self, limit: Any) -> Any:
        return self.whole.low < limit and (self.whole.high < limit or self.is_vague or self.low < limit)

    def may_be_above(self, limit: Any) -> Any:
        return self.whole.high > limit and (self.whole.low > limit or self.is_vague or self.high > limit)

    def may_be_at_most(self, limit: Any) -> Any:
        return self.whole.low <= limit and (self.whole.high <= limit or self.is_vague or self.low <= limit)

    def may_be_at_least(self, limit: Any) -> Any:
        return self.whole.high >= limit and (self.whole.low >= limit or self.is_vague or self.high >= limit)

    def may_be_zero(self) -> Any:
        return self.may_be_at_most(0) & self.may_be_at_least(0)

    def may_be_infinite(self) -> Any:
        return self.may_be_at_most(-math.inf) | self.may_be_at_least(math.inf) if self.is_float else False

    def hides_nan(self) -> Any:
        """Whether a value may be NaN although a comparison of the ends holds."""
        return not self.is_exact and self.nan

    def surely_finite(self) -> Any:
        return no(self.nan | self.may_be_infinite())

    def surely_one_value(self) -> Any:
        """But for NaN."""
        return self.is_exact or self.whole.low == self.whole.high or self.low == self.high

    def ends(self, direction: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Where a function that rises (1), falls (-1) or does one of those (0) may be least, and where greatest."""
        low, high = self.low, self.high
        if self.is_exact or (type(low) is Term and self.whole.low == self.whole.high != 0):
            return (low,), (low,)
        return ((low,), (high,)) if direction > 0 else ((high,), (low,)) if direction else ((low, high), (low, high))


@functools.cache
def extremes(dtype: np.dtype) -> tuple[Any, Any, bool]:
    """The `low`, `high` and `nan` of a node that may be anything."""
    if dtype.kind in "fc":
        return dtype.type(-math.inf), dtype.type(math.inf), True
    return (False, True, False) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), False)


def on_host(value: Any, dtype: np.dtype) -> Any:
    return dtype.type(value) if dtype.kind in "fc" else bool(value) if dtype.kind == "b" else int(value)


def least(out: Interval, values: Sequence[Any]) -> Any:
    """NaN if any is."""
    return functools.reduce(functools.partial(call, "minimum") if out.nan else lesser, values)


def greatest(out: Interval, values: Sequence[Any]) -> Any:
    return functools.reduce(functools.partial(call, "maximum") if out.nan else greater, values)


def corners(
    out: Interval, f: Callable[..., Any], x: Interval, x_direction: int, y: Interval, y_direction: int, top: Any = None
) -> tuple[Any, Any]:
    """The extremes of an f that is monotone in each argument. `top` takes its place for the upper one."""
    (xs, top_xs), (ys, top_ys) = x.ends(x_direction), y.ends(y_direction)
    low = least(out, [f(a, b) for a in xs for b in ys])
    return low, greatest(out, [(top or f)(a, b) for a in top_xs for b in top_ys])


def is_anything(x: Interval) -> bool:
    return x.is_vague and (x.whole.low, x.whole.high) == extremes(x.dtype)[:2]

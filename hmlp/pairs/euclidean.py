"""The sum of squared differences, safe from cancellation, overflow and underflow."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import sub
from typing import Any, NamedTuple

import numpy as np


class Squares(NamedTuple):
    """Ops for an `add` fold, on operands of one float dtype."""

    op2: Callable[[Any, Any, Any], Any]
    squared: Callable[[Any], Any]  # From the total to the squared distance, which may overflow.
    root: Callable[[Any], Any]  # From the total to the distance.


def is_tame(dtype: np.dtype, *ranges: tuple[float, float], power: float = 2) -> bool:
    """Whether, for coordinates with these `magnitudes`, sums of powers of differences stay normal numbers."""
    low, high = tame_range(dtype, power)
    return all(low <= least and greatest <= high for least, greatest in ranges)


def tame_range(dtype: np.dtype, power: float = 2, weights: tuple[float, float] = (1, 1)) -> tuple[float, float]:
    """The `magnitudes` within which `is_tame` holds, for terms whose weights have the given `magnitudes`."""
    info, power = np.finfo(dtype), max(power, 1)
    tiny, eps, huge = float(info.smallest_normal), float(info.eps), float(info.max)
    # Distinct coordinates differ by eps / 2 of their size or more. A sum has fewer than 1 / eps terms.
    low = math.pow(tiny / min(weights[0], 1), 1 / power) * 2 / eps
    return low, math.pow(huge * eps / max(weights[1], 1), 1 / power) / 2


def squares(
    dtype: np.dtype, tame: bool, w: np.ndarray | None = None, difference: Callable[[Any, Any], Any] = sub
) -> Squares:
    """The ops for the Euclidean distance, with coordinate p weighted by `w[p]`.

    Unless the coordinates are `tame`, the sum is kept three times: as it is, scaled up and scaled down. The
    first is used whenever it is in range, so the two forms agree to the bit wherever both apply.
    """

    def square(t: Any, p: Any) -> Any:
        return t * t if w is None else t * w[p] * t

    if tame:
        return Squares(lambda x, y, p: square(difference(x, y), p), lambda v: v, np.sqrt)

    info = np.finfo(dtype)
    tiny, huge = info.smallest_normal, info.max
    # Scaled by this, the least subnormal number has a normal square, and the greatest number a small one.
    up = dtype.type(2.0 ** (info.nmant - info.minexp // 2))
    down, one = 1 / up, dtype.type(1)

    def op2(x: Any, y: Any, p: Any) -> Any:
        t = difference(x, y)
        raised = t * up if w is None else min(abs(t) * up, huge)  # A weight of 0 must not meet infinity.
        return square(t, p), square(raised, p), square(t * down, p)

    def root(v: Any) -> Any:
        plain, raised, lowered = v
        total, scale = (raised, down) if plain < tiny else (lowered, up) if plain > huge else (plain, one)
        return np.sqrt(total) * scale

    return Squares(op2, lambda v: v[0], root)

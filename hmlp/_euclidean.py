"""The sum of squared differences, safe from cancellation, overflow and underflow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Squares(NamedTuple):
    """Ops for an `add` fold, on operands of one float dtype."""

    op2: Callable[..., Any]
    squared: Callable[[Any], Any]  # From the total to the squared distance, which may overflow.
    root: Callable[[Any], Any]  # From the total to the distance.


def is_tame(dtype: np.dtype, *ranges: tuple[float, float]) -> bool:
    """Whether, for coordinates with these `magnitudes`, no sum of squared differences leaves the dtype."""
    info = np.finfo(dtype)
    least = math.sqrt(info.smallest_normal) / float(info.eps)  # Its least step has a normal square.
    greatest = math.sqrt(info.max) * float(info.eps) ** 0.5  # Leaves room for every coordinate's term.
    return all(least <= low and high <= greatest for low, high in ranges)


def squares(dtype: np.dtype, tame: bool) -> Squares:
    """The ops for the Euclidean distance. Where both apply, the two forms agree to the bit."""
    if tame:
        return Squares(_squared_difference, _same, np.sqrt)
    return guarded_squares(dtype, lambda x, y, p: x - y)


def guarded_squares(dtype: np.dtype, difference: Callable[[Any, Any, Any], Any]) -> Squares:
    """Keeps the sum three times: as it is, scaled up and scaled down. One of them is in range."""
    info = np.finfo(dtype)
    tiny, huge = info.smallest_normal, info.max
    # Scaled by this, the least subnormal number has a normal square, and the greatest number a small one.
    up = dtype.type(2.0 ** (info.nmant - info.minexp // 2))
    down = 1 / up

    def op2(x: Any, y: Any, p: Any) -> Any:
        plain = difference(x, y, p)
        large, small = plain * up, plain * down
        return plain * plain, large * large, small * small

    def root(v: Any) -> Any:
        plain, large, small = v
        total, scale = (large, down) if plain < tiny else (small, up) if plain > huge else (plain, up * down)
        return np.sqrt(total) * scale

    return Squares(op2, lambda v: v[0], root)


def _squared_difference(x: Any, y: Any) -> Any:
    difference = x - y
    return difference * difference


def _same(v: Any) -> Any:
    return v

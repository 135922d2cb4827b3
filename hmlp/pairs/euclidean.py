"""The sum of squared differences, safe from cancellation, overflow and underflow."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import sub
from typing import Any

import numpy as np

from hmlp.pairs.metric import Metric
from hmlp.pairs.points import magnitudes
from hmlp.tape import step


@step
def safe_range(dtype: np.dtype, power: float = 2, w: np.ndarray | None = None) -> tuple[float, float]:
    """The `magnitudes` of coordinates within which weighted sums of powers of differences stay normal numbers."""
    lightest, heaviest = (1.0, 1.0) if w is None else magnitudes(w[None])
    info, power = np.finfo(dtype), max(power, 1)
    tiny, eps, huge = float(info.smallest_normal), float(info.eps), float(info.max)
    # Distinct coordinates differ by eps / 2 of their size or more. A sum has fewer than 1 / eps terms.
    low = math.pow(tiny / min(lightest, 1), 1 / power) * 2 / eps
    return low, math.pow(huge * eps / max(heaviest, 1), 1 / power) / 2


def squared_difference(w: np.ndarray | None, difference: Callable[[Any, Any], Any] = sub) -> Callable[..., Any]:
    """The `op2` of the squared Euclidean distance, with coordinate p weighted by `w[p]`."""
    return lambda x, y, p: _square(difference(x, y), w, p)


def guarded_euclidean(dtype: np.dtype, w: np.ndarray | None, difference: Callable[[Any, Any], Any]) -> Metric:
    """The Euclidean distance for coordinates of any magnitude.

    The sum is kept three times: as it is, scaled up and scaled down. The first is used whenever it is in
    range, so within `safe_range` the result is the root of the plain sum, to the bit.
    """
    info = np.finfo(dtype)
    tiny, huge = info.smallest_normal, info.max
    # Scaled by this, the least subnormal number has a normal square, and the greatest number a small one.
    up = dtype.type(2.0 ** (info.nmant - info.minexp // 2))
    down, one = 1 / up, dtype.type(1)

    def op2(x: Any, y: Any, p: Any) -> Any:
        t = difference(x, y)
        raised = t * up if w is None else min(abs(t) * up, huge)  # A weight of 0 must not meet infinity.
        return _square(t, w, p), _square(raised, w, p), _square(t * down, w, p)

    def root(v: Any) -> Any:
        plain, raised, lowered = v
        total, scale = (lowered, up) if plain > huge else (plain, one)
        total, scale = (raised, down) if plain < tiny else (total, scale)
        return np.sqrt(total) * scale

    return Metric(op2, opkernel=root)


def _square(t: Any, w: np.ndarray | None, p: Any) -> Any:
    return t * t if w is None else t * w[p] * t

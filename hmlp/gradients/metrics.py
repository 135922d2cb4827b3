"""The built-in metrics as plain functions of two whole points, for the backward pass to differentiate.

The forward pass has other forms, which prepare points in NumPy and guard their range with folds that have no
derivative. A metric that is not here counts coordinates, so its gradient by the points is 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.ops.derivatives.rules import as_constant

Norm = Callable[[Any, Any], Any]  # Takes a difference, and weights or None.


def _weighted_sum(terms: Any, w: Any) -> Any:
    """A coordinate of weight 0 is left out, whatever it holds."""
    return np.sum(terms if w is None else np.where((w == 0) & ~np.isfinite(terms), 0, w * terms))


def _kept(x: Any, w: Any) -> Any:
    return x if w is None else np.where(w == 0, 0, x)


def _scale(x: Any, w: Any = None) -> Any:
    """About the size of a vector. Divided by it, no power of an element overflows."""
    size = np.linalg.norm(_kept(x, w), math.inf)
    return as_constant(size, np.where(size == 0, 1, size))


def plain_norm(d: Any, w: Any) -> Any:
    """Its squares may overflow."""
    return np.sqrt(_weighted_sum(d * d, w))


def guarded_norm(d: Any, w: Any) -> Any:
    scale = _scale(d, w)
    return plain_norm(d / scale, w) * scale


def _direction(x: Any, w: Any = None) -> Any:
    x = x / _scale(x, w)
    return x / plain_norm(x, w)


def _cosine(x: Any, y: Any, w: Any = None) -> Any:
    return 1 - _weighted_sum(_direction(x, w) * _direction(y, w), w)


def _correlation(x: Any, y: Any, w: Any = None, centered: bool = True) -> Any:
    mean = lambda x: np.mean(x) if w is None else _weighted_sum(x, w) / np.sum(w)
    return _cosine(x - mean(x), y - mean(y), w) if centered else _cosine(x, y, w)


def _minkowski(x: Any, y: Any, norm: Norm, p: float = 2, w: Any = None) -> Any:
    if p in (1, 2, math.inf):
        return norm(x - y, w) if p == 2 else METRICS["cityblock" if p == 1 else "chebyshev"](x, y, w)
    scale = _scale(x - y, w)
    return _weighted_sum(abs((x - y) / scale) ** float(p), w) ** (1 / float(p)) * scale


def _mahalanobis(x: Any, y: Any, VI: Any) -> Any:
    x, y = x.astype(np.float64), y.astype(np.float64)  # The products are then taken once a point, and may cancel.
    return np.sqrt(np.maximum((x - y) @ (VI @ x - VI @ y), 0))


def _nan_euclidean(x: Any, y: Any, norm: Norm, squared: bool = False, missing_values: float = math.nan) -> Any:
    is_there = (x == x) & (y == y) & (x != missing_values) & (y != missing_values)
    d, stretch = np.where(is_there, x - y, 0), len(x) / np.sum(is_there.astype(x.dtype))
    value = np.sum(d * d) * stretch if squared else norm(d, None) * np.sqrt(stretch)
    return np.where(np.isinf(stretch), math.nan, value)


def _haversine(x: Any, y: Any) -> Any:
    north, east = np.sin((x - y) / 2)
    return 2 * np.arcsin(np.sqrt(np.minimum(abs(north * north + np.cos(x[0]) * np.cos(y[0]) * east * east), 1)))


def _ratio(part: Any, whole: Any) -> Any:
    return np.where(whole == 0, 0, part / whole)


def _jensenshannon(x: Any, y: Any) -> Any:
    x, y = x / np.sum(x), y / np.sum(y)
    gap = _ratio(x - y, x + y)
    terms = np.where(gap > -1, x * np.log1p(gap), 0) + np.where(gap < 1, y * np.log1p(-gap), 0)
    return np.sqrt(np.maximum(np.sum(terms), 0) / 2)


def _product_of_directions(x: Any, y: Any) -> Any:
    x, y = (np.where(np.any(point != 0), _direction(point), 0) for point in (x, y))
    return x @ y


# By the name of the metric's definition. A function that has the parameter `norm` is given one of the two above.
METRICS: dict[str, Callable[..., Any]] = {
    "euclidean": lambda x, y, norm, w=None: norm(x - y, w),
    "sqeuclidean": lambda x, y, w=None: _weighted_sum((x - y) ** 2, w),
    "seuclidean": lambda x, y, norm, V: norm(x - y, 1 / V),
    "mahalanobis": _mahalanobis,
    "nan_euclidean": _nan_euclidean,
    "cityblock": lambda x, y, w=None: _weighted_sum(abs(x - y), w),
    "chebyshev": lambda x, y, w=None: np.linalg.norm(_kept(x - y, w), math.inf),
    "minkowski": _minkowski,
    "cosine": _cosine,
    "correlation": _correlation,
    "haversine": _haversine,
    "inner_product": lambda x, y, w=None: _weighted_sum(x * y, w),
    "braycurtis": lambda x, y, w=None: _ratio(_weighted_sum(abs(x - y), w), _weighted_sum(abs(x + y), w)),
    "canberra": lambda x, y, w=None: _weighted_sum(_ratio(abs(x - y), abs(x) + abs(y)), w),
    "jensenshannon": _jensenshannon,
    # These two are the kernels' own.
    "_product_of_directions": _product_of_directions,
    "_chi2_distance": lambda x, y: np.sum((x - y) * _ratio(x - y, x + y)),
}

"""Squared distances as |a|² + |b|² - 2 a·b, which runs at the speed of a matrix product but can cancel.

Here a and b are the points less a common origin amid Y. With u the unit roundoff and N = |a|² + |b|², the
computed expansion differs from the true squared distance by at most::

    4 u N          from rounding a and b
    (d + 4) u N    from the two norms
    (d + 4) u N    from the product, as 2 |a| |b| <= N
    4 u N          from adding them up

and by what underflows, which is less than 4 d times the least normal number.
"""

from __future__ import annotations

from operator import mul
from typing import NamedTuple

import numpy as np

from hmlp._distances.measure import Points
from hmlp._distances.problems import algebra_of, central_point
from hmlp._euclidean import squares
from hmlp._metric import Metric
from hmlp._operands import native
from hmlp.gkmx import engine
from hmlp.gkmx.problem import Nearest, Operand, Problem, Store
from hmlp.ops.algebra import prepare_op

# The bound grows with the dimension. Past this, in float32, it is as wide as the gaps between neighbours.
_LONGEST_FLOAT32_PRODUCT = 8192


class Expansion(NamedTuple):
    """Y's side of the expansion."""

    Y: Points
    w: np.ndarray | None
    origin: np.ndarray
    dtype: np.dtype  # Of the products.
    error: float  # The bound above, as a fraction of N.
    halves: np.ndarray  # (1 - error) |b|² / 2 for each point of Y.

    @staticmethod
    def about(Y: Points, w: np.ndarray | None, result_dtype: np.dtype) -> Expansion | None:
        """None if the products could overflow."""
        dimension = Y.array.shape[1]
        narrow = result_dtype.itemsize <= 4 and w is None and dimension <= _LONGEST_FLOAT32_PRODUCT
        dtype = np.dtype(np.float32) if narrow else Y.dtype
        origin, error = central_point(Y.array, Y.dtype), (dimension + 16) * float(np.finfo(dtype).eps)
        norms = _norms(Y, origin, w)
        if _may_overflow(norms, w, dtype).any():
            return None
        return Expansion(Y, w, origin, dtype, error, (norms * ((1 - error) / 2)).astype(dtype))

    def candidates(self, X: Points, count: int, skip: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """For each query, `count` indices into Y, and a squared distance that no other point is below."""
        halves = self.halves
        algebra = algebra_of(Metric(mul, opkernel=lambda v, i, j: halves[j] - v), self.dtype, self.dtype)
        sink = Nearest(np.empty((len(X), count), self.dtype), np.empty((len(X), count), np.int64), skip)
        engine.run(Problem(algebra, self._operand(X, self.w), self._operand(self.Y, None), sink))
        norms = _norms(X, self.origin, self.w).astype(np.float64)
        underflow = 4 * len(self.origin) * float(np.finfo(self.dtype).smallest_normal)
        bounds = 2 * sink.values[:, -1].astype(np.float64) + (1 - self.error) * norms - underflow
        return sink.indices, np.where(_may_overflow(norms, self.w, self.dtype), 0, np.fmax(bounds, 0))

    def _operand(self, points: Points, w: np.ndarray | None) -> Operand:
        origin, widen, narrow = self.origin, points.dtype.type, self.dtype.type

        def element(x: np.floating, i: int, p: int) -> np.floating:
            return narrow(widen(x) - origin[p] if w is None else (widen(x) - origin[p]) * w[p])

        return Operand((points.array,), prepare_op(element, (native(points.array.dtype),)))


def _norms(points: Points, origin: np.ndarray, w: np.ndarray | None) -> np.ndarray:
    norms = np.empty((1, len(points)), points.dtype)
    algebra = algebra_of(Metric(squares(points.dtype, True, w).op2), points.dtype, points.dtype)
    engine.run(Problem(algebra, Operand((origin[None],)), points.operand(), Store((norms,))))
    return norms[0]


def _may_overflow(norms: np.ndarray, w: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Without weights, a norm is NaN only for a point whose distances are all NaN, which does no harm."""
    limit = np.finfo(dtype).max / 8
    return norms > limit if w is None else ~(norms <= limit)

"""Squared distances as |a|² + |b|² - 2 a·b, which runs at the speed of a matrix product but can cancel.

Here a and b are the points less a common origin amid Y, scaled by the roots of any weights. With u the unit
roundoff and N = |a|² + |b|², the computed expansion differs from the true squared distance by at most::

    16 u N    from rounding a and b, four times each
    d u N     from the two norms
    d u N     from the product, as 2 |a| |b| <= N
    5 u N     from adding them up

and by what underflows, which is less than 4 d times the least normal number.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import mul
from typing import Any

import numpy as np

from hmlp.gate.arrays import native
from hmlp.ops.algebra import prepare_op
from hmlp.ops.graph import Op
from hmlp.pairs.measure import Points
from hmlp.pairs.metric import Metric, algebra_of
from hmlp.pairs.points import central_point
from hmlp.problem.problem import Operand, Problem, Sink
from hmlp.problem.sinks import Nearest, Store
from hmlp.run import run


class Expansion:
    """The expansion about the middle of Y, with products in `dtype`."""

    def __init__(self, Y: Points, w: np.ndarray | None, dtype: np.dtype) -> None:
        self.Y, self.dtype = Y, dtype
        self.origin = central_point(Y.array, Y.dtype)
        self.scales = None if w is None else np.sqrt(w)
        dimension, info = len(self.origin), np.finfo(dtype)
        self.error = (dimension + 16) * float(info.eps)  # The bound above, as a fraction of N.
        self.underflow = 4 * dimension * float(info.smallest_normal)
        self._prepares: dict[np.dtype, Op] = {}
        self.y_norms = self.norms(Y)

    def operand(self, points: Points) -> Operand:
        origin, scales, widen, narrow = self.origin, self.scales, points.dtype.type, self.dtype.type

        def element(x: Any, i: Any, p: Any) -> Any:
            return narrow(widen(x) - origin[p] if scales is None else (widen(x) - origin[p]) * scales[p])

        given = native(points.array.dtype)
        if given not in self._prepares:
            self._prepares[given] = prepare_op(element, (given,))
        return Operand((points.array,), self._prepares[given])

    def norms(self, points: Points) -> np.ndarray:
        norms, zero = np.empty((1, len(points)), self.dtype), np.zeros((1, len(self.origin)), self.dtype)
        algebra = algebra_of(Metric(lambda _, b: b * b), self.dtype, self.dtype)
        run(Problem(algebra, Operand((zero,)), self.operand(points), Store((norms,))))
        return norms[0]

    def may_overflow(self, norms: np.ndarray) -> np.ndarray:
        """Without weights, a norm is NaN only for a point whose distances are all NaN, which does no harm."""
        limit = np.finfo(self.dtype).max / 8
        return norms > limit if self.scales is None else ~(norms <= limit)

    def run(self, X: Points, Y: Points, finish: Callable[..., Any], sink: Sink, dtype: Any = None) -> None:
        """Gives the sink `finish(a·b, i, j)`."""
        algebra = algebra_of(Metric(mul, opkernel=finish), self.dtype, self.dtype, dtype)
        run(Problem(algebra, self.operand(X), self.operand(Y), sink, domain=sink.domain))

    def candidates(self, X: Points, count: int, skip: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """For each query, `count` indices into Y, and a squared distance that no other point is below."""
        halves = self.y_norms * ((1 - self.error) / 2)
        sink = Nearest(np.empty((len(X), count), self.dtype), np.empty((len(X), count), np.int64), skip)
        self.run(X, self.Y, lambda v, i, j: halves[j] - v, sink)
        norms = self.norms(X).astype(np.float64)
        bounds = 2 * sink.values[:, -1].astype(np.float64) + (1 - self.error) * norms - self.underflow
        return sink.indices, np.where(self.may_overflow(norms), 0, np.fmax(bounds, 0))

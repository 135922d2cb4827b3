"""Points of 8-bit integers, measured by their products, which the engine runs on the CPU's dot instructions.

In integers, |x|² + |y|² - 2 x·y is exact, so these give the same bits as the direct sums do in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import mul
from typing import Any

import numpy as np

from hmlp.pairs.measure import Measure
from hmlp.pairs.metric import Metric, algebra_of, with_tables
from hmlp.pairs.operands import Points
from hmlp.problem.pairing import Pairing
from hmlp.problem.problem import Operand
from hmlp.pruning.pairs import MAX_DEPTH


def are_bytes(X: Points, Y: Points) -> bool:
    """Whether both are, on the host and in more dimensions than a tree helps in."""
    is_on_host = isinstance(Y.array, np.ndarray)
    return X.array.dtype.char in "bB" and Y.array.dtype.char in "bB" and is_on_host and Y.array.shape[1] > MAX_DEPTH


def root_of(measure: Measure, X: Points, Y: Points) -> Callable[[Any], Any] | None:
    """If the measure of these points is a function of `squared_distances`: that function, which only grows."""
    quadratic = measure.formula.quadratic
    is_euclidean = quadratic is not None and quadratic.w is None and quadratic.least_by_product is None
    return quadratic.distance if quadratic and is_euclidean and are_bytes(X, Y) else None


def by_products(measure: Measure, X: Points, Y: Points, dtype: np.dtype, sign: int = 1) -> Pairing | None:
    """The measure in `dtype`, with an inner product times `sign`. None if it is not one that this module has."""
    if root := root_of(measure, X, Y):
        return squared_distances(X, Y, root, dtype)
    if measure.formula.is_product and are_bytes(X, Y):
        return products(X, Y, (lambda v: np.float64(v)) if sign > 0 else lambda v: -np.float64(v), dtype)
    return None


def squared_distances(X: Points, Y: Points, then: Callable[[Any], Any] = np.positive, dtype: Any = None) -> Pairing:
    x_squares, y_squares = X.squares(), Y.squares()
    return products(X, Y, lambda v, i, j: then(np.float64(x_squares[i] + y_squares[j] - (v + v))), dtype)


def products(X: Points, Y: Points, finish: Callable[..., Any], dtype: Any = None) -> Pairing:
    """`finish(x·y)` or `finish(x·y, i, j)`, of the points as they are stored."""
    algebra = algebra_of(Metric(mul, opkernel=finish, acc_dtype=Y.sum_dtype), X.array.dtype, Y.array.dtype, dtype)
    return Pairing(with_tables(algebra), Operand((X.array,)), Operand((Y.array,)), clouds=(X.cloud, Y.cloud))


class Angles:
    """Ranks bytes as an `Expansion` of their unit vectors would, by -x·y / |y|."""

    def __init__(self, Y: Points) -> None:
        self.Y = Y

    def ranking(self, X: Points) -> Pairing:
        lengths: Any = self.Y.lengths
        return products(X, self.Y, lambda v, i, j: v * (-1 / lengths[j]))._replace(clouds=None)

    def bounds(self, X: Points, ranks: np.ndarray) -> np.ndarray:
        """The cosine has five roundings, and each rounded unit vector is within two of the true one."""
        return np.fmax(2 + 2 * ranks / X.lengths - 32 * float(np.finfo(np.float64).eps), 0)

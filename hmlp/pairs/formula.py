"""What a metric is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from operator import sub
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.pairs.metric import Metric
from hmlp.pairs.wide import WIDE, wide_difference


class Space(NamedTuple):
    """Where distances are to be measured."""

    dimension: int
    dtype: np.dtype  # The float dtype to compute in.
    given: tuple[np.dtype, np.dtype]  # The dtypes of X and Y.
    population: tuple[Array, ...]  # For a metric that takes V or VI: the point sets to estimate it from, Y last.
    coordinates: np.dtype  # The dtype in which ops see the points: `dtype`, or `WIDE`.
    is_periodic: bool = False  # Whether each `difference` of the ops will be wrapped into a box.

    @property
    def difference(self) -> Callable[[Any, Any], Any]:
        """The function that gives x - y as a float."""
        return wide_difference if self.coordinates == WIDE else sub


class Quadratic(NamedTuple):
    """Says that the distance grows with s, the sum of w[p] * (x[p] - y[p]) ** 2."""

    w: np.ndarray | None
    floor: Callable[[np.ndarray], np.ndarray]  # The least distance, before its rounding, at a given s.
    distance: Callable[[Any], Any]  # The distance at a given s; for unit vectors, at a small one.
    # Set for unit vectors: where 1 - x·y is at least this, it is the distance.
    least_by_product: float | None = None


class Formula(NamedTuple):
    ops: Metric  # Right for all points.
    # Rewrites each point, on its own, as the ops want it. Without it they get `Space.coordinates`.
    embed: Callable[[Array], Array] | None = None
    # Cheaper ops with the same results while the coordinates' `magnitudes` lie within `safe_range`.
    unguarded: Metric | None = None
    safe_range: tuple[float, float] = (0, 0)
    finite_op1: Callable[[Any, Any], Any] | None = None  # A cheaper `op1` for finite coordinates.
    quadratic: Quadratic | None = None
    descending: bool = False  # Whether a greater value means a nearer point.
    is_product: bool = False  # Whether the value is x·y.
    # Set if `embed` only divides each point by its length, into this dtype. The packer can do that without a copy.
    unit_dtype: np.dtype | None = None

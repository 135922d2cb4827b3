"""Finds each query's nearest points: directly, or by a cheaper ranking whose outcome is then proved.

A sieve gives each query a few more candidates than it needs, their distances exactly as the direct search
computes them, and a floor: any other point is at least that far, or comes after a candidate at its own
distance. If the k-th candidate is below the floor, the first k are the answer. Other queries are searched
directly. The results are therefore the same, to the bit, whichever way a query goes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from hmlp._distances.expansion import Expansion
from hmlp._distances.measure import Measure, Points
from hmlp._distances.problems import algebra_of
from hmlp._metric import Metric
from hmlp._operands import allocate
from hmlp.gkmx import engine
from hmlp.gkmx.problem import Nearest, Problem, Store
from hmlp.gkmx.progress import tracking
from hmlp.ops.graph import Algebra

Skip = np.ndarray | None
Sieve = Callable[[Points, int, Skip], tuple[np.ndarray, np.ndarray, np.ndarray]]

LEAST_QUERIES = 32  # Fewer do not repay a sieve's extra passes over Y.
LEAST_POINTS_PER_CANDIDATE = 256  # Recomputing a candidate costs about a hundred of the sieve's comparisons.
LEAST_DIMENSION = 8  # Below it, the expansion saves less than its recomputation costs.
FIRST_CHUNK = 256  # Queries, enough to show whether the sieve works on this data.

_LONGEST_FLOAT32_PRODUCT = 8192  # Past it, the error bound is as wide as the gaps between neighbours.
_CHUNK_CANDIDATES = 1 << 19
_GATHERED_BYTES = 1 << 22
_TOLERATED_FAILURES = 0.25  # With more, sieving first is no quicker than the direct search alone.


class Search:
    """The neighbours of any queries among one point set."""

    def __init__(self, measure: Measure, Y: Points) -> None:
        self.measure, self.Y = measure, Y

    def algebra(self, X: Points) -> tuple[Algebra, np.dtype]:
        """Ops whose value is a float that is less for a nearer point, and the dtype of the metric's own value."""
        ops, dtype = self.measure.ops(X, self.Y), self.measure.dtype
        if self.measure.formula.descending:
            ops = replace(ops, opkernel=lambda v: -v)
        if dtype is not None:
            return algebra_of(ops, X.dtype, self.Y.dtype, np.promote_types(dtype, np.float32)), dtype
        algebra = algebra_of(ops, X.dtype, self.Y.dtype)
        dtype = algebra.dtypes[0]
        if algebra.is_tuple or dtype.kind == "c":
            gives = "a tuple" if algebra.is_tuple else dtype
            raise TypeError(f"metric must give one real number to order neighbours by, but gives {gives}")
        if dtype.kind != "f" or dtype.itemsize < 4:
            algebra = algebra_of(ops, X.dtype, self.Y.dtype, np.float64)
        return algebra, dtype

    def nearest(self, X: Points, k: int, skip: Skip, algebra: Algebra) -> tuple[np.ndarray, np.ndarray]:
        hint = "ask for fewer neighbours, or pass the queries in parts"
        indices = allocate((len(X), k), np.int64, hint=hint)
        values = allocate((len(X), k), algebra.dtypes[0], hint=hint)
        with tracking(X.array.size * len(self.Y)):
            sieve, count = self._sieve(X, k, algebra)
            start, size = 0, FIRST_CHUNK
            while sieve is not None and start < len(X):
                rows = slice(start, start + size)
                failed = start + _sifted(sieve, count, X[rows], _part(skip, rows), values[rows], indices[rows])
                if len(failed):
                    sink = Nearest(values[failed], indices[failed], _part(skip, failed))
                    engine.run(self.measure.problem(algebra, X[failed], self.Y, sink))
                    values[failed], indices[failed] = sink.values, sink.indices
                if len(failed) > _TOLERATED_FAILURES * size:
                    sieve = None
                start, size = start + size, max(FIRST_CHUNK, min(32 * size, _CHUNK_CANDIDATES // count))
            if start < len(X):
                sink = Nearest(values[start:], indices[start:], _part(skip, slice(start, None)))
                engine.run(self.measure.problem(algebra, X[start:], self.Y, sink))
        return values, indices

    @cached_property
    def _expansion(self) -> Expansion | None:
        assert self.measure.formula.quadratic is not None and self.measure.dtype is not None
        # Only a bound is wanted of it, so float32 serves even where the distances are summed in float64.
        narrow = self.measure.dtype.itemsize <= 4 and self.Y.array.shape[1] <= _LONGEST_FLOAT32_PRODUCT
        dtype = np.dtype(np.float32) if narrow else self.Y.dtype
        expansion = Expansion(self.Y, self.measure.formula.quadratic.w, dtype)
        return None if expansion.may_overflow(expansion.y_norms).any() else expansion

    def _sieve(self, X: Points, k: int, algebra: Algebra) -> tuple[Sieve | None, int]:
        """The quickest sieve for these queries, if one is worth using, and how many candidates to ask of it."""
        formula, dimension = self.measure.formula, X.array.shape[1]
        count = k + 1 + k // 16 + min(3, dimension // 32)  # The error bound grows with the dimension.
        if formula.quadratic is None or len(X) < LEAST_QUERIES or len(self.Y) <= count * LEAST_POINTS_PER_CANDIDATE:
            return None, 0
        if dimension >= LEAST_DIMENSION and self._expansion is not None:
            return lambda *query: self._by_expansion(algebra, *query), count
        if formula.tame is not None and self.measure.is_tame(X, self.Y):
            return lambda *query: self._by_squares(algebra.dtypes[0], *query), k + 1
        return None, 0

    def _by_squares(
        self, dtype: np.dtype, X: Points, count: int, skip: Skip
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ranks without the square root, which can give two sums the same distance."""
        assert self.measure.formula.tame is not None
        algebra = algebra_of(Metric(self.measure.formula.tame.op2), X.dtype, self.Y.dtype)
        sums, indices = np.empty((len(X), count), X.dtype), np.empty((len(X), count), np.int64)
        engine.run(self.measure.problem(algebra, X, self.Y, Nearest(sums, indices, skip)))
        floors = np.sqrt(np.nextafter(sums[:, -1], np.inf))
        return np.sqrt(sums).astype(dtype, copy=False), indices, floors.astype(dtype)

    def _by_expansion(
        self, algebra: Algebra, X: Points, count: int, skip: Skip
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert self._expansion is not None and self.measure.formula.quadratic is not None
        indices, bounds = self._expansion.candidates(X, count, skip)
        distances = np.empty((len(X), 1, count), algebra.dtypes[0])
        step = max(1, _GATHERED_BYTES // (count * self.Y.array[0].nbytes))
        for start in range(0, len(X), step):
            rows = slice(start, start + step)
            a, b = X[rows, None].operand(), self.Y.take(indices[rows]).operand()
            engine.run(Problem(algebra, a, b, Store((distances[rows],))))
        # The direct sum, and then the distance, may each be rounded down.
        bounds *= 1 - (X.array.shape[1] + 8) * float(np.finfo(X.dtype).eps)
        info = np.finfo(distances.dtype)
        floors = self.measure.formula.quadratic.floor(bounds) * (1 - 2 * float(info.eps)) - info.smallest_normal
        return distances[:, 0], indices, floors


def _sifted(sieve: Sieve, count: int, X: Points, skip: Skip, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Writes the best candidates into `values` and `indices`, and gives the rows that are not proved."""
    with np.errstate(all="ignore"):
        distances, found, floors = sieve(X, count, skip)
    before, after = distances[:, :-1], distances[:, 1:]
    ordered = (before < after) | ((before == after) & (found[:, :-1] < found[:, 1:]))
    rows = np.flatnonzero(~ordered.all(axis=1))
    order = rows[:, None], np.lexsort((found[rows], distances[rows]))
    distances[rows], found[rows] = distances[order], found[order]
    k = values.shape[1]
    values[...], indices[...] = distances[:, :k], found[:, :k]
    return np.flatnonzero(~(values[:, -1] < floors))


def _part(skip: Skip, rows: slice | np.ndarray) -> Skip:
    return None if skip is None else skip[rows]

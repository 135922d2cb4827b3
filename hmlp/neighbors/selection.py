"""Finds each query's nearest points: directly, or by a cheaper ranking whose outcome is then proved.

A sieve gives each query a few more candidates than it needs, their distances exactly as the direct search
computes them, and a floor: any other point is at least that far, or is ordered after all the candidates. If
the k-th candidate is below the floor, the first k are the answer. Other queries are searched directly. The
results are therefore the same, to the bit, whichever way a query goes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import neg
from typing import NamedTuple

import numpy as np

from hmlp.distances.expansion import Expansion
from hmlp.gate.outputs import allocate
from hmlp.gkmx.progress import tracking
from hmlp.ops.graph import Algebra, Op
from hmlp.pairs.formula import Formula, Quadratic
from hmlp.pairs.measure import Measure, Points
from hmlp.pairs.metric import Metric, algebra_of
from hmlp.problem.domains import Ranges
from hmlp.problem.pairing import Pairing
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Nearest, Store
from hmlp.programs.batches import Batch
from hmlp.programs.parts import sort_rows
from hmlp.run import ran_pruned, run

LEAST_QUERIES = 48  # Fewer do not repay a sieve's extra passes over Y.
LEAST_POINTS_PER_CANDIDATE = 256  # Recomputing a candidate costs about a hundred of the sieve's comparisons.
LEAST_DIMENSION = 8  # Below it, the expansion saves less than its recomputation costs.
FIRST_CHUNK = 96  # Queries, enough to show whether a sieve works on this data.

_LONGEST_FLOAT32_PRODUCT = 8192  # Past it, the error bound is as wide as the gaps between neighbours.
_CHUNK_CANDIDATES = 1 << 19
_TOLERATED_FAILURES = 0.25  # With more, sieving first is no quicker than the direct search alone.


class Candidates(NamedTuple):
    distances: np.ndarray  # (queries, count)
    indices: np.ndarray
    floors: np.ndarray  # (queries,)


Sieve = Callable[[Points, np.ndarray | None], Candidates]  # Takes the queries, and the j that each skips.


class Search:
    """The neighbours of any queries among one point set."""

    def __init__(self, measure: Measure, Y: Points) -> None:
        self.measure, self.Y = measure, Y
        self._expansions: dict[np.dtype, Expansion | None] = {}

    def ranking(self, X: Points, batch: Batch | None = None, mask: Op | None = None) -> tuple[Pairing, np.dtype]:
        """Floats that are less for a nearer point, and the dtype of the metric's own value."""
        ranking, dtype = self._unmasked_ranking(X, batch)
        return ranking._replace(mask=batch.bound(mask) if batch and mask else mask), dtype

    def _unmasked_ranking(self, X: Points, batch: Batch | None) -> tuple[Pairing, np.dtype]:
        measure, dtype = self.measure, self.measure.dtype
        if measure.formula.descending:
            measure = Measure(Formula(replace(measure.formula.ops, opkernel=neg)))
        if dtype is not None:
            return measure.pairing(X, self.Y, np.promote_types(dtype, np.float32), batch=batch), dtype
        ranking = measure.pairing(X, self.Y, batch=batch)
        algebra = ranking.algebra
        dtype = algebra.dtypes[0]
        if algebra.is_tuple or dtype.kind == "c":
            gives = "a tuple" if algebra.is_tuple else dtype
            raise TypeError(f"metric must give one real number to order neighbours by, but gives {gives}")
        if dtype.kind != "f" or dtype.itemsize < 4:
            ranking = measure.pairing(X, self.Y, np.float64, batch=batch)
        return ranking, dtype

    def nearest(self, X: Points, k: int, skip: np.ndarray | None, ranking: Pairing) -> Nearest:
        algebra, (count, dimension) = ranking.algebra, (ranking.a.shape[0], X.array.shape[1])
        hint = "ask for fewer neighbours, or pass the queries in parts"
        indices = allocate((count, k), np.int64, hint=hint)
        result, done = Nearest(allocate((count, k), algebra.dtypes[0], hint=hint), indices, skip), 0
        if ranking.ranges is not None or ranking.mask is not None:
            run(ranking.problem(result))
            return result
        if ran_pruned(ranking.problem(result)):
            return result
        ranking = ranking._replace(clouds=None)
        with tracking(count * dimension * len(self.Y)):
            for sieve in self._sieves(X, k, algebra):
                done += self._sift(sieve, algebra, X[done:], _part(result, slice(done, None)))
                if done == count:
                    return result
            rest = ranking._replace(a=X[done:].operand()) if done else ranking
            run(rest.problem(_part(result, slice(done, None))))
        return result

    def _sift(self, sieve: Sieve, algebra: Algebra, X: Points, result: Nearest) -> int:
        """Answers queries, in growing chunks, until the sieve proves too few. Gives how many it answered."""
        done, size = 0, FIRST_CHUNK
        while done < len(X):
            queries, sink = X[done : done + size], _part(result, slice(done, done + size))
            with np.errstate(all="ignore"):
                failed = _keep_best(sieve(queries, sink.skip), sink)
            is_futile = len(failed) > _TOLERATED_FAILURES * len(queries)
            if is_futile and not done:
                break
            if len(failed):
                again = _part(sink, failed)
                problem = self.measure.by_algebra(algebra, queries, self.Y).problem(again)
                run(problem._replace(a=problem.a.picked(failed)))
                sink.values[failed], sink.indices[failed] = again.values, again.indices
            done += len(queries)
            if is_futile:
                break
            size = max(FIRST_CHUNK, min(64 * size, _CHUNK_CANDIDATES // sink.values.shape[1]))
        return done

    def _sieves(self, X: Points, k: int, algebra: Algebra) -> Iterator[Sieve]:
        """Those that are worth trying on these queries, the quickest first."""
        formula, dimension = self.measure.formula, X.array.shape[1]
        quadratic = formula.quadratic
        count = k + 1 + k // 16 + min(3, dimension // 32)  # The error bound grows with the dimension.
        if quadratic is None or len(X) < LEAST_QUERIES or len(self.Y) <= count * LEAST_POINTS_PER_CANDIDATE:
            return
        # Only a bound is wanted of the products, so float32 often serves for float64 points too.
        for dtype in dict.fromkeys([np.dtype(np.float32), self.Y.dtype]):
            fits = LEAST_DIMENSION <= dimension and (dimension <= _LONGEST_FLOAT32_PRODUCT or dtype.itemsize > 4)
            if fits and (expansion := self._expansion(quadratic, dtype)):
                yield partial(self._by_expansion, expansion, quadratic, algebra, count)
        if formula.unguarded and self.measure.is_in_safe_range(X, self.Y):
            yield partial(self._by_squares, Metric(formula.unguarded.op2), algebra.dtypes[0], k + 1)

    def _expansion(self, quadratic: Quadratic, dtype: np.dtype) -> Expansion | None:
        if dtype not in self._expansions:
            expansion = Expansion(self.Y, quadratic.w, dtype)
            self._expansions[dtype] = None if expansion.may_overflow(expansion.y_norms).any() else expansion
        return self._expansions[dtype]

    def _by_squares(self, ops: Metric, dtype: np.dtype, count: int, X: Points, skip: np.ndarray | None) -> Candidates:
        """Ranks without the square root, which can give two sums the same distance."""
        sums, indices = np.empty((len(X), count), X.dtype), np.empty((len(X), count), np.int64)
        algebra = algebra_of(ops, X.dtype, self.Y.dtype)
        run(self.measure.by_algebra(algebra, X, self.Y).problem(Nearest(sums, indices, skip)))
        distances = np.sqrt(sums).astype(dtype, copy=False)
        # Other points with the last sum follow the last candidate, so they cannot enter if that stays last.
        stays_last = ((distances < distances[:, -1:]) | (indices <= indices[:, -1:])).all(axis=1)
        beyond = np.sqrt(np.nextafter(sums[:, -1], np.inf)).astype(dtype)
        return Candidates(distances, indices, np.where(stays_last, beyond, distances[:, -1]))

    def _by_expansion(
        self,
        expansion: Expansion,
        quadratic: Quadratic,
        algebra: Algebra,
        count: int,
        X: Points,
        skip: np.ndarray | None,
    ) -> Candidates:
        indices, bounds = expansion.candidates(X, count, skip)
        distances = _of_candidates(algebra, X, self.Y, indices)
        # The direct sum, and then the distance, may each be rounded down.
        bounds *= 1 - (X.array.shape[1] + 8) * float(np.finfo(X.dtype).eps)
        info = np.finfo(distances.dtype)
        floors = quadratic.floor(bounds) * (1 - 2 * float(info.eps)) - info.smallest_normal
        return Candidates(distances, indices, floors)


def _of_candidates(algebra: Algebra, X: Points, Y: Points, indices: np.ndarray) -> np.ndarray:
    """Each query's distances to the points of Y that its row of `indices` names."""
    (queries, count), distances = indices.shape, np.empty(indices.shape, algebra.dtypes[0])
    # The columns are all the candidates, query after query. Each query meets its own run of them,
    edges = np.arange(queries + 1, dtype=np.int64)
    domain = Ranges(edges, edges, np.column_stack([edges[:-1], edges[1:]]) * count)
    # so no two rows write the same column, and they can share one row of memory.
    out = np.broadcast_to(distances.ravel(), (queries, distances.size))
    run(Problem(algebra, X.operand(), Y.operand().picked(indices.ravel()), Store((out,)), domain=domain))
    return distances


def _keep_best(candidates: Candidates, sink: Nearest) -> np.ndarray:
    """Writes each query's best candidates into the sink, and gives the rows that are not proved."""
    (distances, indices, floors), k = candidates, sink.values.shape[1]
    sort_rows(distances, indices)
    sink.values[...], sink.indices[...] = distances[:, :k], indices[:, :k]
    return np.flatnonzero(~(sink.values[:, -1] < floors))


def _part(sink: Nearest, rows: slice | np.ndarray) -> Nearest:
    return Nearest(sink.values[rows], sink.indices[rows], None if sink.skip is None else sink.skip[rows])

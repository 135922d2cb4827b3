"""Sums to a tolerance in any dimension, by dropping small terms.

The magnitudes of a row's n terms add up to at least the greatest of them. So all the terms of at most `rtol / n` times
that one may go. A first descent finds it. In the second, the small terms are 0, and `pruning` skips their boxes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hmlp.gkmx.progress import counted_as
from hmlp.kernels.terms import Kernel, Term
from hmlp.problem.domains import ALL_PAIRS
from hmlp.problem.masking import folded_in
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Reduce, Store
from hmlp.pruning.goals import reindexed_problem
from hmlp.pruning.plan import Pruning, obstacle, order_ahead, pruning
from hmlp.run import run
from hmlp.summation.expression import value_time

# Times are nominal nanoseconds on one core.
LEAST_TIME = 2.5e8  # Of an exact sum. Deciding how to approximate one takes some ten milliseconds.
LEAST_POINTS = 1500  # On each side. Fewer do not pay for a tree over the other side's.

_TRIAL_TIME = 1.5e7  # To write the tests of both descents, and to try them.
_ROW_TIME = 500  # Of a descent, for each point: its place in the tree, and its tests.
_OVERREACH = 1.3  # A descent takes whole leaves, so it meets more pairs than matter.
_TESTING = 1.7  # Its tests cost this much more if they evaluate the kernel, as those of small terms do.
_WORTHWHILE = 0.7  # The greatest cost of both descents, over that of the exact sum.
_SURVEYED = 24  # Rows.


class Survey(NamedTuple):
    """What a sample of the terms suggests."""

    dense_time: float  # For all the pairs.
    exact_time: float  # At the least, if those whose terms are 0 are skipped.
    dropping_time: float
    peaks: np.ndarray  # The greatest term of each sampled row.

    @property
    def favours_dropping(self) -> bool:
        """The tree may rule out less than the sample does, so there must be much to gain."""
        return self.dropping_time < _WORTHWHILE * min(self.exact_time, self.dense_time / 2)


def is_large(kernel: Kernel) -> bool:
    """Whether the sum is of two point sets on the CPU, and may be worth approximating."""
    (m, n), clouds = kernel.shape, kernel.measured.clouds
    if clouds is None or not isinstance(clouds[0].points, np.ndarray):
        return False
    return min(m, n) >= LEAST_POINTS and is_worth_it(kernel, m * n)


def is_worth_it(kernel: Kernel, pairs: float) -> bool:
    return pairs * (1 + kernel.measure_cost() / 30) * kernel.real.itemsize / 8 >= LEAST_TIME


def survey(kernel: Kernel, term: Term, weights: np.ndarray | None, rtol: float) -> Survey:
    (m, n), rng = kernel.shape, np.random.default_rng(0)
    rows, columns = rng.integers(m, size=_SURVEYED), np.arange(0, n, min(64, max(1, n // 2048)))
    whole = folded_in(kernel.problem(term, Reduce((np.empty(m, kernel.real),))))
    sizes = np.empty((len(rows), len(columns)), kernel.real)
    sample = reindexed_problem(whole, rows, columns)._replace(sink=Store((sizes,)), domain=ALL_PAIRS, clouds=None)
    with counted_as(0):
        run(sample._replace(algebra=sample.algebra._replace(reduce=None)))

    with np.errstate(all="ignore"):
        least, most = _relative_sizes(None if weights is None else weights[columns], len(columns))
        peaks = (abs(sizes) * least).max(axis=1)
        kept = np.mean(~(abs(sizes) * most <= rtol / n * peaks[:, None]))
    steps = whole.shape.k * value_time(whole.algebra.fold.step.graph) / 2
    dense = m * n * (steps + value_time(whole.algebra.finish.graph)) * kernel.real.itemsize / 8
    descent = _ROW_TIME * (m + n) / 2
    exact = min(dense, descent + _OVERREACH * np.mean(sizes != 0) * dense)
    return Survey(dense, exact, _TRIAL_TIME + 4 * descent + _TESTING * _OVERREACH * kept * dense, peaks)


def thinned(kernel: Kernel, term: Term, weights: np.ndarray | None) -> Term:
    """The real term, with 0 wherever its products with the (n, r) weights may be dropped, if dropping them pays."""
    if not kernel.rtol or not is_large(kernel) or (weights is not None and not np.isfinite(weights).all()):
        return term
    if not (found := survey(kernel, term, weights, kernel.rtol)).favours_dropping:
        return term
    least, most = (x.astype(kernel.real) for x in _relative_sizes(weights, kernel.shape[1]))
    floors = _row_floors(kernel, term, found, least, most)
    return term if floors is None else _cut(term, floors, most)


def _relative_sizes(weights: np.ndarray | None, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest magnitude in each row of the weights, with each column over its own greatest.

    The greatest is raised to where float32 still holds it, unless it is truly 0.
    """
    if weights is None or not weights.any():
        return np.ones(n), np.ones(n)
    sizes = abs(weights).astype(np.float64)
    scales = sizes.max(axis=0)
    sizes = sizes[:, scales > 0] / scales[scales > 0]
    return sizes.min(axis=1), np.where(weights.any(axis=1), sizes.max(axis=1).clip(1e-37), 0)


def _cut(term: Term, floors: np.ndarray, most: np.ndarray) -> Term:
    zero = floors.dtype.type(0)

    def kept(t: Any, i: Any, j: Any) -> Any:
        value = term(t, i, j)
        return zero if abs(value) * most[j] < floors[i] else value

    return kept


def _row_floors(kernel: Kernel, term: Term, found: Survey, least: np.ndarray, most: np.ndarray) -> np.ndarray | None:
    """Below floors[i], `abs(term) * most[j]` may be dropped. None if that would not pay."""
    (m, n), real = kernel.shape, kernel.real
    with counted_as(0):
        out = np.empty(m, real)
        if obstacle(order_ahead(exact := kernel.problem(term, Reduce((out,))))):
            return None
        limit = _WORTHWHILE * (_pruning(exact).cost if found.exact_time < found.dense_time / 2 else 1)
        typical = np.full(m, kernel.rtol / n * np.median(np.nan_to_num(found.peaks)), real)
        if (cost := _pruning(kernel.problem(_cut(term, typical, most), Reduce((out,)))).cost) > limit:
            return None
        search = _pruning(kernel.peak_problem(lambda t, i, j: abs(term(t, i, j)) * least[j], out))
        if search.run is None or cost + search.cost > limit:
            return None
        search.run()
    # An infinite term says nothing of the others. Near the least normal number, rounding is no longer relative.
    floors = (out * np.float64(0.99 * kernel.rtol / n)).astype(real)
    return np.where(np.isfinite(floors) & (floors > 1e3 * np.finfo(real).smallest_normal), floors, real.type(0))


def _pruning(problem: Problem) -> Pruning:
    return pruning(problem, lambda each: run(each._replace(clouds=None)))

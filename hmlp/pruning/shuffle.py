"""Spreads out the columns of a search whose points lie in order, as sorted points or a trajectory do.

In their own order, each point on the way to a query is nearer than the last, and so enters its heap.
"""

from __future__ import annotations

import math

import numpy as np

from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Nearest
from hmlp.pruning.goals import reindexed_problem

_LEAST_ROWS, _LEAST_PAIRS = 8, 1 << 22  # Fewer do not repay picking the columns.
_SAMPLE = 64
_CLOSER = 0.25  # Consecutive points are in order if, in some coordinate, they differ by less than this share.


def shuffled(problem: Problem) -> Problem:
    """An equal problem without a mask, which is quicker if it is such a search."""
    sink, (_, m, n, _) = problem.sink, problem.shape
    if type(sink) is not Nearest or sink.labels is not None or isinstance(problem.domain, Ranges):
        return problem
    if m < _LEAST_ROWS or m * n < _LEAST_PAIRS or n < 8 * _SAMPLE or not _is_in_order(problem):
        return problem
    step = round(n * (math.sqrt(5) - 1) / 2)  # The golden ratio leaves no large gap at any stage.
    while math.gcd(step, n) > 1:
        step += 1
    columns = np.arange(n) * step % n
    return reindexed_problem(problem, None, columns)._replace(
        sink=Nearest(sink.values, sink.indices, sink.skip, columns)
    )


def _is_in_order(problem: Problem) -> bool:
    n = problem.shape.n
    if n >= 2**31:  # The shuffle's products would overflow.
        return False
    if problem.clouds or not problem.b.picks:
        points = problem.clouds[1].points if problem.clouds else problem.b.arrays[0]
        lines = np.arange(_SAMPLE) * (n // _SAMPLE)
        here, following = (points[lines + offset].real.astype(np.float64) for offset in (0, 1))
        with np.errstate(all="ignore"):
            near, far = (abs(here - other).sum(axis=0) for other in (following, np.roll(here, 25, axis=0)))
        return bool((near < _CLOSER * far).any())
    return False

"""A metric that is the same in every block, although some of its parameters come from all the points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from hmlp.distances import estimates
from hmlp.distances.measure import Measure
from hmlp.distances.metrics import METRICS, mahalanobis, seuclidean
from hmlp.distributed.tasks import Key, Tasks
from hmlp.pairs.problems import _CENTRE_SAMPLE, TracedMetric, central_point, sample
from hmlp.pairs.wide import displacements, is_wide


class Call(NamedTuple):
    metric: str | TracedMetric
    params: dict[str, Any]
    dtypes: tuple[np.dtype, np.dtype]  # Of X and Y.
    dimension: int
    centre: np.ndarray | None = None  # A sample of Y, from which every block takes the same origin.

    @property
    def _definition(self) -> Any:
        return METRICS.get(self.metric.lower()) if isinstance(self.metric, str) else None

    @property
    def estimated(self) -> str | None:
        """The name of the parameter that must be estimated from the points, if one must."""
        name = {seuclidean: "V", mahalanobis: "VI"}.get(self._definition)
        return name if name and self.params.get(name) is None else None

    def checked(self, count: int) -> Measure:
        """Checks the parameters for a population of `count` points, without any of them."""
        if self.estimated and count:
            estimates.check_count(count, self.dimension, self.estimated)
        x, y = (np.ones((1, self.dimension), dtype) for dtype in self.dtypes)
        return self.measure(x, y)

    def measure(self, x: np.ndarray, y: np.ndarray, i: int = 0, j: int = 0) -> Measure:
        """For the blocks that start at row i of X and row j of Y."""
        metric = self.metric.at(i, j) if isinstance(self.metric, TracedMetric) else self.metric
        params = dict(self.params)
        if self.estimated:  # Until there is an estimate, bools stand in for it, since they do not widen the result.
            ones = np.ones(self.dimension, bool)
            params[self.estimated] = np.diag(ones) if self.estimated == "VI" else ones
        return Measure(metric, params, x, y, (y if self.centre is None else self.centre,))

    def shared(self, tasks: Tasks, population: Sequence[da.Array]) -> Key | None:
        """The key of this call with what it needs from all the points, if anything. Y is the last of them."""
        if not (population and (self.estimated or self._definition is mahalanobis)):
            return None
        centre = tasks.block(sample(population[-1], _CENTRE_SAMPLE).rechunk(-1), 0, 0)
        blocks = [tasks.block(x, i, 0) for x in population for i in range(x.numblocks[0]) if self.estimated]
        moments = tasks.tree(_pooled, [tasks.add(_moments, x, centre) for x in blocks]) if blocks else None
        return tasks.add(_completed, centre, moments)


def _moments(call: Call, points: np.ndarray, centre: np.ndarray) -> tuple[Any, ...]:
    """The points' count, their mean less the origin, and the sums of their deviations' squares or, for VI, products."""
    origin, count, is_full = central_point(centre, np.dtype(float)), len(points), call.estimated == "VI"
    moved = (displacements(points, origin) if is_wide(points) else points - origin,)
    mean = estimates.mean(moved) if count else np.zeros(call.dimension)
    spread = (estimates.covariance if is_full else estimates.variances)(moved) if count > 1 else 0.0
    return count, mean, (count - 1) * spread


def _pooled(call: Call, first: tuple[Any, ...], *others: tuple[Any, ...]) -> tuple[Any, ...]:
    count, mean, scatter = first
    for more, other_mean, other_scatter in others:
        step, share = other_mean - mean, more / max(1, count + more)
        between = step * (step[:, None] if call.estimated == "VI" else step)
        count, mean, scatter = count + more, mean + share * step, scatter + other_scatter + count * share * between
    return count, mean, scatter


def _completed(call: Call, centre: np.ndarray, moments: tuple[Any, ...] | None) -> Call:
    params = dict(call.params)
    if moments is not None:
        count, mean, scatter = moments
        spread, mean = scatter / (count - 1), mean + central_point(centre, np.dtype(float))
        if call.estimated == "V":
            params["V"] = estimates.checked_variances(spread, count, "V")
        else:
            params["VI"] = estimates.inverse_covariance(spread, count, mean, call.dtypes)
    return call._replace(params=params, centre=centre)

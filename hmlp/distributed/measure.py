"""A metric that is the same in every block, although some of its parameters come from all the points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from hmlp.distributed.layout import Portable
from hmlp.distributed.tasks import Key, Tasks
from hmlp.ops.graph import Op
from hmlp.pairs import estimates
from hmlp.pairs.measure import Measure, measure_for
from hmlp.pairs.metric import TracedMetric
from hmlp.pairs.metrics import METRICS, mahalanobis
from hmlp.pairs.names import parameters
from hmlp.pairs.points import CENTRE_SAMPLE, central_point, sample


class Call(NamedTuple):
    metric: Portable
    params: dict[str, Any]
    dtypes: tuple[np.dtype, np.dtype]  # Of X and Y.
    dimension: int
    centre: np.ndarray | None = None  # A sample of Y, from which every block takes the same origin.
    mask: Op | None = None

    @property
    def estimated(self) -> str | None:
        """The name of the parameter that must be estimated from the points, if one must."""
        takes = parameters(METRICS.find(self.metric)) if isinstance(self.metric, str) else ()
        return next((name for name in estimates.ESTIMATED if name in takes and self.params.get(name) is None), None)

    def checked(self, count: int) -> Measure:
        """Checks the parameters for a population of `count` points, without any of them."""
        if self.estimated and count:
            estimates.check_count(count, self.dimension, self.estimated)
        x, y = (np.ones((1, self.dimension), dtype) for dtype in self.dtypes)
        return self.measure(x, y)

    def measure(self, x: np.ndarray, y: np.ndarray, i: int = 0, j: int = 0) -> Measure:
        """For the blocks that start at row i of X and row j of Y."""
        metric = self.metric.at(i, j) if isinstance(self.metric, TracedMetric) else self.metric
        # Until `shared` has made the estimate, an empty population stands in, for which V and VI are ones.
        return measure_for(metric, self.params, x, y, (y[:0] if self.centre is None else self.centre,))

    def shared(self, tasks: Tasks, population: Sequence[da.Array]) -> Key | None:
        """The key of this call with what it needs from all the points, if anything. Y is the last of them."""
        needs_origin = isinstance(self.metric, str) and METRICS.find(self.metric) is mahalanobis
        if not (population and (self.estimated or needs_origin)):
            return None
        centre = tasks.block(sample(population[-1], CENTRE_SAMPLE).rechunk(-1), 0, 0)
        blocks = [tasks.block(x, i, 0) for x in population for i in range(x.numblocks[0]) if self.estimated]
        moments = tasks.tree(_pooled, [tasks.add(_moments, x, centre) for x in blocks]) if blocks else None
        return tasks.add(_completed, centre, moments)


def _moments(call: Any, points: np.ndarray, centre: np.ndarray) -> estimates.Moments:
    return estimates.moments(call.estimated, points, central_point(centre, np.dtype(float)))


def _pooled(call: Call, *parts: estimates.Moments) -> estimates.Moments:
    return reduce(estimates.pooled, parts)


def _completed(call: Call, centre: np.ndarray, total: estimates.Moments) -> Call:
    params = dict(call.params)
    if name := call.estimated:
        params[name] = estimates.estimate(name, total, central_point(centre, np.dtype(float)), call.dtypes)
    return call._replace(params=params, centre=centre)

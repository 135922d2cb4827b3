"""A metric that is the same in every block, although some of its parameters come from all the points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from hmlp._distances import embeddings
from hmlp._distances.measure import Measure
from hmlp._distances.metrics import METRICS, mahalanobis, seuclidean
from hmlp._distances.problems import _CENTRE_SAMPLE, TracedMetric, sample
from hmlp.distributed._tasks import Key, Members, Tasks


class Call(NamedTuple):
    metric: str | TracedMetric
    params: dict[str, Any]
    dtypes: tuple[np.dtype, np.dtype]  # Of X and Y.
    dimension: int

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
        if self.estimated == "VI" and count <= self.dimension:
            raise ValueError(f"VI cannot be estimated from {count} points with {self.dimension} coordinates; pass it")
        ones = np.ones(self.dimension, bool)  # Bools do not widen the result.
        x, y = (np.ones((1, self.dimension), dtype) for dtype in self.dtypes)
        return self.measure(x, y, (np.diag(ones) if self.estimated == "VI" else ones,), None)

    def measure(
        self, x: np.ndarray, y: np.ndarray, estimate: Members | None, centre: Any, i: int = 0, j: int = 0
    ) -> Measure:
        """For the blocks that start at row i of X and row j of Y."""
        metric = self.metric.at(i, j) if isinstance(self.metric, TracedMetric) else self.metric
        params = self.params | ({self.estimated: estimate[0]} if self.estimated and estimate else {})
        return Measure(metric, params, x, y, (y if centre is None else centre,))

    def shared(self, tasks: Tasks, population: Sequence[da.Array]) -> tuple[Key | None, Key | None]:
        """The keys of `estimate` and `centre` for `measure`. Y is the last of the population."""
        estimate = centre = None
        if self.estimated:
            moments = [tasks.add(_moments, tasks.block(x, i, 0)) for x in population for i in range(x.numblocks[0])]
            estimate = tasks.add(_estimate, tasks.tree(_pooled, moments))
        if self._definition is mahalanobis:  # Equal points must be whitened about one origin to stay equal.
            centre = tasks.block(sample(population[-1], _CENTRE_SAMPLE).rechunk(-1), 0, 0)
        return estimate, centre


def _moments(call: Call, points: np.ndarray) -> tuple[Any, ...]:
    """The points' count, their mean, and the sums of the squares (for VI, the products) of their deviations."""
    is_full = call.estimated == "VI"
    count, mean = len(points), points.sum(axis=0, dtype=np.float64) / max(1, len(points))
    if count < 2:
        return count, mean, np.zeros((call.dimension,) * (1 + is_full))
    return count, mean, (count - 1) * (embeddings.covariance if is_full else embeddings.variances)((points,))


def _pooled(call: Call, first: tuple[Any, ...], *others: tuple[Any, ...]) -> tuple[Any, ...]:
    count, mean, scatter = first
    for more, other_mean, other_scatter in others:
        step, share = other_mean - mean, more / max(1, count + more)
        between = step * (step[:, None] if call.estimated == "VI" else step)
        count, mean, scatter = count + more, mean + share * step, scatter + other_scatter + count * share * between
    return count, mean, scatter


def _estimate(call: Call, moments: tuple[Any, ...]) -> Members:
    count, _, scatter = moments
    spread = scatter / np.float64(count - 1)
    if not np.isfinite(spread).all():
        raise ValueError(f"{call.estimated} cannot be estimated, because the points' spread is not finite; pass it")
    if call.estimated == "V":
        return (spread,)
    try:
        return (np.linalg.inv(spread),)
    except np.linalg.LinAlgError:
        raise np.linalg.LinAlgError("VI cannot be estimated, because the covariance is singular; pass it") from None

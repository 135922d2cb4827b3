"""Binds a metric and its parameters to the dtypes of two point sets, and poses its problems."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from hmlp.distances.formula import Formula, Space
from hmlp.distances.metrics import METRICS
from hmlp.gate.arrays import Array, as_array, native
from hmlp.ops.algebra import prepare_op
from hmlp.ops.graph import Algebra, Shortcut
from hmlp.pairs.metric import Metric
from hmlp.pairs.names import suggestion
from hmlp.pairs.points import magnitudes, operand, result_dtype, working_dtype
from hmlp.pairs.problems import algebra_of, on_host
from hmlp.pairs.wide import WIDE, coordinate_dtype
from hmlp.problem.problem import Operand, Problem, Sink

ARRAY_PARAMETERS = {"w": 1, "V": 1, "VI": 2}  # With their numbers of axes.

# Against fewer points than this, the ops that suit all magnitudes cost less than a scan for the magnitudes.
_WORTH_A_SCAN = 8


class Points:
    """A point set as a formula's ops see it."""

    def __init__(self, array: Array, dtype: np.dtype, known: tuple[float, float] | None = None) -> None:
        self.array, self.dtype = array, dtype
        self.packed: np.ndarray | None = None
        self._magnitudes = known

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: slice) -> Points:
        return Points(self.array[rows], self.dtype, self._magnitudes)

    def operand(self) -> Operand:
        return operand(self.array, self.dtype)

    def scan(self) -> tuple[float, float]:
        if self._magnitudes is None:
            self._magnitudes = magnitudes(self.array)
        return self._magnitudes

    def lies_within(self, limits: tuple[float, float], partners: int) -> bool:
        """Whether the magnitudes are within the limits. False if, for so few partners, it is not worth knowing."""
        if self._magnitudes is None and partners < _WORTH_A_SCAN <= len(self):
            return False
        least, greatest = self.scan()
        return limits[0] <= least and greatest <= limits[1]


class Measure:
    """A metric, ready for points like X and Y: of their dtypes and dimension, and wide only if they are.

    A built-in metric's results are `at_least` as precise as that dtype.
    """

    def __init__(
        self,
        metric: str | Metric,
        params: Mapping[str, Any],
        X: Array,
        Y: Array,
        population: tuple[Array, ...],
        at_least: np.dtype | None = None,
    ) -> None:
        self.dtype: np.dtype | None = None  # Of the results. With a user's metric, the ops decide.
        self.coordinates: np.dtype | None = None  # As in `Space`.
        self._columns: np.ndarray | None = None  # The coordinates that count, unless all do.
        if isinstance(metric, Metric):
            for name in params:
                raise TypeError(f"a Metric takes no parameter {name!r}; let its ops capture the value")
            self.formula = Formula(metric)
            return
        definition = _definition(metric, params)
        arrays = {
            name: _array_parameter(name, value, X)
            for name, value in params.items()
            if name in ARRAY_PARAMETERS and value is not None
        }
        self.dtype = result_dtype(X, Y, *arrays.values())
        if at_least is not None:
            self.dtype = np.promote_types(self.dtype, at_least)
        dimension, working = X.shape[1], working_dtype(self.dtype, X.shape[1])
        self.coordinates = coordinate_dtype(working, X, Y)
        arrays = {name: array.astype(working) for name, array in arrays.items()}
        if "w" in arrays and not arrays["w"].all():  # A weight of 0 leaves a coordinate out, whatever it holds.
            self._columns = np.flatnonzero(arrays["w"])
            dimension, arrays["w"] = len(self._columns), arrays["w"][self._columns]
        space = Space(dimension, working, (X.dtype, Y.dtype), population, self.coordinates)
        self.formula = definition(space, **{**params, **arrays})
        if self.coordinates == WIDE and self.formula.embed is None:  # The quicker ways need plain floats.
            self.formula = self.formula._replace(quadratic=None, finite_op1=None)

    def points(self, array: Array) -> Points:
        if self._columns is not None:
            array = array.take(self._columns, axis=1)
        if self.formula.embed is not None:
            array = self.formula.embed(array)
        elif self.coordinates is not None:
            return Points(array, self.coordinates)
        return Points(array, native(array.dtype))

    def pair(self, X: Array, Y: Array) -> tuple[Points, Points]:
        a = self.points(X)
        return a, a if Y is X else self.points(Y)

    def is_tame(self, a: Points, b: Points) -> bool:
        """Whether `formula.ops` has nothing to guard against, for these points."""
        limits = self.formula.tame_range
        return self.formula.tame is None or (a.lies_within(limits, len(b)) and b.lies_within(limits, len(a)))

    def ops(self, a: Points, b: Points) -> Metric:
        """The cheapest ops that are right for these points."""
        return self.formula.tame if self.formula.tame and self.is_tame(a, b) else self.formula.ops

    def algebra(self, a: Points, b: Points) -> Algebra:
        return algebra_of(self.ops(a, b), a.dtype, b.dtype, self.dtype)

    def problem(self, algebra: Algebra, a: Points, b: Points, sink: Sink) -> Problem:
        shortcut = self._shortcut if b.packed is None else None
        return Problem(algebra, a.operand(), b.operand()._replace(packed=b.packed), sink, None, shortcut, sink.domain)

    @cached_property
    def _shortcut(self) -> Shortcut | None:
        dtype = self.coordinates
        if self.formula.finite_op1 is None or dtype is None:
            return None
        cheap = algebra_of(replace(self.formula.ops, op1=self.formula.finite_op1), dtype, dtype)
        return Shortcut(cheap.fold.step, prepare_op(lambda x: ~np.isfinite(x), (dtype,)))


def _definition(metric: Any, params: Mapping[str, Any]) -> Callable[..., Formula]:
    if callable(metric):
        raise TypeError(
            "metric cannot be a function of two whole rows; describe it coordinate by coordinate with "
            "hmlp.Metric, for example Metric(lambda x, y: abs(x - y))"
        )
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a name or an hmlp.Metric, not {type(metric).__name__}")
    if metric.lower() not in METRICS:
        names = sorted({definition.__name__ for definition in METRICS.values()})
        raise ValueError(f"unknown metric {metric!r}{suggestion(metric, METRICS)}; the metrics are {', '.join(names)}")
    definition = METRICS[metric.lower()]
    for name in params:
        if name not in _parameters(definition):
            takes = ", ".join(_parameters(definition)) or "none"
            raise TypeError(f"the metric {metric!r} has no parameter {name!r}; it takes {takes}")
    return definition


@cache
def _parameters(definition: Callable[..., Formula]) -> tuple[str, ...]:
    return tuple(inspect.signature(definition).parameters)[1:]


def _array_parameter(name: str, value: Any, X: Array) -> np.ndarray:
    array = on_host(as_array(value, name, device=not isinstance(X, np.ndarray)))
    shape = (X.shape[1],) * ARRAY_PARAMETERS[name]
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, to match the coordinates, but has shape {array.shape}")
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not {array.dtype}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but has NaN or infinity")
    if array.ndim == 1 and (array < 0).any():
        raise ValueError(f"{name} must not be negative, but {name}[{array.argmin()}] is {array.min()}")
    return array

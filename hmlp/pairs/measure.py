"""Binds a metric and its parameters to the dtypes of two point sets, and poses its problems.

Every function of two point sets gets its `Pairing` from a `Measure`. The `params` that these functions take are the
metric's own, and `boxsize` if there is one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, as_array, native
from hmlp.gate.bfloat16 import BFLOAT16
from hmlp.gate.box import Box, checked_box
from hmlp.gate.host import numeric
from hmlp.ops import kinds
from hmlp.ops.algebra import prepare_op
from hmlp.ops.graph import Algebra, Shortcut
from hmlp.ops.limits import CACHED_TRACES
from hmlp.ops.periodic import algebra_in_box
from hmlp.ops.trace import Traced
from hmlp.ops.vectors import Vector
from hmlp.pairs.estimates import ESTIMATED
from hmlp.pairs.formula import Formula, Space
from hmlp.pairs.metric import FunctionMetric, Metric, algebra_of
from hmlp.pairs.metrics import METRICS, OF_DIFFERENCES
from hmlp.pairs.names import parameters
from hmlp.pairs.operands import Points, unit_vectors
from hmlp.pairs.points import on_host, result_dtype, working_dtype
from hmlp.pairs.scans import Magnitudes
from hmlp.pairs.wide import WIDE, is_wide
from hmlp.problem.pairing import Pairing
from hmlp.programs.batches import Batch
from hmlp.programs.program import program_of
from hmlp.programs.reductions import dtype_of
from hmlp.programs.stages import paired
from hmlp.pruning.pairs import MAX_DEPTH

ARRAY_PARAMETERS = {"w": 1, "V": 1, "VI": 2}  # With their numbers of axes.

_LARGE_MEMBER = 1 << 26  # Steps. They take some ten times as long as a call from Python.


@dataclass
class Measure:
    """A metric, ready for points like X and Y: of their dtypes and dimension, and wide only if they are."""

    formula: Formula
    dtype: np.dtype | None = None  # Of the results. With a user's metric, the ops decide.
    coordinates: np.dtype | None = None  # As in `Space`.
    columns: np.ndarray | None = None  # The coordinates that count, unless all do.
    trace: Callable[..., Algebra] = algebra_of  # Or a function that wraps it.
    box: Box | None = None

    def points(self, array: Array, known: Magnitudes | None = None) -> Points:
        """`array` may be `BFLOAT16`. `known` are its magnitudes."""
        formula = self.formula
        # A tree, which is for few dimensions, needs the coordinates themselves.
        is_read_in_place = isinstance(array, np.ndarray) and array.shape[1] > MAX_DEPTH and self.columns is None
        if is_read_in_place and formula.unit_dtype is not None:
            return unit_vectors(array, formula.unit_dtype)
        if array.dtype == BFLOAT16 and (
            formula.embed or isinstance(formula.ops, FunctionMetric) or not is_read_in_place
        ):
            array = numeric(array, "the points")
        if self.columns is not None:
            array = array.take(self.columns, axis=1)
        if formula.embed is not None:
            array, known = formula.embed(array), None
        elif self.coordinates is not None:
            return Points(array, self.coordinates, known)
        return Points(array, np.dtype(np.float32) if array.dtype == BFLOAT16 else native(array.dtype), known)

    def pair(self, X: Array, Y: Array) -> tuple[Points, Points]:
        a = self.points(X)
        return a, a if Y is X else self.points(Y)

    def is_in_safe_range(self, a: Points, b: Points) -> bool:
        limits = self.formula.safe_range
        if self.box is not None and (self.box.periods < limits[0]).any():
            return False
        return a.lies_within(limits, len(b)) and b.lies_within(limits, len(a))

    def algebra(self, a: Points, b: Points, dtype: Any = None, *, guarded: bool = True) -> Algebra:
        """The cheapest ops that are right for these points, with results in `dtype` or else the metric's own.

        Unless `guarded`, the caller knows that a sum which overflows or underflows does no harm.
        """
        ops = self.formula.ops
        if self.formula.unguarded and (not guarded or self.is_in_safe_range(a, b)):
            ops = self.formula.unguarded
        algebra = self.trace(ops, a.dtype, b.dtype, self.dtype if dtype is None else dtype)
        return algebra if self.box is None else algebra_in_box(algebra, self.box, sees_images=self.dtype is None)

    def pairing(
        self, a: Points, b: Points, dtype: Any = None, *, guarded: bool = True, batch: Batch | None = None
    ) -> Pairing:
        """The metric of those points, with `dtype` and `guarded` as above. With a batch, they are its flat ones."""
        if isinstance(ops := self.formula.ops, FunctionMetric):
            dtype = self.dtype if dtype is None else dtype
            pairing = _of_function(ops, batch or Batch(a.array, b.array), dtype, self.box)
        else:
            pairing = self.by_algebra(self.algebra(a, b, dtype, guarded=guarded), a, b)
            pairing = pairing if batch is None else batch.spread(pairing)
        return pairing._replace(clouds=(a.cloud, b.cloud)) if batch is None or batch.count == 1 else pairing

    def by_algebra(self, algebra: Algebra, a: Points, b: Points) -> Pairing:
        return Pairing(algebra, a.operand(), b.operand(), self._shortcut)

    @cached_property
    def _shortcut(self) -> Shortcut | None:
        dtype = self.coordinates
        if self.formula.finite_op1 is None or dtype is None:
            return None
        cheap = algebra_of(replace(self.formula.ops, op1=self.formula.finite_op1), dtype, dtype)
        return Shortcut(cheap.fold.step, prepare_op(lambda x: ~np.isfinite(x), (dtype,)))


def _of_function(metric: FunctionMetric, batch: Batch, dtype: Any, box: Box | None) -> Pairing:
    boxsize = None if box is None else box.periods
    with program_of(metric.function, batch, metric.noun, most_arguments=2, boxsize=boxsize) as program:
        if program.is_tuple or type(value := program.members[0]) is Vector:
            raise TypeError(f"{metric.noun} must give one number; hmlp.pairwise takes tuples and vectors")
        dtype = dtype_of(value) if dtype is None else np.dtype(dtype)
        return paired(program, [program.r.force(value, kinds.of_dtype(dtype, "out"))], [dtype])


def with_boxsize(params: dict[str, Any], boxsize: Any) -> dict[str, Any]:
    """The `params` for the functions below."""
    return params if boxsize is None else params | {"boxsize": boxsize}


def split_box(params: Mapping[str, Any], X: Array, Y: Array) -> tuple[Mapping[str, Any], Box | None]:
    """The metric's or the kernel's own parameters, and the checked box."""
    if "boxsize" not in params:
        return params, None
    own = dict(params)
    return own, checked_box(own.pop("boxsize"), (X.shape[1], Y.shape[1]), (X.dtype, Y.dtype))


def measure_for(
    metric: Any, params: Mapping[str, Any], X: Array, Y: Array, population: tuple[Array, ...], at_least: Any = None
) -> Measure:
    """For the arguments of `cdist`. The last two matter only to a built-in metric."""
    if isinstance(metric, str):
        params, box = split_box(params, X, Y)
        definition = METRICS.find(metric, params)
        if box is not None and definition not in OF_DIFFERENCES:
            raise ValueError(f"boxsize needs a metric that is a function of x - y, but {metric!r} is not")
        return built_in_measure(definition, params, X, Y, population, at_least, box)
    return users_measure(metric, params, X, Y)


def goes_by_members(metric: Any, batch: Batch) -> bool:
    """Whether a batch is measured one member at a time, as separate calls would be.

    V and VI, and the origin that they are applied from, belong to each member. And a large member is quicker on
    its own, by a tree, by a matrix product or in parts along j.
    """
    if not isinstance(metric, str):
        return False
    is_large = batch.pairs() * batch.x.width >= _LARGE_MEMBER * batch.count
    return is_large or is_estimating(metric)


def is_estimating(metric: Any) -> bool:
    """Whether it is one that looks at its population."""
    return isinstance(metric, str) and not ESTIMATED.isdisjoint(parameters(METRICS.find(metric)))


def users_measure(metric: Any, params: Mapping[str, Any], X: Array, Y: Array, noun: str = "metric") -> Measure:
    """For whatever was passed as a metric or a kernel and is not a name. Its ops see X and Y as they are.

    In a box they see floats.
    """
    params, box = split_box(params, X, Y)
    if isinstance(metric, Traced) or (callable(metric) and not isinstance(metric, Metric)):
        return Measure(Formula(FunctionMetric(function=with_params(metric, params), noun=noun)), box=box)
    if not isinstance(metric, Metric):
        raise TypeError(
            f"{noun} must be a name, a function of two points or an hmlp.Metric, not {type(metric).__name__}"
        )
    for name in params:
        raise TypeError(f"a Metric takes no parameter {name!r}; let its ops capture the value")
    trace = _kernel_algebra if noun == "kernel" else algebra_of
    return Measure(Formula(metric), coordinates=None if box is None else box.dtype, trace=trace, box=box)


def with_params(function: Any, params: Mapping[str, Any]) -> Any:
    """As in SciPy, a function gets the parameters as keywords."""
    return partial(function, **params) if params else function


def _kernel_algebra(*arguments: Any) -> Algebra:
    algebra = algebra_of(*arguments)
    if algebra.is_tuple:
        raise TypeError("kernel is a Metric that gives a tuple; give it an opkernel that returns one number")
    return algebra


def built_in_measure(
    definition: Callable[..., Formula],
    params: Mapping[str, Any],
    X: Array,
    Y: Array,
    population: tuple[Array, ...] = (),
    at_least: Any = None,
    box: Box | None = None,
) -> Measure:
    """`population` is as in `Space`. The results are `at_least` as precise as that dtype."""
    arrays = {
        name: _array_parameter(name, value, X)
        for name, value in params.items()
        if name in ARRAY_PARAMETERS and value is not None
    }
    dtype = result_dtype(X, Y, *arrays.values())
    if at_least is not None:
        dtype = np.promote_types(dtype, at_least)
    working = working_dtype(dtype, X.shape[1])
    coordinates = WIDE if is_wide(X) or (Y is not X and is_wide(Y)) else working
    space = Space(X.shape[1], working, (X.dtype, Y.dtype), (), coordinates, box is not None)
    if not params and ESTIMATED.isdisjoint(parameters(definition)):
        return Measure(_remembered_formula(definition, space), dtype, coordinates, trace=_remembered_algebra, box=box)
    arrays, columns = {name: array.astype(working) for name, array in arrays.items()}, None
    if "w" in arrays and not arrays["w"].all():  # A weight of 0 leaves a coordinate out, whatever it holds.
        columns = np.flatnonzero(arrays["w"])
        space, arrays["w"] = space._replace(dimension=len(columns)), arrays["w"][columns]
        box = box and box._replace(periods=box.periods[columns])
    formula = _formula(definition, space._replace(population=population), **{**params, **arrays})
    return Measure(formula, dtype, coordinates, columns, box=box)


def _formula(definition: Callable[..., Formula], space: Space, **params: Any) -> Formula:
    formula = definition(space, **params)
    # The quicker ways need plain floats, and plain differences.
    if (space.coordinates == WIDE and formula.embed is None) or space.is_periodic:
        return formula._replace(quadratic=None, finite_op1=None)
    return formula


# Without parameters or estimates, a formula depends on its space alone, and its ops capture nothing that can change.
_remembered_formula = lru_cache(CACHED_TRACES)(_formula)
_remembered_algebra = lru_cache(CACHED_TRACES)(algebra_of)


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

"""The argument `metric` or `kernel`, with its parameters: as the top level takes it, and as a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hmlp.gradients import folds
from hmlp.gradients.calls import Call, Layout
from hmlp.gradients.drafts import Arrays, Draft, Variable, bound, drafting
from hmlp.gradients.metrics import METRICS, Norm
from hmlp.ops.captured import Selection
from hmlp.ops.graph import Algebra, Op
from hmlp.ops.periodic import as_seen, function_in_box
from hmlp.ops.trace import Traced
from hmlp.ops.vectors import as_vector, point
from hmlp.pairs.measure import users_measure, with_params
from hmlp.pairs.metric import Metric, TracedMetric, algebra_of
from hmlp.pairs.points import point_sets
from hmlp.programs.program import traced

DIFFERENTIABLE = ("w", "V", "VI", "gamma", "coef0")  # Of the parameters of the built-in ones.


class Measured:
    """`noun` is "metric" or "kernel"."""

    def __init__(
        self, call: Call, layout: Layout, given: Any, params: Mapping[str, Any], boxsize: Any, noun: str
    ) -> None:
        for name in params.keys() & {"out", "rtol"}:
            raise TypeError(f"{name} is only for the top-level functions, which have no gradients")
        point_sets(*[sets.flat.phantom() for sets in (layout.x, layout.y)])
        self.layout, self.boxsize, self.params = layout, call.constant(boxsize, "boxsize"), dict[str, Any]()
        self.box, self.choice = layout.box(self.boxsize), given
        if isinstance(given, str):
            self.params = {name: _parameter(call, name, value) for name, value in params.items()}
        elif callable(given):
            function = call.traceable(with_params(given, params))
            function = traced(function, layout.x, layout.y, noun, 2, boxsize=self.boxsize)
            self.choice, self.boxsize = function._replace(op=call.op(function.op)), None  # It is in the box already.
        else:
            users_measure(given, params, layout.x.none(), layout.y.none(), noun)  # Refuses all but a Metric.
            op2, op1, opkernel = map(call.traceable, (given.op2, given.op1, given.opkernel))
            metric = Metric(op2, op1, opkernel, call.constant(given.init_v, "init_v"), given.acc_dtype)
            dtypes = (layout.x.dtype, layout.y.dtype) if self.box is None else (self.box.dtype,) * 2
            self.choice = folds.as_inputs(call, algebra_of(metric, *dtypes))

    @property
    def is_named(self) -> bool:
        return isinstance(self.choice, str)

    def arguments(self, arrays: Arrays) -> tuple[Any, dict[str, Any]]:
        """For a top-level function: the metric or the kernel, and its keywords."""
        params = {name: arrays[x] if type(x) is Variable else x for name, x in self.params.items()}
        choice = self.choice
        if isinstance(choice, Traced):
            choice = choice._replace(op=bound(choice.op, arrays))
        elif isinstance(choice, Algebra):
            choice = TracedMetric(algebra=folds.with_ops(choice, lambda op: bound(op, arrays)))
        return choice, params | {"boxsize": self.boxsize}

    def users_function(self) -> Op:
        """If it is not named."""
        if isinstance(self.choice, Traced):
            return self.choice.op
        return self._in_box(lambda x, y: folds.function_of(self.choice, x, y))

    def built_in_function(self, name: str, params: Mapping[str, Any], dtype: np.dtype, norm: Norm) -> Op:
        """The metric of that name, computed in `dtype`."""
        function = METRICS[name]
        options = {"norm": norm} if "norm" in inspect.signature(function).parameters else {}

        def of_points(x: Any, y: Any) -> Op:
            with drafting() as d:
                given = {key: _in_draft(d, value, dtype) for key, value in params.items() if value is not None}
                return d.op([function(point(d.r, x).astype(dtype), point(d.r, y).astype(dtype), **options, **given)])

        return self._in_box(of_points)

    def _in_box(self, of_points: Callable[[Any, Any], Op]) -> Op:
        x, y = self.layout.x.point("row"), self.layout.y.point("column")
        function = of_points(as_seen(x, self.box), as_seen(y, self.box))
        return function if self.box is None else function_in_box(function, self.box, x, y)


def _parameter(call: Call, name: str, value: Any) -> Any:
    is_array = value is not None and not np.isscalar(value)
    return (
        call.variable(call.tensor(value, name)) if name in DIFFERENTIABLE and is_array else call.constant(value, name)
    )


def _in_draft(d: Draft, value: Any, dtype: np.dtype) -> Any:
    if type(value) is not Variable:
        return value
    array = Selection(d.r, value, (None,) * value.ndim)
    return as_vector(d.r, array).astype(dtype) if value.ndim == 1 else array

"""Moves graphs into a periodic box, where y stands for its image nearest to x.

A difference of one coordinate of the two points is wrapped directly. That is cheaper and more exact than subtracting
the image, and its size is plainly at most half a period.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from hmlp.gate.box import Box
from hmlp.ops import kinds
from hmlp.ops.builder import FALSE, TRUE, Builder, is_exact
from hmlp.ops.graph import Algebra, Graph, Op
from hmlp.ops.kinds import COMPUTED, INT64
from hmlp.ops.vectors import Point


def wrapped(b: Builder, d: int, period: int, inverse: int) -> int:
    """d - period * rint(d * inverse), the difference d taken to the nearest image.

    `inverse` is 1 / period, rounded. Both are 0 for a coordinate that has no period.
    """
    turns = b.math("rint", b.math("multiply", d, inverse))
    return b.emit("fma", b.dtype(d), (b.math("negative", period), turns, d), "wrap")


def algebra_in_box(algebra: Algebra, box: Box, *, sees_images: bool) -> Algebra:
    """For a fold whose a and b are float coordinates. Unless it `sees_images`, only its differences change."""
    if np.isinf(box.periods).all():
        return algebra
    step = algebra.fold.step
    rewriting = _Rewriting(step, box)
    b = rewriting.b

    def coordinate(op: str, dtype: np.dtype, args: tuple[int, ...], attr: Any) -> int | None:
        if op != "input" or attr not in ("a", "b"):
            return None
        x, y = (b.emit("input", step.graph.inputs.get(name, dtype), (), name) for name in "ab")
        image = rewriting.pair(x, y, b.emit("input", INT64, (), "p"), sees_images)
        return x if attr == "a" else image

    return algebra._replace(fold=algebra.fold._replace(step=rewriting.op(coordinate), combine=None, term=None))


def function_in_box(function: Op, box: Box, x: Point, y: Point) -> Op:
    """For a function of whole points that was traced for points of `box.dtype`, and is to read these."""
    rewriting = _Rewriting(function, box)
    b, slots = rewriting.b, {point: rewriting.slot(point, point) for point in (x, y)}

    def coordinate(op: str, dtype: np.dtype, args: tuple[int, ...], attr: Any) -> int | None:
        if op != "load" or not isinstance(function.values[attr], Point):
            return None
        guard, _, p = args

        def read(point: Point) -> int:
            line = b.emit("input", INT64, (), point.side)
            return b.cast(b.emit("load", COMPUTED[point.kind], (guard, line, p), slots[point]), dtype)

        image = rewriting.pair(read(x), read(y), p, True, guard)
        return read(x) if function.values[attr].side == x.side else image

    return rewriting.op(coordinate)


def as_seen(point: Point, box: Box | None) -> Point:
    """The point that a function is traced for."""
    return point if box is None else point._replace(kind=kinds.of_dtype(box.dtype, "the points' dtype"))


class _Rewriting:
    """Copies an op, with images in place of the coordinates of y, and wraps the differences."""

    def __init__(self, op: Op, box: Box) -> None:
        self.b, self._op, self._periods, self._values = Builder(), op, box.periods, list(op.values)
        self._slots: dict[Hashable, int] = {}
        # For the nodes that the copy has for one coordinate of x and of y: the true y, then p and its load's guard.
        self._pairs: dict[tuple[int, int], tuple[int, int, int]] = {}

    def slot(self, key: Hashable, value: Any) -> int:
        if key not in self._slots:
            self._slots[key] = len(self._values)
            self._values.append(value)
        return self._slots[key]

    def op(self, coordinate: Callable[..., int | None]) -> Op:
        """`coordinate` takes a node's fields. If that is a coordinate, it gives the node to have in its place."""
        b, graph, at = self.b, self._op.graph, list[int]()
        for position, (op, dtype, old_args, attr) in enumerate(graph.nodes):
            args = tuple([at[arg] for arg in old_args])
            new = coordinate(op, dtype, args, attr)
            if new is None:
                new = self._difference(graph, position, at)
            at.append(b.emit(op, dtype, args, attr) if new is None else new)
        graph, slots = b.finish([at[x] for x in graph.results], [at[x] for x in graph.faults])
        return Op(graph, tuple([self._values[slot] for slot in slots]), self._op.errors)

    def pair(self, x: int, y: int, p: int, sees_image: bool, guard: int = TRUE) -> int:
        """Notes that these nodes are coordinate p of the two points, and gives the node that stands for y."""
        b, seen = self.b, y
        if sees_image:
            period, inverse, is_open = self._period(p, guard, b.dtype(y))
            turns = b.math("rint", b.math("multiply", b.math("subtract", x, y), inverse))
            seen = b.select(is_open, y, b.math("fma", period, turns, y))
        self._pairs[x, seen] = y, p, guard
        return seen

    def _difference(self, graph: Graph, position: int, at: list[int]) -> int | None:
        """The wrapped difference, if that node of the graph subtracts a noted pair either way round."""
        b, (op, dtype, args, _) = self.b, graph.nodes[position]
        is_wide = op == "add" and _is_wide_difference(graph, args)
        if not is_wide and (op != "subtract" or dtype.kind != "f"):
            return None
        sides = [graph.nodes[part].args[0] for part in graph.nodes[args[0]].args] if is_wide else args
        left, right = (at[_before_widening(graph, side)] for side in sides)
        if (found := self._pairs.get((left, right)) or self._pairs.get((right, left))) is None:
            return None
        y, p, guard = found
        if is_wide:
            d = b.math("add", *[at[arg] for arg in args])
        else:
            d = b.math(
                "subtract", *[b.cast(x, dtype) for x in ((left, y) if (left, right) in self._pairs else (y, right))]
            )
        period, inverse, is_open = self._period(p, guard, dtype)
        return b.select(is_open, d, wrapped(b, d, period, inverse))  # Wrapping would make an infinite d NaN.

    def _period(self, p: int, guard: int, dtype: np.dtype) -> tuple[int, int, int]:
        """The nodes for coordinate p's period, for its inverse, and for whether it has none."""
        b, is_open = self.b, np.isinf(self._periods)
        periods = self._periods.astype(dtype)
        tables = {"period": np.where(is_open, 0, periods), "inverse": 1 / periods}
        if b.nodes[p][0] == "const" or (periods == periods[:1]).all():
            at = b.nodes[p][3] if b.nodes[p][0] == "const" and (periods != periods[:1]).any() else 0
            if not len(periods) or is_open[at]:
                return b.const(0, dtype), b.const(0, dtype), TRUE
            period, inverse = (
                b.emit("param", dtype, (), self.slot((name, dtype, at), x[at])) for name, x in tables.items()
            )
            return period, inverse, FALSE
        period, inverse = (b.emit("load", dtype, (guard, p), self.slot((name, dtype), x)) for name, x in tables.items())
        return period, inverse, b.test("equal", period, b.zero(period)) if is_open.any() else FALSE


def _before_widening(graph: Graph, position: int) -> int:
    op, dtype, args, _ = graph.nodes[position]
    is_widened = op == "cast" and is_exact(graph.nodes[args[0]].dtype, dtype)
    return _before_widening(graph, args[0]) if is_widened else position


def _is_wide_difference(graph: Graph, addends: tuple[int, ...]) -> bool:
    """Whether they are x.real - y.real and x.imag - y.imag, which is how built-in metrics subtract huge integers."""
    differences = [graph.nodes[addend] for addend in addends]
    parts = [graph.nodes[arg] for node in differences if node.op == "subtract" for arg in node.args]
    is_of_inputs = all(part.args and graph.nodes[part.args[0]].op == "input" for part in parts)
    return is_of_inputs and [part.op for part in parts] == ["real", "real", "imag", "imag"]

"""The values that belong to one point, tabulated in the points' new order, with their bounds in each node."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from hmlp.microkernels.descent import root_of
from hmlp.ops.bounds import Range
from hmlp.ops.graph import Op
from hmlp.ops.loops import substituted
from hmlp.problem.problem import Cloud
from hmlp.problem.sinks import Store
from hmlp.pruning.order import LEAF, Order, kd_order
from hmlp.pruning.pairs import Pairs, Solve, foldless


class Table:
    def __init__(self, op: Op, values: np.ndarray) -> None:
        self.op, self.values = op, values  # The op holds the arrays whose ids are in the table's key.

    @cached_property
    def has_nan(self) -> bool:
        return self.values.dtype.kind == "f" and bool(np.isnan(self.values.min()))

    @cached_property
    def range(self) -> Range:
        return Range(self._without_nan(np.inf).min(), self._without_nan(-np.inf).max(), self.has_nan)

    @cached_property
    def narrowed(self) -> np.ndarray:
        """Indices and labels as int32 where they fit, since those compare twice as fast."""
        fits = self.values.dtype == np.int64 and -(2**31) <= self.range.low and self.range.high < 2**31
        return self.values.astype(np.int32) if fits else self.values

    def _without_nan(self, stand_in: float) -> np.ndarray:
        return np.where(np.isnan(self.values), stand_in, self.values) if self.has_nan else self.values

    def boxes(self, part: str) -> np.ndarray:
        """For each node, its "low", its "high", or whether it has a "nan"."""
        if part not in (known := self.__dict__.setdefault("_boxes", {})):
            values = np.isnan(self.values) if part == "nan" else self._without_nan(np.inf if part == "low" else -np.inf)
            values = self.narrowed if values is self.values else values
            known[part] = _in_nodes(values, np.minimum if part == "low" else np.maximum)
        return known[part]


def _in_nodes(values: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """Nodes past the end repeat the last value, since a test is only safe on boxes within the table's range."""
    root = root_of(len(values), LEAF)
    nodes, size = np.full(2 * root + 1, values[-1]), 1
    while size < (root + 1) * LEAF:  # Each turn has a value for every run of `size` points.
        pairs = combine(values[:-1:2], values[1::2])
        values, size = np.append(pairs, values[-1]) if len(values) % 2 else pairs, 2 * size
        if span := size // LEAF:
            nodes[span - 1 :: 2 * span][: len(values)] = values
    return nodes


class Side:
    """The rows or the columns of a problem, in some order."""

    def __init__(self, count: int, order: Order | None = None, cloud: Cloud | None = None) -> None:
        self.count, self.order, self._cloud = count, order, cloud
        self.lines = np.arange(count) if order is None else order.lines
        self._tables: dict[Hashable, Table] = dict(cloud.derived) if cloud else {}

    @classmethod
    def of(cls, cloud: Cloud) -> Side:
        """In k-d order."""
        if "order" not in cloud.derived:
            cloud.derived["order"] = kd_order(cloud.points.T)
        return cls(len(cloud.points), cloud.derived["order"], cloud)

    def tables(self, pairs: Pairs, nodes: Sequence[int], solve: Solve) -> list[Table]:
        """Of nodes that depend on this side's point alone. Those that are new are computed in one pass."""
        nodes = substituted(pairs, nodes, {pairs.i: pairs.j})
        ops = [pairs.op([node]) for node in nodes]
        new = {_key(op): (node, op) for node, op in zip(nodes, ops, strict=True) if _key(op) not in self._tables}
        if new:
            line = pairs.j if self.order is None else pairs.load(self.lines, pairs.j)
            finish = pairs.op(substituted(pairs, [node for node, _ in new.values()], {pairs.j: line}))
            outs = tuple([np.empty((1, self.count), dtype) for dtype in finish.graph.dtypes])
            solve(foldless(finish, 1, self.count, Store(outs)))
            for (key, (_, op)), out in zip(new.items(), outs, strict=True):
                self._tables[key] = Table(op, out[0])
                if self._cloud and all(value is self._cloud.points for value in op.values):  # Nothing can change it.
                    self._cloud.derived[key] = self._tables[key]
        return [self._tables[_key(op)] for op in ops]


def _key(op: Op) -> Hashable:
    return op.graph, *[value.tobytes() if isinstance(value, np.generic) else id(value) for value in op.values]

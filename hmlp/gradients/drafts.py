"""Graphs over arrays whose contents come later, and the means to write them with symbols."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.ops import kinds, vectors
from hmlp.ops.builder import TRUE
from hmlp.ops.captured import loadable
from hmlp.ops.graph import Graph, Node, Op
from hmlp.ops.kinds import COMPUTED, INT64
from hmlp.ops.limits import MAX_UNROLLED
from hmlp.ops.loops import Dependence, descend, substituted
from hmlp.ops.recorder import Recorder
from hmlp.ops.trace import Traced, recording


@dataclass(frozen=True, eq=False)
class Variable:
    """Stands for an array, in `Op.values` and elsewhere."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def computed(self) -> np.dtype:
        return COMPUTED[kinds.of_dtype(self.dtype, "an array's dtype")]

    def astype(self, dtype: np.dtype) -> Variable:
        """`bound` converts the array."""
        return self

    def phantom(self) -> np.ndarray:
        """An array of ones that takes no memory, for functions that check shapes and dtypes."""
        return np.broadcast_to(self.dtype.type(1), self.shape)


Arrays = dict[Variable, Array]  # All on one device.


def like_of(arrays: Arrays) -> Array:
    """For `allocate`."""
    return next(iter(arrays.values()), None)


def variables_of(*ops: Op | None) -> set[Variable]:
    return {value for op in ops if op for value in op.values if type(value) is Variable}


def bound(op: Op, arrays: Mapping[Variable, np.ndarray]) -> Op:
    """The op on those arrays. One without axes becomes a parameter, whose sign and size the engine can make use of."""
    values = tuple([_laid_out(arrays[value]) if type(value) is Variable else value for value in op.values])
    graph = op.graph
    if any(isinstance(value, np.generic) for value, old in zip(values, op.values, strict=True) if value is not old):
        is_number = lambda node: node.op == "load" and isinstance(values[node.attr], np.generic)
        nodes = [Node("param", node.dtype, (), node.attr) if is_number(node) else node for node in graph.nodes]
        graph = Graph(nodes, graph.results, graph.faults)
    return Op(graph, values, op.errors)


def _laid_out(array: np.ndarray) -> Any:
    """Short rows lie column by column, so that lanes load together."""
    array = loadable(array)
    if not array.ndim:
        return array[()]
    is_short = array.ndim == 1 or (array.ndim == 2 and array.shape[1] <= MAX_UNROLLED)
    return array.astype(array.dtype, order="F", copy=False) if is_short else array


class Draft:
    """A graph that is being written. A symbol with a free index stands for a vector."""

    def __init__(self, r: Recorder) -> None:
        self.r, self.uses = r, Dependence(r.nodes)
        self._slots: dict[int, int] = {}

    def input(self, name: str) -> Any:
        return self.r.typed(self.r.emit("input", INT64, (), name))

    def number(self, value: Any, dtype: Any = INT64) -> Any:
        """A run-time constant, so that its value has no say in what is compiled."""
        self.r.values.append(np.dtype(dtype).type(value))
        return self.r.typed(self.r.emit("param", np.dtype(dtype), (), len(self.r.values) - 1))

    def indices(self, shape: Sequence[int]) -> list[Any]:
        """The index of a vector of that shape, or none for a scalar."""
        return [self.r.typed(vectors.index(self.r, length)) for length in shape]

    def free(self, *symbols: Any) -> list[int]:
        """The nodes of their free indices, with the longest last."""
        found = set[int]().union(*[self.uses.indices(x._node) for x in symbols])
        return sorted(found, key=lambda index: (self.length(index), index))

    def length(self, index: int) -> int:
        return self.r.nodes[index][3][1]

    def load(self, array: Variable | np.ndarray, *positions: Any, where: Any = None) -> Any:
        """The positions are in range, or are so `where` that holds."""
        r = self.r
        if self._slots.setdefault(id(array), len(r.values)) == len(r.values):
            r.values.append(array)
        args = (TRUE if where is None else where._node, *[r.force(x, "int64") for x in positions])
        dtype = array.computed if isinstance(array, Variable) else array.dtype
        return r.typed(r.emit("load", dtype, args, self._slots[id(array)]))

    def include(self, op: Op, inputs: Mapping[str, Any] | None = None) -> list[Any]:
        """The op's results, with those symbols for some of its inputs. Its faults are dropped."""
        r, dtypes = self.r, op.graph.inputs
        nodes = {name: r.cast(x._node, dtypes[name]) for name, x in (inputs or {}).items() if name in dtypes}
        results, _ = r.inline(op.graph, nodes, len(r.values))
        r.values += op.values
        return list(map(r.typed, results))

    def replaced(self, symbols: Sequence[Any], replacements: Mapping[int, Any]) -> list[Any]:
        """The symbols, with other symbols in place of some nodes."""
        nodes = substituted(self.r, [x._node for x in symbols], {old: new._node for old, new in replacements.items()})
        return list(map(self.r.typed, nodes))

    def total(self, x: Any) -> Any:
        """Its sum over all its free indices."""
        for index in self.free(x):
            x = vectors.folded(x, index, "add", 0)
        return x

    def op(self, symbols: Sequence[Any]) -> Op:
        graph, slots = self.r.finish([x._node for x in symbols], ())
        return Op(graph, tuple([self.r.values[slot] for slot in slots]))

    def function(self, members: Sequence[Any], indices: Sequence[int | None]) -> Traced:
        """As the tracer would give it. Each member is a scalar, or a vector over that index and no other."""
        elements = [self._relabelled(x, index) for x, index in zip(members, indices, strict=True)]
        lengths = tuple([None if index is None else self.length(index) for index in indices])
        return Traced(self.op(elements), kinds.form([x._kind for x in elements], True), (), lengths)

    def _relabelled(self, x: Any, free: int | None) -> Any:
        """The engine needs a vector's index at level 0, and no fold inside another over the same index."""
        r, at, heights = self.r, dict[int, int](), dict[int, int]()
        for node in descend(r.nodes, [x._node])[0]:
            op, dtype, old_args, attr = r.nodes[node]
            args, heights[node] = [at[arg] for arg in old_args], max([heights[arg] for arg in old_args], default=0)
            if op == "index":  # Out of the way of the new ones, until its fold is reached.
                attr = -1 - attr[0], attr[1]
            elif op == "fold":
                heights[node] += 1
                over = vectors.index(r, self.length(args[0]), heights[node])
                args[:2] = over, *substituted(r, args[1:2], {args[0]: over})
            at[node] = r.emit(op, dtype, tuple(args), attr)
        own = {at[free]: vectors.index(r, self.length(free))} if free in at else {}
        return r.typed(*substituted(r, [at[x._node]], own))


@contextmanager
def drafting() -> Iterator[Draft]:
    with recording("a gradient") as r:
        yield Draft(r)

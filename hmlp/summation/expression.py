"""A kernel as a function of two places, which need not be points of X or Y."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce

import numpy as np

from hmlp.microkernels.lower import arithmetic_cost
from hmlp.ops.assembly import Assembly, Fault
from hmlp.ops.bounds import Range, enclosed
from hmlp.ops.builder import FALSE
from hmlp.ops.graph import Graph, Op
from hmlp.ops.kinds import FLOAT64, INT64
from hmlp.ops.loops import Dependence, descend, substituted
from hmlp.ops.rewrite import renamed
from hmlp.ops.vectors import Point
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Store
from hmlp.pruning.pairs import Pairs, first_faults, foldless
from hmlp.run import run
from hmlp.summation.symmetry import is_of_differences, radial_nodes

Cells = tuple[np.ndarray, np.ndarray, np.ndarray]  # The corners of all of a tree's, and which one each pair has.

MOST_DIMENSIONS = 3  # Beyond it a cell has more proxies than points.

_LONGEST_UNROLLED = 16
_INSTRUCTION = 0.03  # Nanoseconds, for one float64 lane.
_DIVISION = 16  # Further instructions that a float64 division or root is worth.


def value_time(graph: Graph) -> float:
    """About how many nanoseconds one term of a float64 sum takes. All costs here are such nominal times."""
    slow = sum(node.op in ("divide", "sqrt") for node in graph.nodes)
    return _INSTRUCTION * (arithmetic_cost(graph) + 2 + _DIVISION * slow)


class Expression:
    """`op` takes the float64 coordinates x0.. and y0.., and gives one float64."""

    def __init__(self, op: Op, dimension: int) -> None:
        self.op, self.dimension = op, dimension
        self.names = [f"{side}{axis}" for side in "xy" for axis in range(dimension)]

    @cached_property
    def pair_time(self) -> float:
        return value_time(self.op.graph)

    @cached_property
    def is_of_differences(self) -> bool:
        """Whether it depends on x - y alone, so that pairs of cells which lie alike are alike."""
        return is_of_differences(self.op.graph)

    def ranges_in(self, low: np.ndarray, high: np.ndarray) -> dict[str, Range]:
        """Of its inputs, if both points lie in that box."""
        return dict(zip(self.names, 2 * list(map(Range, low, high)), strict=True))

    def transposed(self) -> Expression:
        others = self.names[self.dimension :] + self.names[: self.dimension]
        return Expression(renamed(self.op, dict(zip(self.names, others, strict=True))), self.dimension)

    def at(self, b: Assembly, coordinates: Sequence[int]) -> tuple[int, list[Fault]]:
        """Its value and its faults, where those nodes are x0.. and then y0.."""
        (value,), faults = b.include(self.op, dict(zip(self.names, coordinates, strict=True)))
        return value, faults


class Enclosure:
    """Bounds an expression between cells that lie within the box from `low` to `high`."""

    def __init__(self, expression: Expression, low: np.ndarray, high: np.ndarray) -> None:
        op = enclosed(expression.op, expression.ranges_in(low, high), radial_nodes(expression.op.graph))
        b, inputs, self._slots = Assembly(), dict[str, int](), dict[int, int]()
        for side in "xy":  # Arrays of the right kinds hold the places of those that each call brings.
            *boxes, cells = arrays = np.empty((0, 0)), np.empty((0, 0)), np.empty(0, np.int32)
            self._slots |= {id(array): len(self._slots) + n for n, array in enumerate(arrays)}
            cell = b.cast(b.load(cells, b.input("j", INT64)), INT64)
            for axis in range(expression.dimension):
                lowest, highest = (b.load(end, cell, b.const(axis, INT64)) for end in boxes)
                inputs |= {f"{side}{axis}_low": lowest, f"{side}{axis}_high": highest, f"{side}{axis}_nan": FALSE}
        *ends, is_smooth = b.include(op, inputs)[0]
        # Between two cells of equal points the value is known, even at a pole, where intervals would give up.
        corners = [inputs[f"{name}_low"] for name in expression.names]
        value, faults = expression.at(b, corners)
        conditions = [
            b.test("equal", x, inputs[f"{name}_high"]) for x, name in zip(corners, expression.names, strict=True)
        ]
        is_known = reduce(b.both, conditions + [b.negate(fault) for fault, _ in faults])
        self._op = b.op([*(b.select(is_known, value, end) for end in ends), is_smooth])
        self._held = b.values  # Keeps their ids from being taken again.

    def __call__(self, targets: Cells, sources: Cells) -> list[np.ndarray]:
        """For each pair, the three results of `enclosed`."""
        given, count = (*targets, *sources), len(targets[2])
        values = tuple([given[self._slots[id(x)]] if id(x) in self._slots else x for x in self._op.values])
        out = tuple([np.empty((1, count), dtype) for dtype in self._op.graph.dtypes])
        run(foldless(self._op._replace(values=values), 1, count, Store(out)))
        return [each[0] for each in out]


def of_problem(problem: Problem, X: np.ndarray, Y: np.ndarray) -> Expression | None:
    """What the problem gives its sink, if that is a function of the rows of X and Y alone."""
    pairs = Pairs(problem, None)
    if pairs.results is None:
        return None
    sides = {pairs.i: ("x", X), pairs.j: ("y", Y)}

    def side_of(array: np.ndarray, line: int) -> str | None:
        side, points = sides.get(line, (None, X))
        return side if array is points or np.array_equal(array, points[:, : array.shape[1]]) else None

    return _of_nodes(pairs, pairs.results[0], pairs.faults, side_of, X.shape[1])


def of_function(function: Op, dimension: int) -> Expression | None:
    """The same for a traced function of two whole points."""
    b = Assembly()
    (value,), faults = b.include(function, {})

    def side_of(point: Point, line: int) -> str | None:
        return {"row": "x", "column": "y"}[point.side] if isinstance(point, Point) else None

    return _of_nodes(b, value, faults, side_of, dimension)


def _of_nodes(
    b: Assembly, value: int, faults: Sequence[Fault], side_of: Callable[..., str | None], dimension: int
) -> Expression | None:
    """`side_of` takes a 2-D array and the node of one of its lines, and says which point that line is, if any."""
    faults = first_faults(faults)
    roots = _unrolled(b, [value, *(node for node, _ in faults)])
    coordinates = {}
    for position in descend(b.nodes, roots)[0]:
        op, dtype, args, slot = b.nodes[position]
        if op == "load" and len(args) == 3 and dtype == FLOAT64 and b.nodes[args[2]][0] == "const":
            if side := side_of(b.values[slot], args[1]):
                coordinates[position] = b.input(f"{side}{b.nodes[args[2]][3]}", FLOAT64)
    value, *conditions = substituted(b, roots, coordinates)
    if b.dtype(value).kind == "c":
        return None
    found = b.op([b.cast(value, FLOAT64)], [(x, error) for x, (_, error) in zip(conditions, faults, strict=True)])
    expression = Expression(found, dimension)
    is_plain = not any(node.op in ("fold", "call") for node in found.graph.nodes)
    return expression if is_plain and found.graph.inputs.keys() <= set(expression.names) else None


def _unrolled(b: Assembly, roots: list[int]) -> list[int]:
    """With each short fold written out, the outermost first."""
    indices = Dependence(b.nodes).indices

    def is_ready(node: int) -> bool:
        op, _, args, _ = b.nodes[node]
        return op == "fold" and not indices(node) and b.nodes[args[0]][3][1] <= _LONGEST_UNROLLED

    while folds := descend(b.nodes, roots, is_ready)[1]:
        roots = substituted(b, roots, {fold: _written_out(b, fold) for fold in folds})
    return roots


def _written_out(b: Assembly, fold: int) -> int:
    _, _, (index, element, total), ufunc = b.nodes[fold]
    for turn in range(b.nodes[index][3][1]):
        total = b.math(ufunc, total, *substituted(b, [element], {index: b.const(turn, INT64)}))
    return total

"""A problem as one graph of i and j, which can then be bounded or evaluated in any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from hmlp.ops.assembly import Assembly, Fault
from hmlp.ops.bounds import Range
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.captured import loadable
from hmlp.ops.graph import Algebra, Fold, Op, operand_name
from hmlp.ops.kinds import INT64
from hmlp.ops.loops import Nodes, descend, substituted
from hmlp.ops.rewrite import no_terms
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Operand, Problem, Sink, depthless
from hmlp.problem.sinks import Store

Solve = Callable[[Problem], None]  # Runs a problem on all its pairs.

MAX_DEPTH = 16  # A fold over more coordinates is not bounded. Boxes would then hardly ever lie apart.
MAX_ORDERED_DEPTH = 128  # Unless a caller has found them to, and ordered the points. Each coordinate is more code.


def deepest(problem: Problem) -> int:
    is_ordered = problem.clouds is not None and all("order" in cloud.derived for cloud in problem.clouds)
    return MAX_ORDERED_DEPTH if is_ordered else MAX_DEPTH


class Pairs(Assembly):
    """`problem` has its mask folded in, and `mask` is that mask.

    `results` are the nodes that the sink gets. They are None if the fold over p is not unrolled; all that is known
    then is the node `exists`.
    """

    def __init__(self, problem: Problem, mask: Op | None, *, unrolls: bool = True) -> None:
        super().__init__()
        self.problem, self.i, self.j = problem, self.input("i", INT64), self.input("j", INT64)
        self.free: dict[str, Range] = {}  # Further inputs, which may take any number in their ranges.
        self.indices = {"batch": self.param(np.int64(problem.first_batch)), "block": self.const(0, INT64)}
        # Whether it is one point set against another, and no batch.
        self.is_whole = problem.clouds is not None or not isinstance(problem.domain, Ranges)
        if isinstance(domain := problem.domain, Ranges):
            owners = np.arange(len(domain.row_edges) - 1).repeat(np.diff(domain.row_edges))
            self.indices["block"] = self.load(owners, self.i)
        (self.exists,), self.faults = self.include(mask, self.indices) if mask else ([TRUE], [])
        self.may_exist = self.any_of([self.exists, *(node for node, _ in self.faults)])  # Or the mask raises.
        self.results: list[int] | None = None
        if unrolls and self.is_whole and problem.shape.k <= deepest(problem) and problem.start is None:
            self.results = self._unrolled()

    def _included(self, op: Op, inputs: dict[str, int]) -> list[int]:
        results, faults = self.include(op, self.indices | inputs)
        self.faults += faults
        return results

    def _unrolled(self) -> list[int]:
        """The same operations in the same order as the micro-kernel's, so the same bits."""
        algebra, a, b = self.problem[:3]
        state, arrays = list(map(self.param, algebra.fold.init)), [list(map(loadable, x.arrays)) for x in (a, b)]
        for p in (self.const(p, INT64) for p in range(self.problem.shape.k)):
            inputs = {"p": p} | {f"v{n}": member for n, member in enumerate(state)}
            for side, operand, sources, point in zip("ab", (a, b), arrays, (self.i, self.j), strict=True):
                members = self._element(operand, sources, point, p)
                inputs |= {operand_name(side, n): member for n, member in enumerate(members)}
            state = self._included(algebra.fold.step, inputs)
        return self._included(algebra.finish, {f"v{n}": member for n, member in enumerate(state)})

    def _element(self, operand: Operand, arrays: Sequence[np.ndarray], point: int, p: int) -> list[int]:
        lines = [self.load(picks, point) for picks in operand.picks] or [point] * len(arrays)
        elements = [self.load(array, line, p) for array, line in zip(arrays, lines, strict=True)]
        if operand.prepare is None:
            return elements
        return self._included(operand.prepare, {"i": point, "p": p} | {f"x{n}": x for n, x in enumerate(elements)})

    def any_of(self, nodes: Sequence[int]) -> int:
        return reduce(self.either, nodes, FALSE)

    def of_one_point(self, roots: Sequence[int]) -> tuple[list[int], list[int]]:
        """The largest parts of the roots that depend on i alone, and those that depend on j alone."""
        _, parts = descend(self.nodes, roots, lambda node: self.uses[node] in ({"i"}, {"j"}))
        return [x for x in parts if "i" in self.uses[x]], [x for x in parts if "j" in self.uses[x]]

    def conjuncts(self, node: int) -> list[int]:
        """Bool nodes that all hold wherever that one does, as simple as can be found."""
        op, dtype, args, _ = self.nodes[node]
        if op == "bitwise_and":
            return self.conjuncts(args[0]) + self.conjuncts(args[1])
        if op == "bitwise_or":
            left, right = map(self.conjuncts, args)
            return [x for x in left if x in right] + [node]
        if op == "not_equal" and self._is_zero_node(args[1]):
            inner, _, parts, _ = self.nodes[args[0]]
            if inner == "add" and self._is_zero_node(parts[0]):
                return self.conjuncts(self.test(op, parts[1], args[1]))
            if inner == "select" and self._is_zero_node(parts[2]):
                return self.conjuncts(parts[0]) + self.conjuncts(self.test(op, parts[1], args[1]))
        return [] if node == TRUE else [node]

    def _is_zero_node(self, node: int) -> bool:
        op, _, _, attr = self.nodes[node]
        return (op == "const" and attr == 0) or (op == "param" and self.values[attr] == 0)

    def at_random_pairs(self, nodes: Sequence[int], count: int, solve: Solve) -> np.ndarray:
        """Bool nodes' values for `count` rows and columns, which follow from the problem's shape."""
        rng, (_, m, n, _) = np.random.default_rng(0), self.problem.shape
        picked = {x: self.load(rng.integers(size, size=count), x) for x, size in ((self.i, m), (self.j, n))}
        out = np.empty((len(nodes), count, count), bool)
        solve(foldless(self.op(substituted(self, nodes, picked)), count, count, Store(tuple(out))))
        return out.reshape(len(nodes), -1)


def foldless(finish: Op, m: int, n: int, sink: Sink, reduce: Fold | None = None) -> Problem:
    """The problem that gives the sink an op of i and j. It runs where the sink's outputs lie."""
    like = next(iter(sink.outputs), None)
    dtypes = tuple([out.dtype for out in sink.outputs])
    algebra = Algebra(no_terms(narrowest_float(finish.graph.nodes)), finish, reduce, dtypes, len(dtypes) > 1)
    return Problem(algebra, depthless([m], like), depthless([n], like), sink)


def narrowest_float(nodes: Nodes) -> np.dtype:
    """It sets how many lanes fill a register."""
    floats = [dtype for _, dtype, _, _ in nodes if dtype.kind in "fc"]
    return min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float32))


def first_faults(faults: Sequence[Fault]) -> list[Fault]:
    """Without repeats of one condition, of which only the first could be raised."""
    return list({node: error for node, error in reversed(faults)}.items())[::-1]

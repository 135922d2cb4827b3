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
from hmlp.ops.loops import descend, substituted
from hmlp.ops.rewrite import no_terms
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Operand, Problem, Sink, depthless
from hmlp.problem.sinks import Store

Solve = Callable[[Problem], None]  # Runs a problem on all its pairs.

MAX_DEPTH = 16  # A fold over more coordinates is not bounded. Boxes would then hardly ever lie apart.


class Pairs(Assembly):
    """`problem` has its mask folded in, and `mask` is that mask.

    `results` are the nodes that the sink gets. They are None if the fold over p is not unrolled; all that is known
    then is the node `exists`.
    """

    def __init__(self, problem: Problem, mask: Op | None) -> None:
        super().__init__()
        self.problem, self.i, self.j = problem, self.input("i", INT64), self.input("j", INT64)
        self.free: dict[str, Range] = {}  # Further inputs, which may take any value in their ranges.
        self.indices = {"batch": self.param(np.int64(problem.first_batch)), "block": self.const(0, INT64)}
        # Whether it is one point set against another, and no batch.
        self.is_whole = problem.clouds is not None or not isinstance(problem.domain, Ranges)
        if isinstance(domain := problem.domain, Ranges):
            owners = np.arange(len(domain.row_edges) - 1).repeat(np.diff(domain.row_edges))
            self.indices["block"] = self.load(owners, self.i)
        (self.exists,), self.faults = self.include(mask, self.indices) if mask else ([TRUE], [])
        self.mask_faults = list(self.faults)
        self.results: list[int] | None = None
        if self.is_whole and problem.shape.k <= MAX_DEPTH and problem.start is None:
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

    def at_random_pairs(self, node: int, count: int, solve: Solve) -> np.ndarray:
        """A node's values for `count` rows and columns, which follow from the problem's shape."""
        rng, (_, m, n, _) = np.random.default_rng(0), self.problem.shape
        picked = {x: self.load(rng.integers(size, size=count), x) for x, size in ((self.i, m), (self.j, n))}
        out = np.empty((count, count), self.dtype(node))
        solve(foldless(self.op(substituted(self, [node], picked)), count, count, Store((out,))))
        return out


def foldless(finish: Op, m: int, n: int, sink: Sink, reduce: Fold | None = None) -> Problem:
    """The problem that gives the sink an op of i and j."""
    floats = [node.dtype for node in finish.graph.nodes if node.dtype.kind in "fc"] or [np.dtype(np.float32)]
    dtypes = tuple([out.dtype for out in sink.outputs])
    algebra = Algebra(no_terms(min(floats, key=lambda dtype: dtype.itemsize)), finish, reduce, dtypes, len(dtypes) > 1)
    return Problem(algebra, depthless([m]), depthless([n]), sink)


def first_faults(faults: Sequence[Fault]) -> list[Fault]:
    """Without repeats of one condition, of which only the first could be raised."""
    return list({node: error for node, error in reversed(faults)}.items())[::-1]

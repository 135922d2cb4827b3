"""Poses descents: problems in a new order, whose sweeps test each node of the columns' tree before they enter it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hmlp.microkernels.lower import arithmetic_cost
from hmlp.ops.bounds import Range, decided, ranges
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.graph import Fold, Op
from hmlp.ops.kinds import INT64
from hmlp.ops.loops import substituted
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Descent, Problem, Sink
from hmlp.pruning.order import LEAF
from hmlp.pruning.pairs import Pairs, Solve, first_faults, foldless
from hmlp.pruning.sinks import Runs
from hmlp.pruning.tables import Side, Table

_SCREEN_COST = 0.75  # The most that a screen may cost, over the work that it saves.
_MOST_TRIALS = 24  # Slivers whose descents stand for all of them,
_ROWS_PER_TRIAL = 1024  # and the least rows for each, so that a trial that fails has cost little.


class Walk:
    """The test that keeps a node wherever the bool node `matters` may hold.

    With `takes_nodes` it also looks for nodes in which that surely holds, and takes them whole.
    """

    def __init__(
        self, pairs: Pairs, matters: int, rows: Side, columns: Side, solve: Solve, takes_nodes: bool = False
    ) -> None:
        self.pairs, self.rows, self.columns, self.solve = pairs, rows, columns, solve
        self.matters, self.takes_nodes = matters, takes_nodes
        self.screens = False  # Whether each column is first tried with `matters`, if that is much cheaper.
        question, tables, known = self._on_inputs(matters)
        boxed = [name for name in question.graph.inputs if name[0] == "y" or name in pairs.free]
        answer = decided(question, boxed, known)
        (some, every), _ = pairs.include(
            answer, {name: node for name in answer.graph.inputs if (node := self._bound(name, tables)) is not None}
        )
        self.can_skip = some != TRUE
        self.test = pairs.op([some, every if takes_nodes else FALSE, self._goes_left()])

    def _on_inputs(self, node: int) -> tuple[Op, dict[str, Table], dict[str, Range]]:
        """The node as an op of x0.. for the row and y0.. for the column. Also their tables and their ranges."""
        tables, inputs = {}, {}
        for prefix, side, parts in zip("xy", (self.rows, self.columns), self.pairs.of_one_point([node]), strict=True):
            for n, (part, table) in enumerate(zip(parts, side.tables(self.pairs, parts, self.solve), strict=True)):
                tables[f"{prefix}{n}"], inputs[part] = table, self.pairs.input(f"{prefix}{n}", table.values.dtype)
        known = {name: table.range for name, table in tables.items()} | self.pairs.free
        return self.pairs.op(substituted(self.pairs, [node], inputs)), tables, known

    def _bound(self, name: str, tables: dict[str, Table]) -> int | None:
        """An input of the test. In it, j is the node."""
        pairs, (source, _, part) = self.pairs, name.partition("_")
        if source in pairs.free:
            return pairs.param(np.False_ if part == "nan" else getattr(pairs.free[source], part))
        if source not in tables:  # The sink's state.
            return None
        table = tables[source]
        stored = pairs.load(table.boxes(part), pairs.j) if part else pairs.load(table.narrowed, pairs.i)
        return stored if part == "nan" else pairs.cast(stored, table.values.dtype)

    def _goes_left(self) -> int:
        """Whether the left child is the nearer to the sliver's first row, which is p. That settles limits sooner."""
        pairs, ours, theirs = self.pairs, self.rows.order, self.columns.order
        if ours is None or theirs is None or len(ours.keys) != len(theirs.keys):
            return TRUE
        axis = pairs.cast(pairs.load(theirs.axes, pairs.j), INT64)
        return pairs.test(
            "less", pairs.load(ours.keys, axis, pairs.input("p", INT64)), pairs.load(theirs.cuts, pairs.j)
        )

    def may_be_nan(self, node: int) -> bool:
        op, _, known = self._on_inputs(node)
        return bool(ranges(op, known)[0][0].nan)

    def finish(self, results: Sequence[int]) -> Op:
        """The op of those nodes, with the problem's faults, for a row and a column in the new order."""
        faults = first_faults(self.pairs.faults)
        roots = self._from_tables([*results, *(node for node, _ in faults)])
        kept = [(node, error) for node, (_, error) in zip(roots[len(results) :], faults, strict=True) if node != FALSE]
        return self.pairs.op(roots[: len(results)], kept)

    def _from_tables(self, roots: Sequence[int]) -> list[int]:
        pairs, loads = self.pairs, {}
        sides = zip((self.rows, self.columns), (pairs.i, pairs.j), pairs.of_one_point(roots), strict=True)
        for side, point, parts in sides:
            for part, table in zip(parts, side.tables(pairs, parts, self.solve), strict=True):
                is_never = table.values.dtype == bool and not table.range.high  # As most checks of range are.
                loads[part] = FALSE if is_never else pairs.cast(pairs.load(table.narrowed, point), table.values.dtype)
        return substituted(pairs, roots, loads)

    def problem(self, finish: Op, sink: Sink, domain: Ranges, lanes: int, reduce: Fold | None = None) -> Problem:
        screen = self.pairs.op(self._from_tables([self.matters])) if self.screens else None
        if screen and arithmetic_cost(screen.graph) > _SCREEN_COST * arithmetic_cost(finish.graph):
            screen = None
        is_ordered = (
            self.takes_nodes or isinstance(sink, Runs) or any(name[0] == "c" for name in self.test.graph.inputs)
        )
        descent = Descent(self.test, screen, LEAF, is_ordered, lanes, np.zeros(len(domain.row_edges) - 1, np.int64))
        problem = foldless(finish, self.rows.count, self.columns.count, sink, reduce)
        return problem._replace(domain=domain, descent=descent)

    def share(self, pose: Callable[[Ranges], Problem], domain: Ranges, lanes: int) -> float:
        """The work of a descent over that of all the pairs, from a sample of the rows."""
        count = min(_MOST_TRIALS, -(-self.rows.count // _ROWS_PER_TRIAL))
        firsts = (2 * np.arange(count) + 1) * self.rows.count // (2 * count) // lanes * lanes
        blocks = np.searchsorted(domain.row_edges, firsts, "right") - 1
        ends = np.minimum(firsts + lanes, domain.row_edges[blocks + 1])
        # Each sampled sliver is a block with its one range, and the rows between are blocks with none.
        edges, columns = np.column_stack([firsts, ends]).ravel(), domain.columns[blocks]
        problem = pose(Ranges(edges, (np.arange(2 * count) + 1) // 2, columns))
        self.solve(problem)
        assert problem.descent is not None
        return float(problem.descent.walked.sum() / max(1, np.diff(columns).sum()))


def in_blocks(m: int, n: int, height: int) -> Ranges:
    """All the pairs."""
    edges = np.append(np.arange(0, m, height), m)
    return Ranges(edges, np.arange(len(edges)), np.tile([0, n], (len(edges) - 1, 1)))

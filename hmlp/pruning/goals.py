"""For each sink: which pairs matter to it, and how it takes its pairs in another order."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np

from hmlp.gate.outputs import allocate
from hmlp.microkernels.searches import MOST_KEPT
from hmlp.ops.bounds import Range
from hmlp.ops.builder import TRUE
from hmlp.ops.graph import Fold, operand_name
from hmlp.ops.kinds import INT64
from hmlp.ops.rewrite import reindexed, total_of
from hmlp.problem.domains import ALL_PAIRS, Ranges
from hmlp.problem.problem import Operand, Problem, Sink
from hmlp.problem.sinks import Nearest, Reduce, Tally, Within
from hmlp.problem.vector_sinks import Softmax, Weigh
from hmlp.pruning.pairs import Pairs
from hmlp.pruning.rows import sort_each_row
from hmlp.pruning.sinks import Appended, Best
from hmlp.pruning.walks import Walk

Deliver = Callable[[], None]  # Moves results from a new order into the caller's arrays.

_INT32 = np.dtype(np.int32)


class Goal:
    """This base is for a sink to which every pair matters that the mask leaves."""

    descends = False  # Whether a descent can feed the sink itself. Otherwise it only gives ranges of columns.
    reorders = False  # Whether the pairs may come in any order.
    is_dynamic = False  # Whether what matters follows from the results so far.
    slowness = 1.2  # Of a pair in a descent, against one among all the pairs.
    height = 256  # Of a task.

    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.problem, self.results = pairs, pairs.problem, pairs.results or []

    def matters(self) -> int:
        """A bool node that holds for every pair which could change a result. The state so far is c0.."""
        return TRUE

    def descent(self, walk: Walk, domain: Ranges, lanes: int) -> Problem:
        raise NotImplementedError

    def deliver(self, walk: Walk, solved: Problem) -> None:
        """Completes the caller's result from that problem's."""
        raise NotImplementedError

    def reordered_sink(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Sink, Deliver]:
        raise NotImplementedError

    def reordered(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Problem, Deliver]:
        """The problem of all the pairs of those rows and columns."""
        sink, deliver = self.reordered_sink(rows, columns)
        return reindexed_problem(self.problem, rows, columns)._replace(sink=sink, domain=ALL_PAIRS), deliver


def reindexed_problem(problem: Problem, rows: np.ndarray | None, columns: np.ndarray) -> Problem:
    """With those lines of its operands, and ops that still see their own i and j. The caller replaces the sink."""
    (algebra, a, b), indices = problem[:3], {"j": columns} | ({} if rows is None else {"i": rows})
    reduce = algebra.reduce and algebra.reduce._replace(step=reindexed(algebra.reduce.step, indices))
    algebra = algebra._replace(finish=reindexed(algebra.finish, indices), reduce=reduce)
    return problem._replace(algebra=algebra, a=a if rows is None else _picked(a, rows), b=_picked(b, columns))


def _picked(operand: Operand, lines: np.ndarray) -> Operand:
    return operand.picked(lines)._replace(prepare=operand.prepare and reindexed(operand.prepare, {"i": lines}))


def _scatter(targets: tuple[np.ndarray, ...], rows: np.ndarray, sources: tuple[np.ndarray, ...]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[rows] = source


class _Folds(Goal):
    """A pair matters to a sum if its term is not 0, and to any other fold if it changes the state."""

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        assert self.problem.algebra.reduce is not None
        self.fold: Fold = self.problem.algebra.reduce
        self.reorders = self.fold.merge is not None

    def _adds_something(self, inputs: dict[str, int]) -> int:
        pairs, step = self.pairs, self.fold.step
        zeros = {f"c{n}": pairs.const(0, dtype) for n, dtype in enumerate(step.graph.dtypes)}
        values = {f"x{n}": value for n, value in enumerate(self.results)}
        terms, _ = pairs.include(step, pairs.indices | zeros | values | inputs)
        return pairs.any_of([pairs.test("not_equal", term, pairs.zero(term)) for term in terms])


class _Reduce(_Folds):
    descends = True

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        total = total_of(self.fold)
        is_wide = total is not None and total.graph.dtypes != self.fold.step.graph.dtypes
        self.is_dynamic = self.fold.known != "add" and not is_wide

    def matters(self) -> int:
        if not self.is_dynamic:
            return self._adds_something({}) if self.fold.known == "add" else TRUE
        pairs = self.pairs
        new, _ = pairs.include(self.fold.step, {f"x{n}": value for n, value in enumerate(self.results)})
        return pairs.any_of(
            [pairs.test("not_equal", x, pairs.input(f"c{n}", pairs.dtype(x))) for n, x in enumerate(new)]
        )

    def descent(self, walk: Walk, domain: Ranges, lanes: int) -> Problem:
        sink, _ = self.reordered_sink(walk.rows.lines, walk.columns.lines)
        return walk.problem(walk.finish(self.results), sink, domain, lanes, self.fold)

    def deliver(self, walk: Walk, solved: Problem) -> None:
        _scatter(self.problem.sink.outputs, walk.rows.lines, solved.sink.outputs)

    def reordered_sink(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Sink, Deliver]:
        old = self.problem.sink
        assert isinstance(old, Reduce)
        new = Reduce(tuple(map(np.empty_like, old.out)), old.start and tuple([start[rows] for start in old.start]))
        return new, lambda: _scatter(old.out, rows, new.out)


class _Weigh(_Folds):
    def matters(self) -> int:
        """For any column of the weights."""
        pairs, sink = self.pairs, self.problem.sink
        assert isinstance(sink, Weigh)
        has_ranges = all(w.size and w.dtype.kind != "c" for w in sink.weights)
        if self.fold.known != "add" or isinstance(sink, Softmax) or not has_ranges:
            return TRUE
        pairs.free["p"] = Range(np.int64(0), np.int64(sink.repeats - 1), False)
        for n, weights in enumerate(sink.weights):
            low, high = weights.min(), weights.max()
            if low != low:
                return TRUE
            pairs.free[operand_name("b", n)] = Range(low, high, False)
        return self._adds_something({})

    def reordered_sink(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Sink, Deliver]:
        old = self.problem.sink
        assert isinstance(old, Weigh)
        new = copy.copy(old)
        new.weights, new.out = tuple([w[columns] for w in old.weights]), tuple(map(np.empty_like, old.out))
        if not (isinstance(old, Softmax) and isinstance(new, Softmax)):
            return new, lambda: _scatter(old.out, rows, new.out)
        new.peaks, new.sums = np.empty_like(old.peaks), np.empty_like(old.sums)
        return new, lambda: _scatter((*old.out, old.peaks, old.sums), rows, (*new.out, new.peaks, new.sums))


class _Tally(Goal):
    """The first bin is for what does not count."""

    descends = reorders = True

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        (self.bins,) = self.problem.sink.outputs
        self.height = -(-self.problem.shape.m // len(self.bins))  # Each block has bins of its own.
        self.reorders = pairs.results is not None

    def matters(self) -> int:
        return self.pairs.test("not_equal", self.results[0], self.pairs.zero(self.results[0]))

    def descent(self, walk: Walk, domain: Ranges, lanes: int) -> Problem:
        bins = np.zeros((len(domain.row_edges) - 1, self.bins.shape[1]), self.bins.dtype)
        return walk.problem(walk.finish(self.results), Tally(bins), domain, lanes)

    def deliver(self, walk: Walk, solved: Problem) -> None:
        with np.errstate(all="ignore"):
            self.bins[0] += solved.sink.outputs[0].sum(axis=0)


class _Search(Goal):
    descends = reorders = True
    slowness = 2.0  # The search of all pairs has cheaper rankings.

    def _rank(self) -> int:
        """The value or, if that is a root, its square."""
        op, _, args, _ = self.pairs.nodes[self.results[0]]
        return args[0] if op == "sqrt" else self.results[0]

    def _is_other(self, skip: np.ndarray | None) -> int:
        pairs = self.pairs
        return TRUE if skip is None else pairs.test("not_equal", pairs.j, pairs.load(skip, pairs.i))

    def _label(self, is_narrow: bool) -> int:
        return self.pairs.cast(self.pairs.j, _INT32 if is_narrow and self.problem.shape.n < 2**31 - 1 else INT64)


class _Nearest(_Search):
    is_dynamic = True

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        assert isinstance(self.problem.sink, Nearest)
        self.sink = self.problem.sink
        self.descends = self.sink.values.shape[1] <= MOST_KEPT and self.sink.values.dtype.itemsize >= 4

    def matters(self) -> int:
        rank = self._rank()
        return self.pairs.test("less_equal", rank, self.pairs.input("c0", self.pairs.dtype(rank)))

    def descent(self, walk: Walk, domain: Ranges, lanes: int) -> Problem:
        pairs, (value, *mask) = self.pairs, self.results
        exists = pairs.both(mask[0] if mask else TRUE, self._is_other(self.sink.skip))
        finish = walk.finish([self._rank(), value, self._label(pairs.dtype(value).itemsize == 4), exists])
        return walk.problem(finish, Best(self.sink.values, self.sink.indices, walk.rows.lines), domain, lanes)

    def deliver(self, walk: Walk, solved: Problem) -> None:
        """The descent passes over NaN, which counts in a row that has too few numbers."""
        short = np.flatnonzero(self.sink.indices[:, -1] < 0)
        if len(short) and walk.may_be_nan(self.results[0]):
            problem, deliver = self.reordered(short, np.arange(self.problem.shape.n))
            walk.solve(problem)
            deliver()

    def reordered_sink(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Sink, Deliver]:
        old = self.sink
        values, indices = (np.empty((len(rows), array.shape[1]), array.dtype) for array in old.outputs)
        new = Nearest(values, indices, None if old.skip is None else old.skip[rows], columns)
        return new, lambda: _scatter(old.outputs, rows, new.outputs)


class _Within(_Search):
    """One descent counts each row's hits, and a second puts them in place."""

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        assert isinstance(self.problem.sink, Within)
        self.sink, self.slowness = self.problem.sink, 2 * _Search.slowness

    def matters(self) -> int:
        rank, limits = self._rank(), self.sink.limits
        limits = limits if rank == self.results[0] else _greatest_squares(limits)
        return self.pairs.test("less_equal", rank, self.pairs.load(limits, self.pairs.i))

    @cached_property
    def _is_hit(self) -> int:
        pairs, rank = self.pairs, self._rank()
        has_root = TRUE if rank == self.results[0] else pairs.test("less_equal", pairs.zero(rank), rank)
        return pairs.both(pairs.both(self.matters(), has_root), self._is_other(self.sink.skip))

    def descent(self, walk: Walk, domain: Ranges, lanes: int) -> Problem:
        pairs = self.pairs
        dtype = np.dtype(f"i{self.sink.limits.itemsize if self.problem.shape.n < 2**31 else 8}")
        add = pairs.op([pairs.math("add", pairs.input("c0", dtype), pairs.input("x0", dtype))])
        zero, counts = (dtype.type(0),), np.empty(walk.rows.count, INT64)
        finish = walk.finish([pairs.cast(self._is_hit, dtype)])
        return walk.problem(finish, Reduce((counts,)), domain, lanes, Fold(add, zero, "add", zero, add))

    def deliver(self, walk: Walk, solved: Problem) -> None:
        edges = np.zeros(walk.rows.count + 1, INT64)
        edges[1:][walk.rows.lines] = solved.sink.outputs[0]
        label, total = self._label(True), int(np.cumsum(edges, out=edges)[-1])
        hint = f"{total:,} pairs are within the radius; use a smaller one, or hmlp.knn"
        values, columns = (allocate((total,), self.pairs.dtype(x), hint=hint) for x in (self.results[0], label))
        assert solved.descent is not None and isinstance(solved.domain, Ranges)
        finish, sink = (
            walk.finish([self._is_hit, self.results[0], label]),
            Appended(values, columns, edges[walk.rows.lines]),
        )
        walk.solve(walk.problem(finish, sink, solved.domain, solved.descent.lanes))
        sort_each_row(edges, columns, values)
        self.sink.compressed = values, columns, edges.astype(columns.dtype if total < 2**31 else INT64)

    def reordered_sink(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Sink, Deliver]:
        old, new = self.sink, Within(self.sink.limits[rows], [])

        def deliver() -> None:
            for i, j, values in ((rows[i], columns[j], values) for i, j, values in new.found):
                is_other = slice(None) if old.skip is None else j != old.skip[i]
                old.found.append((i[is_other], j[is_other], values[is_other]))

        return new, deliver


def _greatest_squares(limits: np.ndarray) -> np.ndarray:
    """The greatest numbers whose rounded roots are within the limits."""
    if len(limits) > 1 and (limits == limits[0]).all():
        return np.broadcast_to(_greatest_squares(limits[:1]), limits.shape)
    with np.errstate(all="ignore"):
        squares = np.nextafter(limits * limits, -np.inf).clip(0)
        for _ in range(5):  # Up to three numbers have one root.
            following = np.nextafter(squares, np.inf)
            squares = np.where(np.sqrt(following) <= limits, following, squares)
    return np.where(limits < 0, -1, squares)


GOALS: dict[type[Sink], type[Goal]] = {
    Reduce: _Reduce,
    Weigh: _Weigh,
    Softmax: _Weigh,
    Tally: _Tally,
    Nearest: _Nearest,
    Within: _Within,
}

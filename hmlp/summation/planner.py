"""Descends two trees together, and decides what becomes of each pair of cells.

Each round bounds the kernel in all the open pairs, and gives each a tolerance from the ledger. A pair is then

1. dropped, if the kernel's magnitude is within that;
2. given proxies on one side or both, if the kernel is nearly constant, or is smooth and the interpolant converges;
3. kept open, if it has enough points for splitting to pay; or else
4. summed directly.

The largest open cells are then split. Decisions follow from the data alone, never from the threads or the clock.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hmlp.jit.compiled import cached
from hmlp.summation import convergence
from hmlp.summation.blocks import Interactions, Plan, term_time
from hmlp.summation.expression import Enclosure, Expression
from hmlp.summation.grades import FEWEST_LANES, choose_grades
from hmlp.summation.ledger import Ledger
from hmlp.summation.proxies import GRADES, ORDERS
from hmlp.summation.translations import FEWEST_REPEATS
from hmlp.summation.tree import Tree, root_box

LARGEST = 1e140  # Of coordinates, values and weights, so that no product or sum of them overflows.

# Nanoseconds.
_ROUND_TIME = 300_000  # For each dimension.
_POINT_TIME = 20  # To move a point into a child.
_PAIR_TIME = 400  # To decide on a pair of cells, and to list it.
_WORTH_A_PAIR = 1000  # The least direct work for each pair that a split makes.

_MOST_PAIRS = 5  # That are open at once, for each point. It bounds the memory.
_REINVESTED = 0.2  # Of the time that proxies have saved so far, this much may go into further planning.


class Task(NamedTuple):
    """The sums over Y for each point of X, all finite float64. Y may be X itself."""

    expression: Expression
    X: np.ndarray
    Y: np.ndarray
    masses: np.ndarray | None  # (n, r): the weights' magnitudes. None plans a matrix that serves any weights.
    rtol: float
    atol: float = 0.0
    excludes_self: bool = False  # Only if Y is X.


class _Bounds(NamedTuple):
    """For each open pair."""

    floors: np.ndarray  # The kernel's least magnitude,
    peaks: np.ndarray  # its greatest, or inf if it may be NaN or raise,
    spreads: np.ndarray  # and how far its values may differ.
    is_smooth: np.ndarray


def planned(task: Task, limit: float, patience: float) -> Plan | None:
    """None if the plan would take more than `limit` nanoseconds. No more than about `patience` is spent in vain."""
    descent, done = _Descent(task, patience), []
    while len(descent.a):
        done.append(descent.decide())
        if descent.time > limit:
            return None
        descent.split()
    plan = Plan(
        task.expression, descent.trees, Interactions(*map(np.hstack, zip(*done, strict=True))), task.excludes_self
    )
    return plan if plan.time(descent.columns) <= limit else None


class _Descent:
    def __init__(self, task: Task, patience: float) -> None:
        expression, X, Y, masses, rtol, atol, _ = self.task = task
        self.patience, self.is_mirrored = patience, masses is None and X is Y
        self.time = 0.0  # That the finished pairs will take.
        box = root_box(X) if Y is X else root_box(X, Y)
        sources = Tree(Y, Y[:, :0] if masses is None else masses, *box)
        self.trees = (sources if X is Y else Tree(X, X[:, :0], *box)), sources
        self.ledger = None if masses is None else Ledger(*self.trees, rtol, atol)
        self.enclosure = Enclosure(expression, *box)
        self.columns = 1 if masses is None else masses.shape[1]
        self.term_time = term_time(expression, self.columns)
        self.a: np.ndarray = np.zeros(1, np.int32)  # The open pairs: their targets,
        self.b: np.ndarray = np.zeros(1, np.int32)  # and their sources.
        self.kinds = 0  # That earlier rounds have numbered.
        # If the matrix is to be symmetric wherever the kernel is: the place of (b, a) for each pair (a, b).
        self.twins: np.ndarray | None = None

    def decide(self) -> Interactions:
        """Gives the pairs that are finished and not dropped, and leaves the others open."""
        (targets, sources), a, b = self.trees, self.a, self.b
        self.patience -= _ROUND_TIME * targets.dimension + _PAIR_TIME * len(a)
        if self.is_mirrored:
            self.twins = np.empty(len(a), np.int64)
            self.twins[np.lexsort((b, a))] = np.lexsort((a, b))
        bounds, ledger = self._bounds(), self.ledger
        # Any one weight may outweigh all the others, so each entry of a matrix must be good by itself.
        tolerances = ledger.tolerances(a, b, bounds.floors) if ledger else self.task.rtol * bounds.floors

        is_dropped = bounds.peaks <= tolerances
        grades, errors = np.zeros((2, len(a)), np.uint8), np.where(is_dropped, bounds.peaks, 0)
        times = (targets.count.clip(FEWEST_LANES)[a] * sources.count.clip(FEWEST_LANES)[b]) * self.term_time
        is_level = (bounds.spreads <= tolerances) & (times >= _PAIR_TIME) & ~is_dropped  # One proxy will do.
        grades[:, is_level], errors[is_level], times[is_level | is_dropped] = 1, bounds.spreads[is_level], 0
        self.patience += _REINVESTED * self.term_time * (targets.count[a[is_level]] * sources.count[b[is_level]]).sum()

        parts, worth = (targets.parts[a] * sources.parts[b]).astype(np.uint8), float(_WORTH_A_PAIR)
        if not self.task.expression.is_of_differences:
            worth += convergence.sampling_time(self.task.expression)
        is_open = (parts > 1) & (times >= worth * parts)
        kinds, tried = np.zeros_like(a), np.flatnonzero(bounds.is_smooth & ~(is_dropped | is_level))
        if len(tried):
            direct = times.sum()
            kinds[tried] = self._try_proxies(tried, bounds.peaks, tolerances, grades, errors, times, is_open)
            self.patience += _REINVESTED * (direct - times.sum())
        is_open[is_open] = self._affordable(times[is_open], parts[is_open])

        if ledger:
            ledger.settle(a, b, np.where(is_open, 0, bounds.floors), errors)
        is_summed = ~(is_open | is_dropped)
        self.a, self.b, self.time = a[is_open], b[is_open], self.time + times.sum(where=is_summed)
        return Interactions(a[is_summed], b[is_summed], grades[:, is_summed], kinds[is_summed])

    def _affordable(self, times: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Which pairs may stay open, if there is not the time or the memory for all their parts: the costliest."""
        room = min(self.patience / _PAIR_TIME, _MOST_PAIRS * max(len(self.task.X), len(self.task.Y), 1 << 16))
        if parts.sum() <= room or not len(parts):
            return np.ones(len(parts), bool)
        order = times.argsort()[::-1]
        return times > times[order[np.argmax(parts[order].cumsum() > room)]]

    def _bounds(self) -> _Bounds:
        (targets, sources), a, b = self.trees, self.a, self.b
        low, high, is_smooth = self.enclosure((targets.low, targets.high, a), (sources.low, sources.high, b))
        is_wild = ~((low > -LARGEST) & (high < LARGEST))
        if self.task.excludes_self:  # Only a direct sum can leave out a pair.
            is_wild |= a == b
        low[is_wild], high[is_wild] = -np.inf, np.inf
        peaks = np.maximum(-low, high)
        found = np.maximum(low, -high).clip(0), peaks, high - low + convergence.ROUNDING * peaks, is_smooth & ~is_wild
        if self.twins is None:
            return _Bounds(*found)
        cautious = np.minimum, np.maximum, np.maximum, np.minimum
        return _Bounds(*[pick(x, x[self.twins]) for pick, x in zip(cautious, found, strict=True)])

    def _try_proxies(
        self, tried: np.ndarray, peaks: np.ndarray, tolerances: np.ndarray, *outcomes: np.ndarray
    ) -> np.ndarray:
        """Gives the kinds of those pairs. `outcomes` are the arrays that `choose_grades` changes."""
        expression, (_, _, times, _) = self.task.expression, outcomes
        kinds, examples = convergence.alike(expression, self.trees, self.a[tried], self.b[tried])
        rows, table = self._estimates(tried, kinds, examples, peaks, times)
        # A kind's pairs differ in their grades, so only some of them share a matrix.
        repeats = (np.bincount(kinds) // FEWEST_REPEATS)[kinds]
        cells = [x for tree in self.trees for x in (tree.count, tree.flatness, tree.parts)]
        costs = self.term_time, expression.pair_time, float(self.columns)
        choose_grades(tried, rows, table, repeats, self.a, self.b, tolerances, *cells, ORDERS, *costs, *outcomes)
        self.kinds += len(examples)
        return self.kinds - kinds

    def _estimates(
        self, tried: np.ndarray, kinds: np.ndarray, examples: np.ndarray, peaks: np.ndarray, direct: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of those pairs, its row in a table of `convergence.errors`; and that table."""
        expression, a, b = self.task.expression, self.a[tried], self.b[tried]
        time = convergence.sampling_time(expression)
        stakes = np.bincount(kinds, direct[tried])
        is_sampled = stakes > 4 * time
        if (most := max(self.patience / time, 0)) < is_sampled.sum():
            is_sampled[np.argsort(-stakes, kind="stable")[int(most) :]] = False
        examples = examples[is_sampled]
        self.patience -= time * len(examples)
        reach = []
        for tree, cells in zip(self.trees, (a, b), strict=True):
            is_used = np.bincount(cells, minlength=len(tree)) > 0
            reach += list(np.maximum(-tree.low[is_used], tree.high[is_used]).max(axis=0))
        table = convergence.errors(
            expression, self.trees, a[examples], b[examples], peaks[tried[examples]], np.array(reach)
        )
        table = np.concatenate([np.full((1, 2, GRADES), np.inf), table])  # Row 0 is for those that were not sampled.
        rows = (is_sampled.cumsum() * is_sampled)[kinds]
        if self.twins is None:
            return rows, table
        both, rows = np.unique(rows * len(table) + rows[np.searchsorted(tried, self.twins[tried])], return_inverse=True)
        return rows, np.maximum(table[both // len(table)], table[both % len(table), ::-1])

    def split(self) -> None:
        """Splits the largest open cells, and opens their children's pairs."""
        if not len(self.a):
            return
        is_open = {tree: np.zeros(len(tree), bool) for tree in self.trees}
        for tree, cells in zip(self.trees, (self.a, self.b), strict=True):
            is_open[tree][cells] = True
        largest = max(tree.size[cells].max() for tree, cells in is_open.items())
        chosen = {tree: np.flatnonzero(cells & (tree.size > 0.7 * largest)) for tree, cells in is_open.items()}
        self.patience -= _POINT_TIME * sum(int(tree.count[cells].sum()) for tree, cells in chosen.items())
        for tree, cells in chosen.items():
            if len(cells):
                tree.split(cells)
        if self.ledger:
            self.ledger.hand_down(chosen[self.trees[0]])
        families = [
            (np.where(tree.children > 0, tree.first_child, np.arange(len(tree))), tree.children.clip(1))
            for tree in self.trees
        ]
        count = int((families[0][1][self.a] * families[1][1][self.b]).sum())
        self.a, self.b = _pairs_of_children(self.a, self.b, *families[0], *families[1], count)


@cached
def _pairs_of_children(
    a: np.ndarray,
    b: np.ndarray,
    a_first: np.ndarray,
    a_count: np.ndarray,
    b_first: np.ndarray,
    b_count: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    new_a, new_b, at = np.empty(count, np.int32), np.empty(count, np.int32), 0
    for pair in range(len(a)):
        for i in range(a_count[a[pair]]):
            for j in range(b_count[b[pair]]):
                new_a[at], new_b[at] = a_first[a[pair]] + i, b_first[b[pair]] + j
                at += 1
    return new_a, new_b

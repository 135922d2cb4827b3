"""Decides whether leaving pairs out pays, and in which order of the points.

The decision follows from the data and the shapes alone, never from threads or the clock, so results do too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hmlp.ops.builder import TRUE
from hmlp.ops.graph import Op
from hmlp.problem.domains import ALL_PAIRS, Ranges
from hmlp.problem.masking import folded_in
from hmlp.problem.problem import Cloud, Problem
from hmlp.pruning import ranges
from hmlp.pruning.goals import GOALS, Goal
from hmlp.pruning.order import kd_order
from hmlp.pruning.pairs import MAX_DEPTH, Pairs, Solve
from hmlp.pruning.tables import Side
from hmlp.pruning.walks import Walk, in_blocks

# Work is in steps over one coordinate of one pair, of which a core does some 2e10 a second.
LEAST_WORK = 1 << 26  # Pays for the tables and the test, which take a millisecond or two.
_PAIR_WORK = 4  # Of a pair, beyond its coordinates.
_SUM_HANDICAP = 4  # Nothing can be skipped in most sums, so there even a look at a sample must cost next to nothing.
_ORDER_WORK = 5000  # To put one point in k-d order.
# The most that ordering may cost, over the work of all pairs: where a tree nearly always wins, and where it may not.
_FEW_DIMENSIONS, _LIKELY_STAKE, _UNLIKELY_STAKE = 5, 0.7, 0.03
_SAMPLE, _MOST_THAT_MATTER = 48, 0.25  # Rows and columns, and the share of their pairs.
_GOOD_ENOUGH, WORTHWHILE = 0.2, 0.9  # Costs over that of all pairs. Below the first, no other order is tried.


class Pruning(NamedTuple):
    summary: str
    run: Callable[[], None] | None = None  # None if all the pairs are to be taken.
    cost: float = 1.0


def pruning(problem: Problem, solve: Solve) -> Pruning:
    """For a problem with no `obstacle`. `solve` runs the problems that the decision and its outcome need."""
    problem = problem if _has_places(problem) else problem._replace(clouds=None)
    pairs = Pairs(folded_in(problem), problem.mask)
    goal, best = GOALS[type(problem.sink)](pairs), None
    for option in _options(goal, problem, solve):
        best = option if best is None or option.cost < best.cost else best
        if best.cost < _GOOD_ENOUGH:
            break
    assert best is not None
    return best


def _work(problem: Problem) -> int:
    _, m, n, k = problem.shape
    k = max(k, problem.clouds[0].points.shape[1]) if problem.clouds else k
    pairs = problem.domain.pairs() if isinstance(problem.domain, Ranges) else m * n
    return pairs * (k + _PAIR_WORK + problem.sink.repeats - 1)


def _has_places(problem: Problem) -> bool:
    """Whether the problem has all the pairs of two clouds in few dimensions."""
    (_, m, n, _), domain = problem.shape, problem.domain
    if problem.clouds is None or (isinstance(domain, Ranges) and domain.pairs() != m * n):
        return False
    shapes = [cloud.points.shape for cloud in problem.clouds]
    return [count for count, _ in shapes] == [m, n] and all(0 < width <= MAX_DEPTH for _, width in shapes)


def obstacle(problem: Problem) -> str | None:
    """Why no pair can be skipped, if that is plain without a look at the data."""
    algebra, domain = problem.algebra, problem.domain
    if type(problem.sink) not in GOALS:
        return "every pair has a place in the result"
    if _work(problem) < LEAST_WORK * (1 if problem.mask or problem.sink.selects else _SUM_HANDICAP):
        return "the problem is too small for that to pay"
    if problem.mask is None and not _has_places(problem):
        return f"there is no mask, and no two sets of points with at most {MAX_DEPTH} coordinates"
    is_simple = not isinstance(domain, Ranges) or (np.diff(domain.range_edges) == 1).all()
    if len(problem.a.shape) > 2 or domain.band != ALL_PAIRS or not is_simple:
        return "the operands are a stack, or the pairs are listed"
    ops: list[Op | None] = [algebra.fold.step, algebra.finish, problem.mask, algebra.reduce and algebra.reduce.step]
    if any(node.op == "call" for op in ops if op for node in op.graph.nodes):
        return "an op runs as a scalar function, which cannot be bounded"
    if algebra.reduce and algebra.reduce.step.graph.faults and problem.mask is None:
        return "the reduction may raise"
    return None


def _options(goal: Goal, problem: Problem, solve: Solve) -> Iterator[Pruning]:
    pairs, (_, m, n, _) = goal.pairs, problem.shape
    if problem.clouds is not None:
        yield _by_place(goal, problem.clouds, _work(problem), solve)
    if problem.mask is not None:
        matters = pairs.any_of([pairs.exists, *(node for node, _ in pairs.mask_faults)])
        natural = Side(m), Side(n)
        yield _judged(goal, Walk(pairs, matters, *natural, solve, True), "by the mask")
        if goal.reorders and pairs.is_whole and _ORDER_WORK * (m + n) < _LIKELY_STAKE * _work(problem):
            sides = map(_by_values, natural, pairs.of_one_point([matters]), (pairs, pairs), (solve, solve))
            yield _judged(goal, Walk(pairs, matters, next(sides), next(sides), solve, True), "by the mask, sorted")


def _by_values(side: Side, parts: list[int], pairs: Pairs, solve: Solve) -> Side:
    """In the k-d order of what the mask takes from each point, so that equal labels come together."""
    tables = side.tables(pairs, parts, solve)[:MAX_DEPTH]
    return Side(side.count, kd_order([table.values for table in tables])) if tables else side


def _by_place(goal: Goal, clouds: tuple[Cloud, Cloud], work: int, solve: Solve) -> Pruning:
    pairs, (X, Y) = goal.pairs, clouds
    if pairs.results is None or not goal.reorders or (goal.is_dynamic and not goal.descends):
        return Pruning("no, this reduction of these points cannot take its pairs in another order")
    is_likely = X.points.shape[1] <= _FEW_DIMENSIONS
    unordered = [each for each in {X, Y} if "order" not in each.derived and not (each.is_kept and is_likely)]
    stake = _ORDER_WORK * sum(len(each.points) for each in unordered)
    if stake > work * (_LIKELY_STAKE if is_likely else _UNLIKELY_STAKE):
        return Pruning("no, a tree would cost more than it is likely to save")
    if (matters := goal.matters()) == TRUE:
        return Pruning("no, every pair enters this reduction")
    if not goal.is_dynamic:
        share = pairs.at_random_pairs(pairs.both(pairs.exists, goal.for_a_sample(matters)), _SAMPLE, solve).mean()
        if share > _MOST_THAT_MATTER:
            return Pruning(f"no, about {share:.0%} of the pairs change the result")
    matters = pairs.any_of([pairs.both(pairs.exists, matters), *(node for node, _ in pairs.faults)])
    rows = Side.of(X)
    return _judged(goal, Walk(pairs, matters, rows, rows if Y is X else Side.of(Y), solve, False), "by a k-d tree")


def _judged(goal: Goal, walk: Walk, how: str) -> Pruning:
    if not walk.can_skip:
        return Pruning(f"no, nothing is ruled out {how}")
    option = _inline(goal, walk) if goal.descends and goal.pairs.results is not None else _in_ranges(goal, walk)
    if option.cost >= WORTHWHILE:
        return Pruning(f"no, too little is ruled out {how}")
    return option._replace(summary=f"yes, {how}, for about {option.cost:.2%} of the work")


def _inline(goal: Goal, walk: Walk) -> Pruning:
    """The descent feeds the sink."""
    m, n = walk.rows.count, walk.columns.count
    # Rows that are much sparser than the columns share few of their leaves.
    lanes = 16 if walk.columns.order is None or not goal.is_dynamic or n < 8 * m else 4 if n < 256 * m else 1
    domain = in_blocks(m, n, goal.height)

    def run() -> None:
        walk.solve(problem := goal.descent(walk, domain, lanes))
        goal.deliver(walk, problem)

    share = walk.share(lambda sample: goal.descent(walk, sample, lanes), domain, lanes)
    return Pruning("", run, share * goal.slowness * {16: 1, 4: 2, 1: 6}[lanes])


def _in_ranges(goal: Goal, walk: Walk) -> Pruning:
    """The descent gives ranges of columns to the nest."""
    problem, (rows, columns) = goal.problem, (walk.rows, walk.columns)
    given = problem.domain if isinstance(problem.domain, Ranges) else None
    domain = given or in_blocks(rows.count, columns.count, ranges.LEAST_HEIGHT)
    if walk.share(lambda sample: ranges.marking(walk, sample), domain, ranges.LANES) > 1.5:
        return Pruning("")
    kept, cost = ranges.kept_ranges(walk, domain, may_grow=given is None)

    def run() -> None:
        is_natural = rows.order is None and columns.order is None
        posed, deliver = (problem, lambda: None) if is_natural else goal.reordered(rows.lines, columns.lines)
        walk.solve(posed._replace(b=posed.b._replace(packed=None), domain=kept))
        deliver()

    return Pruning("", run, cost)

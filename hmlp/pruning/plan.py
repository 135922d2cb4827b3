"""Decides whether leaving pairs out pays, and in which order of the points.

The decision follows from the data and the shapes alone, never from threads or the clock, so results do too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from hmlp.jit.cpu import host
from hmlp.ops.builder import TRUE
from hmlp.ops.graph import Op
from hmlp.ops.loops import substituted
from hmlp.problem.domains import ALL_PAIRS, Ranges
from hmlp.problem.masking import folded_in
from hmlp.problem.problem import Problem
from hmlp.pruning import ranges
from hmlp.pruning.goals import GOALS, Goal
from hmlp.pruning.order import kd_order
from hmlp.pruning.pairs import MAX_DEPTH, MAX_ORDERED_DEPTH, Pairs, Solve, deepest, narrowest_float
from hmlp.pruning.tables import Side
from hmlp.pruning.walks import Walk, in_blocks

# Work is in steps over one coordinate of one pair, of which a core does some 2e10 a second.
LEAST_WORK = 1 << 26  # Pays for the tables and the test, which take a millisecond or two.
_PAIR_WORK = 4  # Of a pair, beyond its coordinates.
_SUM_HANDICAP = 4  # Nothing can be skipped in most sums, so there even a look at a sample must cost next to nothing.
_ORDER_WORK = 5000  # To put one point in k-d order.
# The most that ordering may cost, over the work of all pairs: where a tree nearly always wins, and where it may not.
_FEW_DIMENSIONS, _LIKELY_STAKE, _UNLIKELY_STAKE = 5, 0.7, 0.007
_INFORMED_STAKE = 0.1
_SAMPLE, _MOST_THAT_MATTER = 48, 0.25  # Rows and columns, and the share of their pairs.
WORTHWHILE = 0.9  # The greatest cost, over that of all pairs.
_HOPELESS = 1.5  # A descent with so much work enters nearly every leaf.
_MOST_SCREENED = 4000  # Rows of a sweep. Of more, too few lie at the rim of what matters.


class Pruning(NamedTuple):
    summary: str
    run: Callable[[], None] | None = None  # None if all the pairs are to be taken.
    cost: float = 1.0


def pruning(problem: Problem, solve: Solve) -> Pruning:
    """For a problem with no `obstacle`. `solve` runs the problems that the decision and its outcome need."""
    problem = problem if _has_places(problem) else problem._replace(clouds=None)
    goal, work = GOALS[type(problem.sink)](Pairs(folded_in(problem), problem.mask)), _work(problem)
    ways = [_as_given, *[_by_place] * bool(problem.clouds), _by_labels] if problem.mask else [_by_place]
    best = ways[0](goal, work, solve)
    for way in ways[1:]:  # Each must pay for its order out of the work that is still left.
        if (option := way(goal, best.cost * work, solve)).cost < best.cost:
            best = option
    return best


def order_ahead(problem: Problem) -> Problem:
    """Puts its clouds in k-d order, if that costs little. For a caller that knows few of the pairs to matter.

    A tree is then tried in any dimension up to `MAX_ORDERED_DEPTH`.
    """
    clouds = set(problem.clouds or ())
    if all(0 < cloud.points.shape[1] <= MAX_ORDERED_DEPTH for cloud in clouds):
        # Each coordinate moves with its point.
        stake = _ORDER_WORK / 4 * sum(cloud.points.size + len(cloud.points) for cloud in clouds)
        if stake <= _INFORMED_STAKE * _work(problem):
            for cloud in clouds:
                Side.of(cloud)
    return problem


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
    return [count for count, _ in shapes] == [m, n] and all(0 < width <= deepest(problem) for _, width in shapes)


def obstacle(problem: Problem) -> str | None:
    """Why no pair can be skipped, if that is plain without a look at the data."""
    algebra, domain = problem.algebra, problem.domain
    if type(problem.sink) not in GOALS:
        return "every pair has a place in the result"
    if _work(problem) < LEAST_WORK * (1 if problem.mask or problem.sink.selects else _SUM_HANDICAP):
        return "the problem is too small for that to pay"
    if problem.mask is None and not _has_places(problem):
        if isinstance(domain, Ranges) and problem.clouds is None:
            return "in a batch of small members only a mask skips pairs"
        return f"there is no mask, and no two sets of points with at most {MAX_DEPTH} coordinates"
    is_simple = not isinstance(domain, Ranges) or (np.diff(domain.range_edges) == 1).all()
    if len(problem.a.shape) > 2 or domain.band != ALL_PAIRS or not is_simple:
        return "the operands are a stack, or the pairs are listed"
    ops: list[Op | None] = [algebra.fold.step, algebra.finish, problem.mask, algebra.reduce and algebra.reduce.step]
    if any(node.op == "call" for op in ops if op for node in op.graph.nodes):
        return "an op runs as a scalar function, which cannot be bounded"
    return None


def _as_given(goal: Goal, work: float, solve: Solve) -> Pruning:
    """By the mask alone, with the points in their own order."""
    pairs, (_, m, n, _) = goal.pairs, goal.problem.shape
    rows = Side(m)  # If it serves for the columns too, they share their tables.
    walk = Walk(pairs, pairs.may_exist, rows, rows if m == n else Side(n), solve, takes_nodes=True)
    return _judged(goal, walk, "by the mask")


def _by_labels(goal: Goal, work: float, solve: Solve) -> Pruning:
    """By the mask alone, in the k-d order of what it takes from each point, so that equal labels come together."""
    pairs, (_, m, n, _) = goal.pairs, goal.problem.shape
    if not goal.reorders or not pairs.is_whole or _ORDER_WORK * (m + n) > _LIKELY_STAKE * work:
        return Pruning("no, sorting would not pay")
    sides = [Side(m), Side(n)]
    for number, parts in enumerate(pairs.of_one_point([pairs.may_exist])):
        keys = [table.values for table in sides[number].tables(pairs, parts[:MAX_DEPTH], solve)]
        if not all((key[:-1] <= key[1:]).all() for key in keys):
            sides[number] = Side(sides[number].count, kd_order(keys))
    if all(side.order is None for side in sides):
        return Pruning("no, the points are sorted already")
    walk = Walk(pairs, pairs.may_exist, sides[0], sides[1], solve, takes_nodes=True)
    return _judged(goal, walk, "by the mask, after sorting")


def _by_place(goal: Goal, work: float, solve: Solve) -> Pruning:
    assert goal.problem.clouds is not None
    pairs, (X, Y) = goal.pairs, goal.problem.clouds
    if pairs.results is None or not goal.reorders or (goal.is_dynamic and not goal.descends):
        return Pruning("no, this reduction of these points cannot take its pairs in another order")
    if (fold := goal.problem.algebra.reduce) and fold.step.graph.faults:
        return Pruning("no, the reduction may raise")
    is_likely = X.points.shape[1] <= _FEW_DIMENSIONS
    unordered = [each for each in {X, Y} if "order" not in each.derived and not (each.is_kept and is_likely)]
    stake = _ORDER_WORK * sum(len(each.points) for each in unordered)
    if stake > work * (_LIKELY_STAKE if is_likely else _UNLIKELY_STAKE):
        return Pruning("no, a tree would cost more than it is likely to save")
    if (matters := goal.matters()) == TRUE:
        return Pruning("no, every pair enters this reduction")
    if goal.is_dynamic:
        matters = pairs.both(pairs.exists, matters)
    elif (matters := _selective(pairs, matters, solve)) == TRUE:
        return Pruning("no, too many of the pairs change the result")
    matters = pairs.any_of([matters, *(node for node, _ in pairs.faults)])
    rows = Side.of(X)
    return _judged(goal, Walk(pairs, matters, rows, rows if Y is X else Side.of(Y), solve), "by a k-d tree")


def _selective(pairs: Pairs, matters: int, solve: Solve) -> int:
    """Those conditions of `matters`, and of the mask, that rule out much in a sample. TRUE if only the mask's do.

    Each costs time in every test, and `0 < r` beside `r < cutoff` would never rule out a box.
    """
    of_mask = pairs.conjuncts(pairs.exists)
    conditions = [x for x in dict.fromkeys(pairs.conjuncts(matters)) if x not in of_mask]
    typical = {pairs.input(name, np.result_type(x.high)): pairs.param(x.high) for name, x in pairs.free.items()}
    shares = pairs.at_random_pairs(substituted(pairs, conditions + of_mask, typical), _SAMPLE, solve).mean(axis=1)
    rare = [x for x, share in zip(conditions + of_mask, shares, strict=True) if share < _MOST_THAT_MATTER]
    if not rare or rare[0] in of_mask:
        return TRUE
    return reduce(pairs.both, [x for x in rare if x in of_mask], rare[0])  # The first is the simplest.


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
    lanes = full = min(16, max(8, 2 * host().isa.vector_bytes // narrowest_float(goal.pairs.nodes).itemsize))
    if goal.is_dynamic and walk.columns.order is not None and n >= 8 * m:  # Sparse rows share few of their leaves.
        lanes = 4 if n < 256 * m else 1
    domain = in_blocks(m, n, goal.height)

    def run() -> None:
        walk.solve(problem := goal.descent(walk, domain, lanes))
        goal.deliver(walk, problem)

    share = walk.share(lambda sample: goal.descent(walk, sample, lanes), domain, lanes)
    if share * n < _MOST_SCREENED and not goal.is_dynamic and not walk.takes_nodes:
        walk.screens = True
    return Pruning("", run, share * goal.slowness * math.sqrt(full / lanes))


def _in_ranges(goal: Goal, walk: Walk) -> Pruning:
    """The descent gives ranges of columns to the nest."""
    problem, (rows, columns) = goal.problem, (walk.rows, walk.columns)
    given = problem.domain if isinstance(problem.domain, Ranges) else None
    domain = given or in_blocks(rows.count, columns.count, ranges.LEAST_HEIGHT)
    if walk.share(lambda sample: ranges.marking(walk, sample), domain, ranges.LANES) > _HOPELESS:
        return Pruning("")
    kept, cost = ranges.kept_ranges(walk, domain, may_grow=given is None)

    def run() -> None:
        is_natural = rows.order is None and columns.order is None
        posed, deliver = (problem, lambda: None) if is_natural else goal.reordered(rows.lines, columns.lines)
        walk.solve(posed._replace(domain=kept))
        deliver()

    return Pruning("", run, cost)

"""Each query's one nearest point, without a heap. Lanes run along the queries, and each keeps its best so far."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hmlp.ops.algebra import gkrm_algebra, mask_op
from hmlp.ops.compose import followed
from hmlp.ops.graph import Algebra
from hmlp.problem.masking import folded_in
from hmlp.problem.pairing import Pairing
from hmlp.problem.sinks import Nearest, Reduce
from hmlp.run import run
from hmlp.tape import empty

LEAST_QUERIES = 32  # Fewer leave lanes empty.
MOST_POINTS = 1 << 14  # Among more, so few enter a heap that passing them by is the cheaper.


def suits(queries: int, points: int, k: int) -> bool:
    return k == 1 and queries >= LEAST_QUERIES and points <= MOST_POINTS


def nearest(ranking: Pairing, sink: Nearest) -> None:
    """Fills the sink, whose lists have one place."""
    values, indices = _folded(ranking, sink.skip, _in_order, (np.nan, -1))
    sink.values[:, 0], sink.indices[:, 0] = np.where(indices < 0, np.inf, values), indices


def with_runner_up(ranking: Pairing, skip: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The least value below infinity, its index or else -1, and the next value. It passes over NaN."""
    return _folded(ranking, skip, _keeping_two, (np.inf, -1, np.inf))


def _in_order(best: Any, pair: Any) -> Any:
    """By (value, j), with NaN last. j only grows."""
    wins = ~(pair[0] >= best[0]) & ((pair[0] == pair[0]) | (best[1] < 0))
    return np.where(wins, pair[0], best[0]), np.where(wins, pair[1], best[1])


def _keeping_two(best: Any, pair: Any) -> Any:
    (least, index, second), (value, j) = best, pair
    return min(least, value), j if value < least else index, min(second, max(value, least))


def _folded(ranking: Pairing, skip: Any, step: Callable[..., Any], start: tuple) -> tuple[np.ndarray, ...]:
    algebra = ranking.algebra
    ending = _ending(algebra.finish.graph.dtypes[0], step, start)
    algebra = ending._replace(fold=algebra.fold, finish=followed(algebra.finish, ending.finish))
    sink = Reduce(tuple(empty(ranking.a.shape[0], dtype) for dtype in algebra.dtypes))
    problem = folded_in(ranking._replace(algebra=algebra).problem(sink))
    run(problem if skip is None else folded_in(problem._replace(mask=mask_op(lambda i, j: j != skip[i]))))
    return sink.out


@cache
def _ending(dtype: np.dtype, step: Callable[..., Any], start: tuple) -> Algebra:
    """Its `finish` pairs a value with its j, in an integer of the same size, and its `reduce` is the step."""
    index = np.dtype(f"i{dtype.itemsize}").type
    first = tuple(index(x) if type(x) is int else dtype.type(x) for x in start)
    return gkrm_algebra(
        dtype, dtype, opkernel=lambda v, i, j: (v, np.int64(j).astype(index)), opreduce=step, init_c=first
    )

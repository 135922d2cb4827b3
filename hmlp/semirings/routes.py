"""Recovers the routes from the distances.

The vertex before j on the way from i is the p with the least D[i, p] + W[p, j]: one product. Those
choices are each right, but on a cycle whose weight is zero, or is lost in rounding, they can point at one
another and never lead back to i. Such vertices are attached again, by a search from the ones that do.
"""

from __future__ import annotations

import operator
from functools import cache

import numpy as np

from hmlp.gate.arrays import Array, is_host
from hmlp.gate.outputs import allocate, beside
from hmlp.jit.compiled import cached
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.graph import Algebra
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run
from hmlp.semirings.common import winner_ops
from hmlp.tape import step

NONE = -9999  # SciPy's mark for "no predecessor".
_ROOTED, _STRAY, _UNSEEN, _ABSENT = range(4)


def predecessors(D: Array, W: Array) -> Array:
    """SciPy's predecessor matrix, from finished distances and the dense edges. Overwrites W's diagonal."""
    np.fill_diagonal(W, np.inf)
    np.fill_diagonal(P := _best_hops(D, W), NONE)
    if is_host(P):
        _root_strays(P, D, W)
    else:
        _root_strays_in_rounds(P, D, W)
    return P


def _best_hops(D: Array, W: Array) -> Array:
    P = allocate(D.shape, np.int32, like=D)
    run(Problem(_last_hop(D.dtype), Operand((D,)), Operand((W.T,)), Store((P,))))
    return P


def _root_strays_in_rounds(P: Array, D: Array, W: Array) -> None:
    """For a GPU. Each round attaches, in every row at once, the strays that a rooted vertex reaches best."""
    vertices = sources = beside(P, np.arange(len(P), dtype=np.int32))

    def lengths(distances: Array, hops: Array) -> Array:
        hops = np.maximum(hops, 0)
        return np.take_along_axis(distances, hops, 1) + W[hops, vertices]

    while len(sources):
        old = P[sources]
        ends = np.where(old < 0, vertices, old)
        for _ in range(len(P).bit_length()):  # Each doubles the hops that have been followed.
            ends = np.take_along_axis(ends, ends, 1)
        is_rooted = ends == sources[:, None]
        rows = np.flatnonzero((~is_rooted & (old >= 0)).any(axis=1))
        if not len(rows):
            return
        sources, is_rooted, old = sources[rows], is_rooted[rows], old[rows]
        distances = D[sources]
        new = _best_hops(np.where(is_rooted, distances, D.dtype.type(np.inf)), W)
        may_join = ~is_rooted & (old >= 0) & (new >= 0)
        excess = np.where(may_join, lengths(distances, new) - lengths(distances, old), np.inf)
        joins = may_join & (excess <= np.maximum(excess.min(axis=1, keepdims=True), 0))
        P[sources] = np.where(joins, new, old)
        sources = sources[joins.any(axis=1)]


@step
def _root_strays(P: np.ndarray, D: np.ndarray, W: np.ndarray) -> None:
    state, edges = np.empty(len(D), np.int8), None
    for source in range(len(D)):
        if _classify(P[source], source, state):
            edges = edges or _useful_edges(D, W)
            _reattach(P[source], D[source], W, *edges, state)


@cache
def _last_hop(dtype: np.dtype) -> Algebra:
    ops = winner_ops(operator.lt, operator.add, dtype.type(np.inf), np.dtype(np.int32))
    ops["opkernel"] = lambda v: NONE if v[1] < 0 else v[1]
    return gkmm_algebra(dtype, dtype, dtype=np.int32, **ops)


def _useful_edges(D: np.ndarray, W: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges that are shortest paths themselves, up to rounding, as CSR's row starts and columns."""
    longest = max(np.abs(row).max(initial=0, where=np.isfinite(row)) for row in D)
    slack = 4 * np.finfo(D.dtype).eps * (len(D) + 64) * longest
    with np.errstate(over="ignore", invalid="ignore"):  # Weights may be as large as floats go.
        heads = [np.flatnonzero((w <= d + slack) & (w < np.inf)).astype(np.int32) for w, d in zip(W, D, strict=True)]
    return np.cumsum([0, *map(len, heads)]), np.concatenate(heads)


@cached
def _classify(before: np.ndarray, source: int, state: np.ndarray) -> int:
    """Marks each vertex by whether following `before` leads to the source. Counts those that stray."""
    for j in range(len(before)):
        state[j] = _ABSENT if before[j] < 0 else _UNSEEN
    state[source] = _ROOTED
    strays = 0
    for j in range(len(before)):
        at = j
        while state[at] == _UNSEEN:
            state[at] = _STRAY
            at = before[at]
        if state[at] == _ROOTED:
            at = j
            while state[at] == _STRAY:
                state[at] = _ROOTED
                at = before[at]
        strays += state[j] == _STRAY
    return strays


@cached
def _reattach(
    before: np.ndarray, d: np.ndarray, W: np.ndarray, starts: np.ndarray, heads: np.ndarray, state: np.ndarray
) -> None:
    """Grows the tree of rooted vertices, always by the edge that exceeds a stray's distance least."""
    n = len(before)
    queue, excess = np.empty(n, np.int64), np.full(n, np.inf)
    tight = np.empty_like(d)  # What the best edge into each stray gives, with the product's own rounding.
    done = queued = strays = 0
    for j in range(n):
        if state[j] == _ROOTED:
            queue[queued] = j
            queued += 1
        elif state[j] == _STRAY:
            tight[j] = d[before[j]] + W[before[j], j]
            strays += 1
    total = queued + strays
    while queued < total:
        if done == queued:  # Rounding has left no edge that is exactly as good as the best.
            j = int(excess.argmin())
            if excess[j] == np.inf:
                return
            state[j], excess[j], queue[queued] = _ROOTED, np.inf, j
            queued += 1
        p = queue[done]
        done += 1
        for j in heads[starts[p] : starts[p + 1]]:
            if state[j] == _STRAY and d[p] + W[p, j] - tight[j] < excess[j]:
                before[j], excess[j] = p, d[p] + W[p, j] - tight[j]
                if excess[j] <= 0:
                    state[j], excess[j], queue[queued] = _ROOTED, np.inf, j
                    queued += 1

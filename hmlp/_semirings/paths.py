"""All-pairs shortest paths, by Floyd-Warshall's method with blocks of vertices for pivots."""

from __future__ import annotations

from functools import cache
from operator import add
from typing import Any

import numpy as np

from hmlp._operands import allocate, as_array, check_room, is_sparse
from hmlp._semirings.routes import predecessors
from hmlp.gkmx import engine
from hmlp.gkmx.problem import Operand, Problem, Store
from hmlp.gkmx.progress import tracking
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.graph import Algebra

# Pivots at a time: first as many as one pass of the engine takes, then, within such a block, few enough
# that closing them by repeated squaring, which does log(size) times the work, costs little.
BLOCKS = (256, 64)
_HINT = "scipy.sparse.csgraph.dijkstra gives the distances from chosen sources only"


def shortest_paths(W: Any, *, directed: bool = True, return_predecessors: bool = False) -> Any:
    """Find the shortest path between every pair of vertices of a graph.

    Parameters
    ----------
    W : (n, n) array_like or SciPy sparse array
        ``W[i, j]`` is the weight of the edge from i to j, and may be negative. In a dense array only
        infinity means "no edge", and 0 is an edge. In a sparse one, the stored entries are the edges.
    directed : bool, default True
        If false, an edge may be taken either way, at the lesser of ``W[i, j]`` and ``W[j, i]``.
    return_predecessors : bool, default False
        Also give the routes.

    Returns
    -------
    distances : (n, n) ndarray
        Infinite where there is no path. Float weights keep their dtype, and others give float64.
    predecessors : (n, n) int32 ndarray
        Only with `return_predecessors`: the last vertex before j on the way from i, or -9999 if there is
        none. Each row is a tree, even where the graph has cycles of weight zero.

    Raises
    ------
    scipy.sparse.csgraph.NegativeCycleError
        If the weights around some cycle add up to less than zero.
    ValueError
        If `W` is not square, or holds NaN or -inf.

    Examples
    --------
    >>> import numpy as np
    >>> import hmlp
    >>> W = [[0, 1, 5], [np.inf, 0, 2], [np.inf, np.inf, 0]]
    >>> distances, predecessors = hmlp.shortest_paths(W, return_predecessors=True)
    >>> distances[0], predecessors[0]
    (array([0., 1., 3.]), array([-9999,     0,     1], dtype=int32))
    """
    if not is_sparse(W):
        W = as_array(W, "W")
    if W.ndim != 2 or W.shape[0] != W.shape[1]:
        raise ValueError(f"W must be a square matrix of edge weights, but has shape {W.shape}")
    if W.dtype.kind == "c":
        raise TypeError("W is complex, but edge weights must be real")
    narrow = W.dtype.kind == "f" and W.dtype.itemsize <= 4
    distances = allocate(W.shape, np.float32 if narrow else np.float64, hint=_HINT)
    if return_predecessors:  # They are int32, and finding them takes a copy of the edges.
        check_room(2 * distances.nbytes + 4 * distances.size, _HINT)
    _read_edges(W, directed, distances)
    edges = distances.copy() if return_predecessors else None
    np.fill_diagonal(distances, np.minimum(distances.diagonal(), 0))
    with tracking((2 if return_predecessors else 1) * len(distances) ** 3):
        _close(distances, BLOCKS)
        np.fill_diagonal(distances, 0)  # Rounding on a cycle of weight zero may have left a little less.
        routes = None if edges is None else predecessors(distances, edges)
    if W.dtype.type is np.float16:
        distances = distances.astype(np.float16)
    return distances if routes is None else (distances, routes)


def _read_edges(W: Any, directed: bool, edges: np.ndarray) -> None:
    """Fills `edges` with the weights, and with infinity where there is no edge."""
    if is_sparse(W):
        stored = W.tocoo(copy=True)
        stored.sum_duplicates()
        edges.fill(np.inf)
        edges[stored.row, stored.col] = as_array(stored.data, "W")
    else:
        edges[...] = W
    least = edges.min(axis=1, initial=np.inf)
    for row in np.flatnonzero(~(least > -np.inf))[:1]:
        found = "NaN" if np.isnan(least[row]) else "-inf"
        raise ValueError(f"W has {found} in row {row}; a weight must be finite, or inf for a missing edge")
    if not directed:
        for top in range(0, len(edges), BLOCKS[0]):
            rows = slice(top, top + BLOCKS[0])
            edges[rows] = np.minimum(edges[rows], edges[:, rows].T)


@cache
def _min_plus(dtype: np.dtype) -> Algebra:
    return gkmm_algebra(dtype, dtype, op1=min, op2=add, start_dtypes=(dtype,))


def _relaxation(D: np.ndarray, first: np.ndarray, second: np.ndarray) -> Problem:
    """D = min(D, first ⊗ second), where D overlaps neither."""
    return Problem(_min_plus(D.dtype), Operand((first,)), Operand((second.T,)), Store((D,)), (D,))


def _close(D: np.ndarray, blocks: tuple[int, ...]) -> None:
    """Replaces the lengths of edges by those of shortest paths. No diagonal element is above 0."""
    n = len(D)
    if not blocks:
        return _close_by_squaring(D)
    if n <= blocks[0]:
        return _close(D, blocks[1:])
    count = -(-n // blocks[0])
    for block in range(count):
        low, high = block * n // count, (block + 1) * n // count
        pivots = slice(low, high)
        # Paths between the pivots; then from them to everywhere; then from everywhere else through them.
        _close(D[pivots, pivots], blocks[1:])
        rows = D[pivots].copy()
        engine.run(_relaxation(D[pivots], rows[:, pivots], rows))
        for others in (D[:low], D[high:]):
            engine.run(_relaxation(others, others[:, pivots].copy(), D[pivots]))


def _close_by_squaring(D: np.ndarray) -> None:
    # A negative cycle shows on the diagonal of the block that holds its highest vertex.
    for _ in range(len(D).bit_length()):
        before = D.copy()
        engine.run(_relaxation(D, before, before))
        if D.diagonal().min() < 0:
            from scipy.sparse.csgraph import NegativeCycleError

            raise NegativeCycleError("W has a cycle of negative weight, so some paths have no least length")
        if np.array_equal(D, before):
            return

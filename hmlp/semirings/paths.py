"""All-pairs shortest paths, by Floyd-Warshall's method with blocks of vertices for pivots."""

from __future__ import annotations

import math
from functools import cache
from operator import add
from typing import Any

import numpy as np

from hmlp.gate.arrays import as_array, is_sparse
from hmlp.gate.outputs import allocate, check_room
from hmlp.gkmx.progress import tracking
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.errors import warn
from hmlp.ops.graph import Algebra
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run
from hmlp.semirings.routes import predecessors

# Pivots at a time: first as many as one pass of the engine takes, then, within such a block, few enough
# that closing them by repeated squaring, which does log(size) times the work, costs little.
BLOCKS = (256, 64)
_HINT = "scipy.sparse.csgraph.dijkstra gives the distances from chosen sources only"


class _NegativeDiagonal(Exception):
    """The computed length of some cycle is below zero."""


def shortest_paths(W: Any, *, directed: bool = True, return_predecessors: bool = False) -> Any:
    """Find the shortest path between every pair of vertices of a graph.

    Parameters
    ----------
    W : (n, n) array_like or SciPy sparse array
        ``W[i, j]`` is the weight of the edge from i to j, and may be negative. In a dense array only
        infinity means "no edge", and 0 is an edge. In a sparse one, the stored entries are the edges.
        In a bool one, True is an edge of weight 1 and False is none.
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
        If the exact sum of the weights around some cycle is less than zero. Rounding never causes it.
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
    if _looks_zero_filled(W):
        warn(
            "W has zeros off its diagonal and no inf, so every pair of vertices is joined and each 0 is an edge of "
            "length 0. If 0 means no edge, pass np.where(W == 0, np.inf, W) or a SciPy sparse array. If the zeros "
            "are edges, put inf on the diagonal to say so.",
            UserWarning,
        )
    edges = distances.copy() if return_predecessors else None
    with tracking((2 if return_predecessors else 1) * len(distances) ** 3):
        try:
            _find_distances(distances, rounds_up=False)
        except _NegativeDiagonal:
            _find_distances_or_cycle(W, directed, distances)
        routes = None if edges is None else predecessors(distances, edges)
    if W.dtype.type is np.float16:
        distances = distances.astype(np.float16)
    return distances if routes is None else (distances, routes)


def _looks_zero_filled(W: Any) -> bool:
    """Whether a dense matrix seems to mark its missing edges with 0, as SciPy's do."""
    if is_sparse(W) or W.dtype.kind == "b" or W.max(initial=0) == np.inf:
        return False
    is_zero = W == 0  # Counting in W itself would crash NumPy where its strides are gigabytes.
    return bool(is_zero.sum() > is_zero.trace())


def _stored_edges(W: Any) -> tuple[np.ndarray, np.ndarray]:
    """The flat positions of a sparse matrix's edges, and their weights with duplicates added up in float64."""
    stored = W.tocoo()
    weights = as_array(stored.data, "W")
    positions = np.ravel_multi_index((stored.row, stored.col), W.shape)
    is_padded = W.format == "dia" or (W.format == "bsr" and W.blocksize != (1, 1))
    if is_padded or weights.dtype.kind == "b":
        positions, weights = positions[weights != 0], weights[weights != 0]
    positions, edge = np.unique(positions, return_inverse=True)
    if weights.dtype.kind == "b":
        return positions, np.ones(len(positions))
    if weights.dtype.kind == "f" or weights.itemsize < 8:
        return positions, np.bincount(edge, weights)
    high, low = np.divmod(weights, 2**32)  # Each half of a 64-bit integer adds up exactly.
    return positions, np.bincount(edge, high) * 2.0**32 + np.bincount(edge, low)


def _read_edges(W: Any, directed: bool, edges: np.ndarray) -> None:
    """Fills `edges` with the weights, and with infinity where there is no edge."""
    if is_sparse(W):
        edges.fill(np.inf)
        np.put(edges, *_stored_edges(W))
    elif W.dtype.kind == "b":
        edges.fill(np.inf)
        np.copyto(edges, 1, where=W)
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


def _find_distances(D: np.ndarray, rounds_up: bool) -> None:
    """Replaces the lengths of edges by those of shortest paths."""
    np.fill_diagonal(D, np.minimum(D.diagonal(), 0))
    _close(D, BLOCKS, _min_plus(D.dtype, rounds_up))
    np.fill_diagonal(D, 0)  # Rounding on a cycle of weight zero may have left a little less.


def _find_distances_or_cycle(W: Any, directed: bool, distances: np.ndarray) -> None:
    """Starts again, since the cycle that seemed negative may owe that to rounding.

    This time every sum is rounded up. No computed length is then below the exact one, so a negative cycle is real.
    """
    wide = distances if distances.dtype == np.float64 else allocate(W.shape, np.float64, hint=_HINT)
    _read_edges(W, directed, wide)
    try:
        _find_distances(wide, rounds_up=True)
    except _NegativeDiagonal:
        from scipy.sparse.csgraph import NegativeCycleError

        raise NegativeCycleError("W has a cycle of negative weight, so some paths have no least length") from None
    distances[...] = wide


def _add_rounding_up(a: Any, b: Any) -> Any:
    """a + b in float64 if that is exact or too large, and otherwise one or two floats higher."""
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)  # Knuth's two-sum: a + b is exactly total + lost.
    return total + abs(total) * 2.0**-52 if lost > 0 else total


@cache
def _min_plus(dtype: np.dtype, rounds_up: bool) -> Algebra:
    return gkmm_algebra(dtype, dtype, op1=min, op2=_add_rounding_up if rounds_up else add, start_dtypes=(dtype,))


def _relax(D: np.ndarray, first: np.ndarray, second: np.ndarray, min_plus: Algebra) -> None:
    """D = min(D, first ⊗ second)."""
    run(Problem(min_plus, Operand((first,)), Operand((second.T,)), Store((D,)), (D,)))


def _close(D: np.ndarray, blocks: tuple[int, ...], min_plus: Algebra) -> None:
    """Shortens D until no detour does. No diagonal element is above 0."""
    n = len(D)
    if not blocks:
        return _close_by_squaring(D, min_plus)
    if n <= blocks[0]:
        return _close(D, blocks[1:], min_plus)
    count = math.ceil(n / blocks[0])
    for block in range(count):
        low, high = block * n // count, (block + 1) * n // count
        pivots = slice(low, high)
        # Paths between the pivots; then from them to everywhere; then from everywhere else through them.
        _close(D[pivots, pivots], blocks[1:], min_plus)
        for rows in (D[pivots], D[:low], D[high:]):
            _relax(rows, rows[:, pivots], D[pivots], min_plus)


def _close_by_squaring(D: np.ndarray, min_plus: Algebra) -> None:
    # A negative cycle shows on the diagonal of the block that holds its highest vertex.
    for _ in range(len(D).bit_length()):
        before = D.copy()
        _relax(D, before, before, min_plus)
        if D.diagonal().min() < 0:
            raise _NegativeDiagonal
        if np.array_equal(D, before):
            return

"""All-pairs shortest paths: the closure over min_plus, with its negative cycles and its routes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from operator import add
from typing import Any

import numpy as np

from hmlp.gate.arrays import is_sparse
from hmlp.gate.outputs import allocate, check_room
from hmlp.gkmx.progress import tracking
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.errors import warn
from hmlp.ops.graph import Algebra
from hmlp.reuse import reusing
from hmlp.semirings.edges import as_graph, check_weights, stored_edges
from hmlp.semirings.elimination import ImprovingCycle, close
from hmlp.semirings.routes import predecessors

_BAND = 256  # Rows that are compared with their columns at a time.
_HINT = "scipy.sparse.csgraph.dijkstra gives the distances from chosen sources only"


@reusing
def shortest_paths(W: Any, *, directed: bool = True, return_predecessors: bool = False) -> Any:
    """Find the shortest path between every pair of vertices of a graph.

    Parameters
    ----------
    W : (n, n) array_like or SciPy sparse array
        ``W[i, j]`` is the weight of the edge from i to j, and may be negative. In a dense array only
        infinity means "no edge", and 0 is an edge. In a sparse one, the stored entries are the edges.
        In a bool one, True is an edge of weight 1 and False is none. A CuPy array runs on its GPU.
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

    See Also
    --------
    closure : The same method for widest paths, minimax paths and reachability.

    Examples
    --------
    >>> import numpy as np
    >>> import hmlp
    >>> W = [[0, 1, 5], [np.inf, 0, 2], [np.inf, np.inf, 0]]
    >>> distances, predecessors = hmlp.shortest_paths(W, return_predecessors=True)
    >>> distances[0], predecessors[0]
    (array([0., 1., 3.]), array([-9999,     0,     1], dtype=int32))
    """
    W = as_graph(W, device=True)
    if W.dtype.kind == "c":
        raise TypeError("W is complex, but edge weights must be real")
    narrow = W.dtype.kind == "f" and W.dtype.itemsize <= 4
    distances = allocate(W.shape, np.float32 if narrow else np.float64, like=None if is_sparse(W) else W, hint=_HINT)
    if return_predecessors:  # They are int32, and finding them takes a copy of the edges.
        check_room(2 * distances.nbytes + 4 * distances.size, _HINT, like=distances)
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
        find_distances(distances, lambda wide: _read_edges(W, directed, wide))
        routes = None if edges is None else predecessors(distances, edges)
    if W.dtype.type is np.float16:
        distances = distances.astype(np.float16)
    return distances if routes is None else (distances, routes)


def _looks_zero_filled(W: Any) -> bool:
    """Whether a dense matrix seems to mark its missing edges with 0, as SciPy's do."""
    if is_sparse(W) or W.dtype.kind == "b" or not W.size or W.max() == np.inf:
        return False
    is_zero = W == 0  # Counting in W itself would crash NumPy where its strides are gigabytes.
    return bool(np.count_nonzero(is_zero) > is_zero.trace())


def _read_edges(W: Any, directed: bool, edges: np.ndarray) -> None:
    """Fills `edges` with the weights, and with infinity where there is no edge."""
    if is_sparse(W):
        positions, weights = stored_edges(W, keeps_integers=False)
        edges.fill(np.inf)
        np.put(edges, positions, np.where(weights, 1, np.inf) if W.dtype.kind == "b" else weights)
    elif W.dtype.kind == "b":
        edges.fill(np.inf)
        np.copyto(edges, 1, where=W)
    else:
        edges[...] = W
    check_weights(edges, np.inf, are_added=True)
    if not directed:
        for top in range(0, len(edges), _BAND):
            rows = slice(top, top + _BAND)
            edges[rows] = np.minimum(edges[rows], edges[:, rows].T)


def find_distances(D: np.ndarray, read_again: Callable[[np.ndarray], None] | None) -> None:
    """Replaces the lengths of edges by those of shortest paths.

    A cycle that seems negative may owe that to rounding. The work then starts again, from the edges that
    `read_again` writes into a float64 array, and every sum is rounded up. No computed length is then below the exact
    one, so a negative cycle is real. `read_again` is None where sums are exact.
    """
    try:
        return close(D, np.minimum, _min_plus(D.dtype, rounds_up=False), 0)
    except ImprovingCycle:
        if read_again is None:
            raise negative_cycle() from None
    read_again(wide := D if D.dtype == np.float64 else allocate(D.shape, np.float64, like=D, hint=_HINT))
    try:
        close(wide, np.minimum, _min_plus(wide.dtype, rounds_up=True), 0)
    except ImprovingCycle:
        raise negative_cycle() from None
    D[...] = wide


def negative_cycle() -> Exception:
    from scipy.sparse.csgraph import NegativeCycleError

    return NegativeCycleError("W has a cycle of negative weight, so some paths have no least length")


def _add_rounding_up(a: Any, b: Any) -> Any:
    """a + b in float64 if that is exact or too large, and otherwise one or two floats higher."""
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)  # Knuth's two-sum: a + b is exactly total + lost.
    return total + abs(total) * 2.0**-52 if lost > 0 else total


@cache
def _min_plus(dtype: np.dtype, rounds_up: bool) -> Algebra:
    return gkmm_algebra(dtype, dtype, op1=min, op2=_add_rounding_up if rounds_up else add, start_dtypes=(dtype,))

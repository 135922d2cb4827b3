"""closure: the best value over all paths between each pair of vertices."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from hmlp.gate.arrays import is_sparse, native
from hmlp.gate.outputs import allocate
from hmlp.gkmx.progress import tracking
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.graph import Algebra
from hmlp.ops.shortcuts import cheap_terms
from hmlp.reuse import reusing
from hmlp.semirings import tropical
from hmlp.semirings.edges import as_graph, check_weights, stored_edges
from hmlp.semirings.elimination import ImprovingCycle, close
from hmlp.semirings.named import SEMIRINGS, check_real
from hmlp.semirings.paths import find_distances, negative_cycle

_CLOSED = ("min_plus", "min_max", "max_min", "or_and")
_EXACT_IN_FLOAT64 = 2**53


@reusing
def closure(W: Any, semiring: str) -> np.ndarray:
    """Find the best value over all paths, the empty one included, between every pair of vertices of a graph.

    Parameters
    ----------
    W : (n, n) array_like or SciPy sparse array
        ``W[i, j]`` is the value of the edge from i to j. A dense array holds the semiring's identity where there is
        no edge: inf for "min_plus" and "min_max", -inf for "max_min" and False for "or_and". An integer dtype's
        maximum and minimum stand for those infinities. In a sparse array, the stored entries are the edges.
    semiring : {"min_plus", "min_max", "max_min", "or_and"}
        For shortest paths, minimax paths, widest paths and reachability.

    Returns
    -------
    (n, n) ndarray
        Of `W`'s dtype, or bool for "or_and". It holds the identity where there is no path. The diagonal has the empty
        path's value: 0, -inf, inf or True.

    Raises
    ------
    scipy.sparse.csgraph.NegativeCycleError
        For "min_plus", as in `shortest_paths`.
    ValueError
        If `W` is not square or holds NaN, or -inf for "min_plus".

    See Also
    --------
    shortest_paths : The "min_plus" closure in floats, with the routes and for undirected graphs.

    Examples
    --------
    >>> import numpy as np
    >>> import hmlp
    >>> capacity = [[-np.inf, 5, 2], [-np.inf, -np.inf, 3], [-np.inf, -np.inf, -np.inf]]
    >>> hmlp.closure(capacity, "max_min")[0]
    array([inf,  5.,  3.])
    """
    if not isinstance(semiring, str) or semiring not in _CLOSED:
        hint = "; for longest paths, negate W and use min_plus" if str(semiring) == "max_plus" else ""
        raise ValueError(f"semiring must be one that has a closure ({', '.join(_CLOSED)}), not {semiring!r}{hint}")
    W = as_graph(W)
    check_real(semiring, W=W.dtype)
    result = np.dtype(bool) if semiring == "or_and" else native(W.dtype)
    D = allocate(W.shape, np.float32 if result == np.float16 else result)
    if semiring == "min_plus" and result.kind == "b":
        raise TypeError("W is bool, but min_plus adds lengths; use or_and, or shortest_paths to count edges")
    with tracking(len(D) ** 3):
        _read(W, semiring, D)
        if semiring != "min_plus":
            _close_bottlenecks(D.view(np.uint8) if result.kind == "b" else D, semiring, result)
        elif result.kind == "f":
            find_distances(D, lambda edges: _read(W, semiring, edges))
        else:
            _find_whole_distances(D)
    return D.astype(result, copy=False)


def _read(W: Any, semiring: str, edges: np.ndarray) -> None:
    missing = False if semiring == "or_and" else tropical.identity(SEMIRINGS[semiring].ops[0], edges.dtype)
    if is_sparse(W):
        positions, weights = stored_edges(W, keeps_integers=True)
        edges.fill(missing)
        np.put(edges, positions, weights.astype(edges.dtype))
    else:
        edges[...] = W
    if edges.dtype.kind == "f":
        check_weights(edges, missing, are_added=semiring == "min_plus")


def _close_bottlenecks(D: np.ndarray, semiring: str, result: np.dtype) -> None:
    """A path is as good as its worst edge, so the empty path has the best value that there is."""
    op1, op2 = SEMIRINGS["max_min" if semiring == "or_and" else semiring].ops
    close(D, op1, _bottleneck(op1, op2, D.dtype), tropical.identity(op2, result))


@cache
def _bottleneck(op1: np.ufunc, op2: np.ufunc, dtype: np.dtype) -> Algebra:
    """There is no NaN, so the cheap steps are right."""
    term, _ = cheap_terms(op1.__name__, op2.__name__, dtype)
    return gkmm_algebra(dtype, dtype, op1=min if op1 is np.minimum else max, op2=term, start_dtypes=(dtype,))


def _find_whole_distances(D: np.ndarray) -> None:
    """For integers. Where float64 holds every sum exactly, it is several times quicker than adding with saturation."""
    infinity = tropical.identity(np.minimum, D.dtype)
    longest = max(int(D.max(initial=0, where=infinity != D)), -int(D.min(initial=0)))
    if 2 * len(D) * longest >= _EXACT_IN_FLOAT64:
        try:
            close(D, np.minimum, _saturating_min_plus(D.dtype), 0)
        except ImprovingCycle:
            raise negative_cycle() from None
        return
    distances = allocate(D.shape, np.float64)
    tropical.convert(np.minimum, np.add, D, distances)
    find_distances(distances, None)
    is_finite = distances < infinity
    D.fill(infinity)
    np.copyto(D, np.maximum(distances, np.iinfo(D.dtype).min, out=distances), "unsafe", where=is_finite)


@cache
def _saturating_min_plus(dtype: np.dtype) -> Algebra:
    return gkmm_algebra(dtype, dtype, op1=min, op2=tropical.term(np.minimum, np.add, dtype), start_dtypes=(dtype,))

"""Exact nearest neighbours."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hmlp.gate.arrays import Array, as_array, as_points, as_stored_points, is_host, native, same_device
from hmlp.gate.device import on_their_gpu
from hmlp.gate.outputs import allocate
from hmlp.neighbors.checks import dtype_name, like, refuse_nan
from hmlp.neighbors.index import Index
from hmlp.neighbors.selection import Search
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Op
from hmlp.ops.rewrite import reindexed
from hmlp.pairs.measure import ARRAY_PARAMETERS, goes_by_members, measure_for, with_boxsize
from hmlp.pairs.metric import Choice, FunctionMetric, Metric
from hmlp.pairs.operands import Points
from hmlp.pairs.points import point_batch, point_sets
from hmlp.pairs.results import HALF_LIMIT, rounded
from hmlp.problem.pairing import Pairing
from hmlp.problem.sinks import Within
from hmlp.programs.batches import Batch, is_batch
from hmlp.programs.reductions import with_worst
from hmlp.reuse import reusing
from hmlp.run import run
from hmlp.tape import is_recording, step

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SAMPLE = 512
_CHANCE_HITS = 4  # Among millions of points, each hit in the sample stands for gigabytes.
_PAIRS_THAT_SURELY_FIT = 1 << 26
_BYTES_PER_PAIR = 48  # The engine's pieces, and the array that is made of them.


@reusing
def knn(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    k: int = 1,
    metric: Choice = "euclidean",
    *,
    mask: Any = None,
    boxsize: Any = None,
    **params: Any,
) -> Any:
    """Find the k rows of Y nearest to each row of X, exactly.

    Parameters
    ----------
    X : array_like of shape (..., m, d), or a list of 2-D arrays
        The queries. CuPy arrays run on their GPU.
    Y : array_like of shape (..., n, d), or a list of 2-D arrays, optional
        The points to search. By default they are X, and each point is left out of its own list. Leading axes
        broadcast, and a list is a ragged batch that gives a list of (distances, indices).
    k : int, default 1
    metric, boxsize, **params
        As for `cdist`. With "inner_product", greater is nearer. Defaults for `V` and `VI` come from Y alone.
    mask : callable, optional
        ``mask(i, j)`` or ``mask(i, j, batch)``. A pair for which it is false does not exist.
        A query that has fewer than k points left gets index -1, at the worst distance, for the rest.

    Returns
    -------
    distances : ndarray of shape (..., m, k)
    indices : ndarray of shape (..., m, k), int64
        Ordered by distance and then by index, with a NaN distance last. A query's result does not depend on
        the other queries.

    See Also
    --------
    Neighbors : For many searches among the same points.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.knn([[0.0]], [[1.0], [-1.0], [3.0], [0.5]], k=3)
    (array([[0.5, 1. , 1. ]]), array([[3, 0, 1]]))
    """
    params = with_boxsize(params, boxsize)
    if is_batch(X, Y):
        with point_batch(X, Y) as batch:
            return _nearest_in_batch(batch, Y is None, k, metric, params, mask_op(mask))
    return _nearest(*_single_use(X, Y, metric, params), k, mask_op(mask))


@reusing
def radius_neighbors(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    *,
    radius: ArrayLike,
    metric: Choice = "euclidean",
    mask: Any = None,
    boxsize: Any = None,
    **params: Any,
) -> csr_array:
    """Find the rows of Y within a distance of each row of X, exactly.

    Parameters
    ----------
    X, Y, metric, mask, boxsize, **params
        As for `knn`, without batches.
    radius : float or array_like of shape (m,)
        The greatest distance to include, for all queries or for each. With "inner_product", the least value.

    Returns
    -------
    scipy.sparse.csr_array of shape (m, n)
        Stores the neighbours' distances, those of 0 too, in order of index within each row.

    Examples
    --------
    >>> import hmlp
    >>> graph = hmlp.radius_neighbors([[0.0]], [[1.0], [3.0], [0.0]], radius=1)
    >>> graph.indices.tolist(), graph.data.tolist()
    ([0, 2], [1.0, 0.0])
    """
    return _within(*_single_use(X, Y, metric, with_boxsize(params, boxsize)), radius, mask_op(mask))


class Neighbors:
    """Points that are checked and copied once, for many exact searches. `add` appends more, and `len` counts them.

    Float16, bfloat16 and 8-bit points stay as narrow as they are. It can be pickled, and several threads can use
    it at once.

    Parameters
    ----------
    Y : array_like of shape (n, d)
        A CuPy array stays on its GPU. Queries and further points must then be there too, and `radius` is refused.
    metric, boxsize, **params
        As for `knn`.

    Examples
    --------
    >>> import hmlp
    >>> index = hmlp.Neighbors([[0, 0], [3, 4], [6, 8]])
    >>> index.knn([[3, 3]], k=1)
    (array([[1.]]), array([[1]]))
    >>> index.radius([[0, 0]], 5).indices.tolist()
    [0, 1]
    >>> index.add([[9, 9]])
    >>> len(index), index.knn([[9, 8]])
    (4, (array([[1.]]), array([[3]])))
    """

    __module__ = "hmlp"  # Pickles name the class by its public path.

    def __init__(self, Y: ArrayLike, metric: Choice = "euclidean", *, boxsize: Any = None, **params: Any) -> None:
        self._build(Y, metric, with_boxsize(params, boxsize))

    @on_their_gpu
    def _build(self, Y: ArrayLike, metric: Choice, params: dict[str, Any], first: int | None = None) -> None:
        points = as_stored_points(Y, "Y")
        points = points.astype(native(points.dtype), order="C")
        copies = {
            name: as_array(value, name, device=not is_host(points) and name != "boxsize").copy()
            for name, value in params.items()
            if name in (*ARRAY_PARAMETERS, "boxsize") and value is not None
        }
        self._index = Index(points, metric, params | copies, refuse_nan(metric, "Y", points), first)

    def __reduce__(self) -> tuple[Any, ...]:
        # All else is derived again on loading. A pickle from before `add` existed lacks the last member.
        with nullcontext() if is_host(form := self._index.form) else form.device:
            points, first, _ = self._index.snapshot()
        return object.__new__, (type(self),), (points, self._index.metric, self._index.params, first)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._build(*state)

    def __repr__(self) -> str:
        form, metric = self._index.form, self._index.metric
        return f"<Neighbors: {len(self)} {dtype_name(form.dtype)} points of dimension {form.shape[1]}, {metric!r}>"

    def __len__(self) -> int:
        return self._index.count

    @on_their_gpu
    def add(self, Y: ArrayLike) -> None:
        """Append points, whose indices follow the old ones. On average it takes time for the new points alone.

        Searches then equal those of a new index of all the points, but that a default `V` or `VI` keeps its
        first estimate. A search that runs meanwhile sees all of the new points or none.

        Parameters
        ----------
        Y : array_like of shape (n, d)
            Of a dtype whose values the index's own holds exactly. After an error the index is as it was.
        """
        if len(points := like(self._index.form, Y, self._index.metric)):
            self._index.add(points)

    def knn(self, X: ArrayLike | None = None, k: int = 1, *, mask: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """As ``hmlp.knn(X, Y, k, mask=mask)``; without X, as ``hmlp.knn(Y, k=k)``."""
        return self._searched(_nearest, X, k, mask)

    def radius(self, X: ArrayLike | None, radius: ArrayLike, *, mask: Any = None) -> csr_array:
        """As ``hmlp.radius_neighbors(X, Y, radius=radius, mask=mask)``; with X None, among Y itself."""
        return self._searched(_within, X, radius, mask)

    @on_their_gpu
    def _searched(self, find: Callable[..., Any], X: ArrayLike | None, extent: Any, mask: Any) -> Any:
        index, x = self._index, None if X is None else self._queries(X)
        if not is_host(index.form):
            with index.form.device:
                return _among(find, index.search(x), index.metric, x, extent, mask)
        if isinstance(index.metric, str):
            return _REUSING[find](index.search(x), index.metric, x, extent, mask)
        return _among(find, index.search(x), index.metric, x, extent, mask)  # What it captures may have changed.

    def _queries(self, X: ArrayLike) -> np.ndarray:
        index = self._index
        x, width = as_points(X, "X", device=True), index.form.shape[1]
        same_device(**{"X": x, "the index": index.form})
        if x.shape[1] != width:
            raise ValueError(
                f"X must have the same number of coordinates as the index, {width}, but has shape {x.shape}"
            )
        return _as_bytes(x, index.form.dtype) if isinstance(index.metric, str) and not index.params else x


def _among(
    find: Callable[..., Any], search: Search, metric: Choice, X: np.ndarray | None, extent: Any, mask: Any
) -> Any:
    """Searches an index by `_nearest` or `_within`, whose `extent` is k or the radius."""
    if X is None:
        return find(search, search.Y, np.arange(len(search.Y), dtype=np.int64), extent, mask_op(mask))
    return find(search, search.measure.points(X, refuse_nan(metric, "X", X)), None, extent, mask_op(mask))


def _as_bytes(X: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Integer queries, such as a list gives, in the dtype of an index of bytes if they fit. No result changes."""
    if dtype.char in "bB" and X.dtype.kind in "iu" and X.itemsize > 1 and np.array_equal(X, narrow := X.astype(dtype)):
        return narrow
    return X


def _single_use(
    X: ArrayLike, Y: ArrayLike | None, metric: Choice, params: dict[str, Any]
) -> tuple[Search, Points, np.ndarray | None]:
    x, y = point_sets(X, Y, device=True)
    x_known, y_known = refuse_nan(metric, "X", x), None if y is x else refuse_nan(metric, "Y", y)
    measure = measure_for(metric, params, x, y, (y,))
    queries = measure.points(x, x_known)
    points = queries if y is x else measure.points(y, y_known)
    return Search(measure, points), queries, np.arange(len(x), dtype=np.int64) if Y is None else None


def checked_k(k: Any, points: int, among_itself: bool) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__") or np.ndim(k):
        raise TypeError(f"k must be an integer, not {type(k).__name__}")
    k, available = operator.index(k), max(0, points - among_itself)
    if k < 1:
        raise ValueError(f"k must be at least 1, but is {k}")
    if k > available:
        others = " other than the query itself" * among_itself
        raise ValueError(f"k is {k}, but the number of points{others} is only {available}")
    return k


def _nearest(
    search: Search, X: Points, skip: np.ndarray | None, k: int, mask: Op | None
) -> tuple[np.ndarray, np.ndarray]:
    k = checked_k(k, len(search.Y), skip is not None)
    ranking, dtype = search.ranking(X, mask=mask)
    found = search.nearest(X, k, skip, ranking)
    return as_distances(found.values, dtype, search.measure.formula.descending), found.indices


def _nearest_in_batch(
    batch: Batch, is_alone: bool, k: int, metric: Choice, params: dict[str, Any], mask: Op | None
) -> Any:
    """`is_alone` says that Y was not given."""
    k = checked_k(k, int(batch.n.min(initial=2**62)), is_alone)
    if batch.is_ragged and not batch.count:
        return []
    X, Y = batch.x.flat, batch.y.flat
    refuse_nan(metric, "X", X)
    if Y is not X:
        refuse_nan(metric, "Y", Y)
    is_function = callable(metric) and not isinstance(metric, Metric)
    if batch.count and (goes_by_members(metric, batch) or (is_function and batch.may_use_trees())):
        found = [
            _nearest(
                *_single_use(x, None if is_alone else y, metric, params), k, mask and reindexed(mask, {"batch": number})
            )
            for number, (x, y) in enumerate(batch.members())
        ]
        distances, indices = map(np.concatenate, zip(*found, strict=True))
    else:
        measure = measure_for(metric, params, X, Y, (Y[:0],))
        queries, points = measure.pair(X, Y)
        search = Search(measure, points)
        ranking, dtype = search.ranking(queries, batch, mask)
        nearest = search.nearest(queries, k, batch.own_columns() if is_alone else None, ranking, is_batch=True)
        distances = as_distances(nearest.values, dtype, measure.formula.descending)
        indices = batch.local(nearest.indices)
    return batch.zipped([batch.by_rows(distances), batch.by_rows(indices)])


def _within(search: Search, X: Points, skip: np.ndarray | None, radius: ArrayLike, mask: Op | None) -> csr_array:
    if not is_host(X.array):
        raise TypeError("a search by radius does not run on a GPU; use knn, or copy the points to the host")
    ranking, dtype = search.values(X, mask=mask)
    descending = search.measure.formula.descending
    limits = _limits(radius, len(X), ranking.algebra.dtypes[0], dtype, descending)
    _refuse_too_many(search, ranking, X, limits)
    if parts := search.parts(X, mask):
        from scipy.sparse import hstack

        return hstack([_within(part, X, None, radius, own_mask) for _, part, own_mask in parts], "csr")
    if is_recording():  # A step takes arrays, but no objects that hold them. Clouds never change a result.
        ranking = ranking._replace(clouds=None)
    return _graph(ranking, limits, skip, (len(X), len(search.Y)), dtype, descending)


_REUSING = {find: reusing(partial(_among, find), is_owned=True) for find in (_nearest, _within)}


@step
def _graph(
    ranking: Pairing, limits: np.ndarray, skip: Any, shape: tuple[int, int], dtype: np.dtype, descending: bool
) -> csr_array:
    from scipy.sparse import csr_array

    sink = Within(limits, [(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))], skip)
    run(ranking.problem(sink))
    graph = csr_array(sink.compressed or _coordinates(sink, shape), shape=shape)
    values = graph.data
    if dtype == np.float16:  # SciPy has no sparse float16, so float32 holds those values, and any beyond them.
        in_range = abs(values) <= HALF_LIMIT
        values[in_range], dtype = values[in_range].astype(dtype), np.dtype(np.float32)
    graph.data = as_distances(values, dtype, descending)
    return graph


def _coordinates(sink: Within, shape: tuple[int, int]) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    index = np.int32 if max(shape) < 2**31 else np.int64  # Much of SciPy and scikit-learn takes only int32.
    rows, columns, values = (
        np.concatenate(parts, dtype=kind, casting="same_kind")
        for parts, kind in zip(zip(*sink.found, strict=True), (index, index, sink.limits.dtype), strict=True)
    )
    sink.found.clear()
    return values, (rows, columns)


@step
def _limits(radius: ArrayLike, count: int, ranked: np.dtype, reported: np.dtype, descending: bool) -> np.ndarray:
    """Each query's limit on `ranked` values. It admits what NumPy's ``distance <= radius`` does of `reported` ones."""
    given = as_array(radius, "radius")
    if given.dtype.kind == "c" or np.isnan(given).any():
        raise ValueError("radius must be real, and not NaN")
    if given.shape not in ((), (count,)):
        raise ValueError(f"radius must be a number or have shape ({count},), but has shape {given.shape}")
    exact = given.astype(np.float64) * (-1 if descending else 1)

    def in_dtype(dtype: np.dtype) -> np.ndarray:
        nearest = exact.astype(dtype)
        if type(radius) in (int, float):  # NumPy rounds a Python number to the array's dtype.
            return nearest
        return np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest)

    with np.errstate(over="ignore", invalid="ignore"):
        limits = in_dtype(ranked)
        if reported == np.float16:
            limits = np.where(abs(exact) <= HALF_LIMIT, _greatest_rounding_to(in_dtype(reported), ranked), limits)
    return np.full(count, limits, ranked)


def _greatest_rounding_to(halves: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The greatest numbers of `dtype` that round to these float16 numbers."""
    following = np.minimum(np.nextafter(halves, np.inf).astype(dtype), 2**16)
    midpoints = (halves.astype(dtype) + following) / 2
    return np.where(midpoints.astype(np.float16) > halves, np.nextafter(midpoints, -np.inf), midpoints)


def _refuse_too_many(search: Search, ranking: Pairing, X: Points, limits: np.ndarray) -> None:
    """Estimates the result's size from a sample, before a search that could fill the memory."""
    total = len(X) * len(search.Y)
    # Only in a user's Metric do i and j do more than find the points.
    is_users = search.measure.dtype is None and not isinstance(search.measure.formula.ops, FunctionMetric)
    if total <= _PAIRS_THAT_SURELY_FIT or (is_users and ranking.algebra.finish.graph.inputs.keys() & {"i", "j"}):
        return
    # Rows drawn at random, as evenly spaced ones would meet themselves far too often when X is Y.
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(len(points), size=_SAMPLE) for points in (X, search.Y))
    sink = Within(limits[rows], [])
    mask = ranking.mask and reindexed(ranking.mask, {"i": rows, "j": columns})
    run(Search(search.measure, search.Y[columns]).values(X[rows], mask=mask)[0].problem(sink))
    pairs = max(0, sum(len(values) for _, _, values in sink.found) - _CHANCE_HITS) * total // _SAMPLE**2
    hint = f"about {pairs:,} pairs are within the radius; use a smaller one, or hmlp.knn"
    allocate((pairs, _BYTES_PER_PAIR // 8), np.float64, hint=hint)


def as_distances(values: Array, dtype: np.dtype, descending: bool) -> Array:
    """The metric's own values, from the floats by which the engine ordered them."""
    if descending:
        np.negative(values, out=values)
    if dtype.kind in "iu" and (np.isfinite(values) & (abs(values) >= 2**53)).any():
        raise OverflowError("metric gives integers of 2**53 or more, which cannot be ordered exactly; give floats")
    return rounded(with_worst(values, dtype), dtype)

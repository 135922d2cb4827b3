"""cdist, block by block, and knn, whose blocks' candidates are merged by a tree."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from hmlp._distances.matrices import _distances
from hmlp._distances.neighbors import _as_distances, _check_points, checked_k
from hmlp._distances.problems import algebra_of
from hmlp._distances.selection import Search
from hmlp._execute import dispatch
from hmlp._metric import Metric
from hmlp._rewrite import placed
from hmlp.distributed._arrays import read
from hmlp.distributed._layout import refuse_out
from hmlp.distributed._measure import Call
from hmlp.distributed._points import Blocks, checked, first_row
from hmlp.distributed._tasks import Members, Tasks
from hmlp.gkmx.problem import Store


def cdist(X: Any, Y: Any = None, metric: str | Metric = "euclidean", *, out: None = None, **params: Any) -> Any:
    """`hmlp.cdist` on Dask or NumPy arrays, as a lazy Dask array.

    Defaults that depend on the data, V and VI, are estimated from all the points. `out` is refused.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp.distributed import cdist
    >>> cdist(da.from_array([[0.0, 0.0], [3.0, 4.0]], chunks=1)).compute()
    array([[0., 5.],
           [5., 0.]])
    """
    refuse_out(out)
    X, Y = checked(X, Y)
    call = Call(metric, params, (X.dtype, Y.dtype), X.shape[1])
    measure = call.checked(len(X) + len(Y))
    algebra = algebra_of(metric, X.dtype, Y.dtype) if isinstance(metric, Metric) else None
    dtypes: Any = algebra.dtypes if algebra else (measure.dtype,)
    blocks, tasks = Blocks(X, Y, sum(dtype.itemsize for dtype in dtypes)), Tasks("cdist", partial(Call, *call))
    shared, results = call.shared(tasks, (blocks.X, blocks.Y)), {}
    for i, rows in enumerate(blocks.rows):
        for j, columns in enumerate(blocks.columns):
            keys = tasks.block(blocks.X, i, 0), tasks.block(blocks.Y, j, 0)
            results[i, j] = tasks.add(_tile, *keys, *shared, i=rows.start, j=columns.start)
    arrays = tasks.arrays(results, [blocks.X.chunks[0], blocks.Y.chunks[0]], dtypes)
    return arrays if algebra and algebra.is_tuple else arrays[0]


def knn(
    X: Any, Y: Any = None, k: int = 1, metric: str | Metric = "euclidean", **params: Any
) -> tuple[da.Array, da.Array]:
    """`hmlp.knn` on Dask or NumPy arrays, as lazy distances and lazy global indices.

    Compute the two together, with `dask.compute`, so that the search runs once.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp.distributed import knn
    >>> Y = da.from_array([[1], [-1], [1], [-1], [0]], chunks=2)
    >>> da.compute(*knn([[0]], Y, k=3))
    (array([[0., 1., 1.]]), array([[4, 0, 1]]))
    """
    among_itself = Y is None
    X, Y = checked(X, Y)
    k = checked_k(k, len(Y), among_itself)
    call = Call(metric, params, (X.dtype, Y.dtype), X.shape[1])
    measure = call.checked(len(Y))
    _check_points(metric, **{name: x for name, x in (("X", X), ("Y", Y)) if isinstance(x, np.ndarray)})
    queries, points = measure.pair(first_row(X), first_row(Y))
    algebra, dtype = Search(measure, points).algebra(queries)

    blocks, tasks = Blocks(X, Y), Tasks("knn", partial(Call, *call))
    shared, results = call.shared(tasks, (blocks.Y,)), {}
    count = k + among_itself  # A point is dropped from its own list at the end.
    search = partial(tasks.add, _candidates, count=count, rank_dtype=algebra.dtypes[0])
    for i, rows in enumerate(blocks.rows):
        parts = [
            search(tasks.block(blocks.X, i, 0), tasks.block(blocks.Y, j, 0), *shared, i=rows.start, j=span.start)
            for j, span in enumerate(blocks.columns)
        ]
        best = tasks.tree(_least, parts, count=count)
        results[i, 0] = tasks.add(_neighbours, best, k=k, own=rows if among_itself else None, dtype=dtype)
    distances, indices = tasks.arrays(results, [blocks.X.chunks[0], (k,)], [dtype, np.dtype(np.int64)])
    return distances, indices


def _tile(call: Call, x: Any, y: Any, estimate: Members | None, centre: Any, *, i: int, j: int) -> Members:
    x, y = map(read, (x, y), call.dtypes)
    measure, shape = call.measure(x, y, estimate, centre), (len(x), len(y))
    if not isinstance(call.metric, Metric):
        return (_distances(measure, x, y, shape, None),)
    algebra = algebra_of(call.metric, x.dtype, y.dtype)
    algebra = algebra._replace(finish=placed(algebra.finish, {"i": i, "j": j}))
    sink = Store(tuple(np.empty(shape, dtype) for dtype in algebra.dtypes))
    dispatch(measure.problem(algebra, *measure.pair(x, y), sink))
    return sink.out


def _candidates(
    call: Call, x: Any, y: Any, estimate: Members | None, centre: Any, *, i: int, j: int, count: int, rank_dtype: Any
) -> Members:
    """Each query's nearest points in one block, as ranks, which are less for the nearer, and indices."""
    x, y = map(read, (x, y), call.dtypes)
    for name, block, first in (("X", x, i), ("Y", y, j)):
        try:
            _check_points(call.metric, **{name: block})
        except ValueError:
            row = first + np.isnan(block).any(axis=1).argmax()
            raise ValueError(f"{name} has NaN in row {row}; drop or fill it, or use metric='nan_euclidean'") from None
    measure = call.measure(x, y, estimate, centre)
    queries, points = measure.pair(x, y)
    search = Search(measure, points)
    algebra, _ = search.algebra(queries)
    algebra = algebra._replace(finish=placed(algebra.finish, {"i": i, "j": j}))
    ranks, indices = search.nearest(queries, min(count, len(y)), None, algebra)[:2]
    if ranks.dtype != rank_dtype:  # An estimated parameter is float64, and rounding makes new ties.
        return _least(call, (ranks.astype(rank_dtype), indices + j), count=count)
    return ranks, indices + j


def _least(call: Call, *parts: Members, count: int) -> Members:
    ranks, indices = (np.concatenate(member, axis=1) for member in zip(*parts, strict=True))
    order = np.lexsort((indices, ranks))[:, :count]  # NaN sorts last.
    return np.take_along_axis(ranks, order, 1), np.take_along_axis(indices, order, 1)


def _neighbours(call: Call, best: Members, *, k: int, own: range | None, dtype: np.dtype) -> Members:
    ranks, indices = best
    if own is not None:
        order = np.argsort(indices == np.array(own)[:, None], axis=1, kind="stable")[:, :k]
        ranks, indices = np.take_along_axis(ranks, order, 1), np.take_along_axis(indices, order, 1)
    measure = call.checked(call.dimension + 1)
    search = Search(measure, measure.points(np.ones((1, call.dimension), call.dtypes[1])))
    return _as_distances(search, ranks.copy(), dtype), indices

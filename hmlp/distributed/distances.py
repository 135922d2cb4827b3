"""cdist, block by block, and knn, whose blocks' candidates are merged by a tree."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from hmlp.distances.matrices import matrix_of
from hmlp.distributed.layout import Blocks, checked, first_row, portable, refuse_out
from hmlp.distributed.measure import Call
from hmlp.distributed.shipped import mask_at
from hmlp.distributed.tasks import Members, Parcel, Tasks
from hmlp.neighbors.functions import as_distances, checked_k, refuse_nan
from hmlp.neighbors.selection import Search
from hmlp.ops.algebra import mask_op
from hmlp.pairs.measure import with_boxsize
from hmlp.pairs.metric import Choice
from hmlp.programs.parts import least_of


def cdist(
    X: Any, Y: Any = None, metric: Choice = "euclidean", *, out: None = None, boxsize: Any = None, **params: Any
) -> Any:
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
    among_itself = Y is None
    X, Y = checked(X, Y)
    sets = 1 if among_itself else 2  # How many of X and Y give the estimates of V and VI.
    if not (len(X) and len(Y)):  # An empty result needs none.
        sets = 0
    call = Call(*portable(metric, with_boxsize(params, boxsize), X, Y), (X.dtype, Y.dtype), X.shape[1])
    measure = call.checked(sum(map(len, (X, Y)[:sets])))
    algebra = None if isinstance(metric, str) else measure.pairing(*measure.pair(first_row(X), first_row(Y))).algebra
    dtypes: Any = algebra.dtypes if algebra else (measure.dtype,)
    blocks, tasks = Blocks(X, Y, sum(dtype.itemsize for dtype in dtypes)), Tasks("cdist", Parcel(call))
    shared, results = call.shared(tasks, (blocks.X, blocks.Y)[:sets]), {}
    for i, rows in enumerate(blocks.rows):
        for j, columns in enumerate(blocks.columns):
            keys = tasks.block(blocks.X, i, 0), tasks.block(blocks.Y, j, 0)
            results[i, j] = tasks.add(_tile, *keys, shared, i=rows.start, j=columns.start)
    arrays = tasks.arrays(results, [blocks.X.chunks[0], blocks.Y.chunks[0]], dtypes)
    return arrays if algebra and algebra.is_tuple else arrays[0]


def knn(
    X: Any,
    Y: Any = None,
    k: int = 1,
    metric: Choice = "euclidean",
    *,
    mask: Any = None,
    boxsize: Any = None,
    **params: Any,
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
    call = Call(
        *portable(metric, with_boxsize(params, boxsize), X, Y), (X.dtype, Y.dtype), X.shape[1], mask=mask_op(mask)
    )
    measure = call.checked(len(Y))
    for name, source in (("X", X), ("Y", Y)):
        if isinstance(source, np.ndarray):
            refuse_nan(metric, name, source)
    queries, points = measure.pair(first_row(X), first_row(Y))
    ranking, dtype = Search(measure, points).ranking(queries)

    blocks, tasks = Blocks(X, Y), Tasks("knn", Parcel(call))
    shared, results = call.shared(tasks, (blocks.Y,)), {}
    count = k + among_itself  # A point is dropped from its own list at the end.
    search = partial(tasks.add, _candidates, count=count, rank_dtype=ranking.algebra.dtypes[0])
    finish = partial(tasks.add, _neighbours, k=k, dtype=dtype, descending=measure.formula.descending)
    for i, rows in enumerate(blocks.rows):
        parts = [
            search(tasks.block(blocks.X, i, 0), tasks.block(blocks.Y, j, 0), shared, i=rows.start, j=span.start)
            for j, span in enumerate(blocks.columns)
        ]
        best = tasks.tree(least, parts, count=count)
        results[i, 0] = finish(best, skip=rows if among_itself else None)
    distances, indices = tasks.arrays(results, [blocks.X.chunks[0], (k,)], [dtype, np.dtype(np.int64)])
    return distances, indices


@np.errstate(over="warn")  # Of a float16 result.
def _tile(call: Call, x: Any, y: Any, shared: Call | None, *, i: int, j: int) -> Members:
    distances = matrix_of((shared or call).measure(x, y, i, j), x, y, (len(x), len(y)))
    return distances if isinstance(distances, tuple) else (distances,)


def _candidates(
    call: Call, x: Any, y: Any, shared: Call | None, *, i: int, j: int, count: int, rank_dtype: Any
) -> Members:
    """Each query's nearest points in one block, as ranks, which are less for the nearer, and indices."""
    refuse_nan(call.metric, "X", x, i)
    refuse_nan(call.metric, "Y", y, j)
    measure = (shared or call).measure(x, y, i, j)
    queries, points = measure.pair(x, y)
    search = Search(measure, points)
    ranking, _ = search.ranking(queries, mask=mask_at(call.mask, i, j))
    ranks, indices = search.nearest(queries, min(count, len(y)), None, ranking).outputs
    # An estimated parameter makes the ranks float64. Rounding them makes new ties, which are put in order again.
    return least(call, (ranks.astype(rank_dtype, copy=False), np.where(indices < 0, -1, indices + j)), count=count)


def least(call: Any, *parts: Members, count: int) -> Members:
    """Merges candidates, given as ranks and global indices."""
    return least_of(parts, count)


@np.errstate(over="warn")
def _neighbours(call: Call, best: Members, *, k: int, skip: range | None, dtype: np.dtype, descending: bool) -> Members:
    ranks, indices = best
    if skip is not None:
        order = np.argsort(indices == np.array(skip)[:, None], axis=1, kind="stable")[:, :k]
        ranks, indices = np.take_along_axis(ranks, order, 1), np.take_along_axis(indices, order, 1)
    return as_distances(ranks.copy(), dtype, descending), indices

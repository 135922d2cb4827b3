"""The distance between every pair of points."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hmlp.distances import repair
from hmlp.gate.arrays import Array, native
from hmlp.gate.outputs import check_out
from hmlp.pairs.measure import Measure, measure_for
from hmlp.pairs.metric import Metric
from hmlp.pairs.points import point_sets
from hmlp.pairs.results import destination, store
from hmlp.problem.problem import Problem

_HINT = "hmlp.knn, hmlp.radius_neighbors and hmlp.gkrm use every distance without storing them all"


def cdist(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    metric: str | Metric = "euclidean",
    *,
    out: Any = None,
    **params: Any,
) -> Any:
    """Compute the distance from each row of X to each row of Y.

    Parameters
    ----------
    X : array_like of shape (m, d)
    Y : array_like of shape (n, d), default X
        CuPy arrays run on their GPU.
    metric : str or Metric, default "euclidean"
        Any name that `scipy.spatial.distance.cdist` takes, or "manhattan", "l1", "l2", "nan_euclidean",
        "haversine" or "inner_product".
    out : ndarray of shape (m, n), optional
        Receives the result. If it is of a wider float dtype, a named metric is computed in that.
    **params
        The metric's parameters, as in SciPy: `w`, `p`, `V`, `VI`. With ``packed=True``, "hamming" and
        "jaccard" read each unsigned integer as a word of bits.

    Returns
    -------
    ndarray of shape (m, n)
        In NumPy's common dtype of the points and weights, with integer and bool points counting as float64.

    See Also
    --------
    pdist : Each pair of one set, once.
    knn, radius_neighbors : The least distances, without the matrix.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.cdist([[0, 0], [3, 0]], [[3, 4]])
    array([[5.],
           [4.]])
    >>> hmlp.cdist([[0, 0], [3, 0]], [[3, 4]], "cityblock", w=[2, 1])
    array([[10.],
           [ 4.]])
    """
    x, y = point_sets(X, Y, device=True)
    shape = len(x), len(y)
    return matrix_of(_measure(metric, params, (x,) if Y is None else (x, y), shape, out), x, y, shape, out)


def pdist(X: ArrayLike, metric: str | Metric = "euclidean", *, out: Any = None, **params: Any) -> Any:
    """Compute the distance between each two rows of X, in SciPy's condensed form.

    Parameters
    ----------
    X : array_like of shape (m, d)
    metric, out, **params
        As for `cdist`.

    Returns
    -------
    ndarray of shape (m * (m - 1) // 2,)
        The distances of the pairs (0, 1), (0, 2), ..., (1, 2), ..., as `scipy.cluster.hierarchy.linkage`
        and `scipy.spatial.distance.squareform` take them.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.pdist([[0, 0], [3, 0], [3, 4]])
    array([3., 5., 4.])
    """
    x, _ = point_sets(X, None)
    shape = (len(x) * (len(x) - 1) // 2,)
    return matrix_of(_measure(metric, params, (x,), shape, out), x, x, shape, out)


def _measure(metric: str | Metric, params: dict[str, Any], sets: tuple[Array, ...], shape: tuple, out: Any) -> Measure:
    """`sets` holds X, and Y if that was given."""
    population = sets if all(shape) else (sets[-1][:0],)  # An empty result needs no estimates.
    at_least = None
    if out is not None and isinstance(metric, str):
        dtype = check_out(out, shape, None).dtype
        at_least = np.finfo(dtype).dtype if dtype.kind in "fc" else None
    return measure_for(metric, params, sets[0], sets[-1], population, at_least)


def matrix_of(measure: Measure, X: Array, Y: Array, shape: tuple[int, ...], out: Any = None, hint: str = _HINT) -> Any:
    """The measure of every pair or, if `shape` is 1-D, of those with j > i."""
    # A result that is too large is refused before any pass over the points. A user's metric makes no such pass.
    points = measure.pair(X, Y) if measure.dtype is None else None
    traced = measure.algebra(*points) if points else None
    dtypes: Any = traced.dtypes if traced else (measure.dtype,)
    is_tuple = traced is not None and traced.is_tuple
    sink, result = destination(out, shape, dtypes, is_tuple, X, hint)
    a, b = points or measure.pair(X, Y)
    stored = tuple([native(array.dtype) for array in sink.out])

    def direct() -> Problem:
        if traced and stored == dtypes:
            return measure.problem(traced, a, b, sink)
        return measure.problem(measure.algebra(a, b, stored if is_tuple else stored[0]), a, b, sink)

    store(sink, direct, lambda: repair.store_by_products(measure, a, b, sink))
    return result

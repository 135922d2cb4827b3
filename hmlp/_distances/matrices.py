"""The distance between every pair of points."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from hmlp._distances import repair
from hmlp._distances.measure import Measure
from hmlp._distances.problems import algebra_of
from hmlp._execute import execute
from hmlp._metric import Metric
from hmlp._operands import Array, allocate, check_out, same_device
from hmlp._points import point_sets
from hmlp.gkmx.problem import Store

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
        Receives the result, and must have its dtype.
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
    return _distances(Measure(metric, params, x, y, (x, y)), x, y, (len(x), len(y)), out)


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
    return _distances(Measure(metric, params, x, x, (x,)), x, x, (len(x) * (len(x) - 1) // 2,), out)


def _distances(measure: Measure, X: Array, Y: Array, shape: tuple[int, ...], out: Any) -> Any:
    if measure.dtype is None:
        algebra = algebra_of(measure.formula.ops, X.dtype, Y.dtype)
        dtypes, is_tuple = algebra.dtypes, algebra.is_tuple
    else:
        dtypes, is_tuple = (measure.dtype,), False
    if out is None:
        results = tuple(allocate(shape, dtype, like=X, hint=_HINT) for dtype in dtypes)
    elif is_tuple and not (isinstance(out, tuple) and len(out) == len(dtypes)):
        raise TypeError(f"out must be a tuple of {len(dtypes)} arrays, because the metric gives a tuple")
    else:
        given = out if is_tuple else (out,)
        results = tuple(check_out(each, shape, dtype) for each, dtype in zip(given, dtypes, strict=True))
        for result in results:
            same_device(X=X, out=result)

    a, b = measure.pair(X, Y)
    sink = Store(results, condensed=len(shape) == 1)
    if measure.dtype is None:
        execute(measure.problem(algebra, a, b, sink))
    elif not repair.store_by_products(measure, a, b, sink):
        execute(measure.problem(measure.algebra(a, b), a, b, sink))
    return out if out is not None else results if is_tuple else results[0]

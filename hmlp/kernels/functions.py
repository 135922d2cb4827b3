"""The public functions of kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.distances.matrices import matrix_of
from hmlp.gate.arrays import Array, native
from hmlp.kernels.registry import describe, per_row
from hmlp.kernels.sums import log_sums, means, sums
from hmlp.pairs.measure import users_measure
from hmlp.pairs.metric import Metric
from hmlp.pairs.points import point_sets, result_dtype
from hmlp.pairs.results import destination, rounded, store

_HINT = "kernel_sum and KernelOperator multiply by the matrix without forming it"


def kernel_matrix(X: Any, Y: Any = None, kernel: str | Metric = "rbf", *, out: Any = None, **params: Any) -> Array:
    """The kernel's value for every pair of points.

    Parameters
    ----------
    X : (m, d) array_like
        Points, one in each row. CuPy arrays are computed on their device.
    Y : (n, d) array_like, optional
        Defaults to `X`.
    kernel : str or Metric, default "rbf"
        One of scikit-learn's "rbf", "laplacian", "linear", "polynomial" (or "poly"), "sigmoid", "cosine",
        "chi2" and "additive_chi2"; one of "exponential", "matern", "epanechnikov", "quartic",
        "multiquadric" and "coulomb"; or your own.
    out : (m, n) array, optional
        Receives the result. If it is of a wider float dtype, a named kernel is computed in that.
    **params
        The kernel's `gamma`, `degree`, `coef0` or `nu`. In a radial kernel `gamma` may have one value for
        each row of `Y`.

    Returns
    -------
    (m, n) array
        In the points' dtype; float64 for integer and bool points. A `Metric` gives its own dtype.

    See Also
    --------
    kernel_sum, KernelOperator : Multiply by this matrix without forming it.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.kernel_matrix([[0.0], [1.0]], [[0.0], [0.5], [2.0]], "epanechnikov")
    array([[1.  , 0.75, 0.  ],
           [0.  , 0.75, 0.  ]])
    """
    X, Y = point_sets(X, Y, device=True)
    shape = len(X), len(Y)
    if not isinstance(kernel, str):
        return matrix_of(users_measure(kernel, params, X, Y, "kernel"), X, Y, shape, out, _HINT)
    # The result comes first, so that one which is too large is refused before any pass over the points.
    sink, result = destination(out, shape, (result_dtype(X, Y),), False, X, _HINT)
    described, _ = describe(X, Y, kernel, params, *sink.out)
    store(sink, lambda: described.problem(described.value(), sink, dtype=native(sink.out[0].dtype)))
    return result


def kernel_sum(
    X: Any,
    Y: Any = None,
    weights: Any = None,
    kernel: str | Metric = "rbf",
    *,
    log_weights: Any = None,
    normalize: bool = False,
    exclude_self: bool = False,
    **params: Any,
) -> Array:
    """The product of the kernel matrix with `weights`, without forming the matrix.

    Row i of the result is the sum over j of ``K(X[i], Y[j]) * exp(log_weights[j]) * weights[j]``.

    Parameters
    ----------
    X : (m, d) array_like
        The points at which the sums are taken. CuPy arrays are computed on their device.
    Y : (n, d) array_like, optional
        The points that are summed over. Defaults to `X`.
    weights : (n,) or (n, r) array_like, optional
        Real or complex. Defaults to ones. All columns share one evaluation of the kernel.
    kernel : str or Metric, default "rbf"
        As for `kernel_matrix`.
    log_weights : (n,) array_like, optional
        Added to the kernel's exponent, so that a huge weight on a far point does not overflow.
        ``-inf`` leaves a point out.
    normalize : bool, default False
        Divides each row by its sum without `weights`, which gives a weighted mean. That holds however far
        the points are; only a row whose kernel values are all truly 0 gives NaN.
    exclude_self : bool, default False
        Leaves out the term with j = i. Needs m = n.
    **params
        As for `kernel_matrix`.

    Returns
    -------
    (m,) or (m, r) array
        In NumPy's result type for the points, `weights` and `log_weights`.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.kernel_sum([[0.0], [1.0], [3.0]], weights=[6, 12, 18], kernel="coulomb")
    array([18., 15.,  8.])

    A weighted mean, at a point so far away that every kernel value underflows:

    >>> hmlp.kernel_sum([[1000.0]], [[0.0], [1.0]], [5.0, 7.0], normalize=True)
    array([7.])
    """
    X, Y = point_sets(X, Y, device=True)
    weights, log_weights = checked_weights(X, Y, weights, log_weights, exclude_self)
    rescaled = normalize or log_weights is not None
    described, dtype = describe(X, Y, kernel, params, weights, log_weights, rescaled=rescaled)
    if exclude_self:
        described = described.without_diagonal(0)
    several = weights is not None and weights.ndim == 2
    columns = weights if several or weights is None else weights[:, None]
    totals = (means if normalize else sums)(described, columns, log_weights)
    return rounded(totals if several else totals[:, 0], dtype)


def kernel_logsumexp(
    X: Any, Y: Any = None, log_weights: Any = None, kernel: str | Metric = "rbf", **params: Any
) -> np.ndarray:
    """The logarithm of `kernel_sum`, which does not underflow however far the points are.

    Entry i of the result is the log of the sum over j of ``K(X[i], Y[j]) * exp(log_weights[j])``.

    Parameters
    ----------
    X : (m, d) array_like
        The points at which the sums are taken.
    Y : (n, d) array_like, optional
        The points that are summed over. Defaults to `X`.
    log_weights : (n,) array_like, optional
        Defaults to zeros. ``-inf`` leaves a point out.
    kernel : str or Metric, default "rbf"
        As for `kernel_matrix`. A `Metric` gives the kernel's value, not its logarithm.
    **params
        As for `kernel_matrix`.

    Returns
    -------
    (m,) ndarray
        In NumPy's result type for the points and `log_weights`. ``-inf`` where the sum is truly 0, and NaN
        where it is negative.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.kernel_logsumexp([[0.0], [1000.0]], [[0.0], [100.0]], gamma=1)
    array([      0., -810000.])
    """
    X, Y = point_sets(X, Y)
    _, log_weights = checked_weights(X, Y, None, log_weights)
    described, dtype = describe(X, Y, kernel, params, log_weights, rescaled=True)
    if dtype.kind == "c":
        raise TypeError("kernel is a Metric with complex values, but kernel_logsumexp needs real ones")
    return rounded(log_sums(described, log_weights), dtype)


def checked_weights(X: Array, Y: Array, weights: Any, log_weights: Any, exclude_self: bool = False) -> tuple[Any, Any]:
    """Checks these arguments of `kernel_sum`, and gives both kinds of weights as arrays or None."""
    if exclude_self and len(X) != len(Y):
        raise ValueError(f"exclude_self pairs row i of X with row i of Y, but X has {len(X)} rows and Y has {len(Y)}")
    if weights is not None:
        weights = per_row(weights, "weights", Y, columns=True)
    return weights, None if log_weights is None else per_row(log_weights, "log_weights", Y)

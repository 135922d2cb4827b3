"""The public functions of kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hmlp.distances.matrices import matrices_of, matrix_of
from hmlp.gate.arrays import Array, native
from hmlp.kernels.approximate import NO_RTOL, split_rtol
from hmlp.kernels.listed import listed_sums
from hmlp.kernels.registry import describe
from hmlp.kernels.routes import Call, row_logarithms, row_sums
from hmlp.kernels.terms import Kernel
from hmlp.kernels.weights import checked_weights
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Op
from hmlp.pairs.measure import users_measure, with_boxsize
from hmlp.pairs.metric import Choice
from hmlp.pairs.points import point_batch, point_sets, result_dtype
from hmlp.pairs.results import BatchDestination, destination, rounded, store
from hmlp.problem.sinks import Store
from hmlp.programs.batches import Batch, is_batch
from hmlp.programs.listed import refuse_batch
from hmlp.reuse import reusing

_HINT = "kernel_sum and KernelOperator multiply by the matrix without forming it"


@reusing
def kernel_matrix(
    X: Any, Y: Any = None, kernel: Choice = "rbf", *, out: Any = None, boxsize: Any = None, **params: Any
) -> Array:
    """The kernel's value for every pair of points.

    Parameters
    ----------
    X : (..., m, d) array_like, or a list of 2-D arrays
        Points, one in each row. CuPy arrays are computed on their device.
    Y : (..., n, d) array_like, or a list of 2-D arrays, optional
        Defaults to `X`. Leading axes broadcast, and a list is a ragged batch that gives a list.
    kernel : str, callable or Metric, default "rbf"
        One of scikit-learn's "rbf", "laplacian", "linear", "polynomial" (or "poly"), "sigmoid", "cosine",
        "chi2" and "additive_chi2"; one of "exponential", "matern", "epanechnikov", "quartic",
        "multiquadric" and "coulomb"; or your own, as a function ``f(x, y)`` of two points or a `Metric`.
    out : (..., m, n) array, optional
        Receives the result. If it is of a wider float dtype, a named kernel is computed in that.
    boxsize : float or array_like of shape (d,), optional
        The period of all coordinates, or of each, with inf for none. y stands for its image nearest to x.
        A named kernel must be a function of x - y.
    **params
        The kernel's `gamma`, `degree`, `coef0` or `nu`. In a radial kernel `gamma` may have one value for
        each row of `Y`. A function gets them as keywords.

    Returns
    -------
    (..., m, n) array
        In the points' dtype; float64 for integer and bool points. Your own kernel gives its own dtype.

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
    params = with_boxsize(params, boxsize)
    if is_batch(X, Y):
        with point_batch(X, Y, distinct=True) as batch:
            return _matrices(batch, kernel, params, out)
    X, Y = point_sets(X, Y, device=True)
    shape = len(X), len(Y)
    if not isinstance(kernel, str):
        return matrix_of(users_measure(kernel, params, X, Y, "kernel"), X, Y, shape, out, _HINT)
    # The result comes first, so that one which is too large is refused before any pass over the points.
    sink, result = destination(out, shape, (result_dtype(X, Y),), False, X, _HINT)
    _fill(sink, describe(X, Y, kernel, params, *sink.out)[0])
    return result


def _matrices(batch: Batch, kernel: Choice, params: dict[str, Any], out: Any) -> Any:
    if batch.is_ragged and not batch.count:
        return []
    X, Y = batch.x.flat, batch.y.flat
    if not isinstance(kernel, str):
        return matrices_of(users_measure(kernel, params, X, Y, "kernel"), batch, False, out, _HINT)
    place = BatchDestination(out, batch, False, (result_dtype(X, Y),), False, _HINT)
    _fill(place.sink, describe(X, Y, kernel, params, *place.sink.out, batch=batch)[0])
    return place.result()


def _fill(sink: Store, kernel: Kernel) -> None:
    store(sink, lambda: kernel.problem(kernel.value(), sink, dtype=native(sink.out[0].dtype)))


@reusing
def kernel_sum(
    X: Any,
    Y: Any = None,
    weights: Any = None,
    kernel: Choice = "rbf",
    *,
    log_weights: Any = None,
    normalize: bool = False,
    exclude_self: bool = False,
    mask: Any = None,
    blocks: Any = None,
    boxsize: Any = None,
    rtol: float = NO_RTOL,
    **params: Any,
) -> Array:
    """The product of the kernel matrix with `weights`, without forming the matrix.

    Row i of the result is the sum over j of ``K(X[i], Y[j]) * exp(log_weights[j]) * weights[j]``.

    Parameters
    ----------
    X : (..., m, d) array_like, or a list of 2-D arrays
        The points at which the sums are taken. CuPy arrays are computed on their device.
    Y : (..., n, d) array_like, or a list of 2-D arrays, optional
        The points that are summed over. Defaults to `X`. Batches are as for `kernel_matrix`, and what belongs to
        the rows of Y then has its batch axes, or is a list.
    weights : (..., n) or (..., n, r) array_like, optional
        Real or complex. Defaults to ones. All columns share one evaluation of the kernel.
    kernel : str, callable or Metric, default "rbf"
        As for `kernel_matrix`.
    log_weights : (..., n) array_like, optional
        Added to the kernel's exponent, so that a huge weight on a far point does not overflow.
        ``-inf`` leaves a point out.
    normalize : bool, default False
        Divides each row by its sum without `weights`, which gives a weighted mean. That holds however far
        the points are; only a row whose kernel values are all truly 0 gives NaN.
    exclude_self : bool, default False
        Leaves out the term with j = i. Needs m = n.
    mask : callable, optional
        ``mask(i, j)`` or ``mask(i, j, batch)``. A pair for which it is false does not exist.
    blocks : sequence of (rows, columns), optional
        Each is a slice or an integer array. Only those pairs exist, and one that is listed twice counts twice.
    rtol : float, default 0
        Each row may be off by this much, times the sum of its terms' magnitudes. In up to three dimensions that
        brings a large sum down to linear time. 0 gives the exact sum. A `kernel` function that takes a keyword
        `rtol` gets it instead.
    boxsize, **params
        As for `kernel_matrix`.

    Returns
    -------
    (..., m) or (..., m, r) array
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
    rtol, params = split_rtol(rtol, kernel, with_boxsize(params, boxsize))

    def of(X: Array, Y: Array, batch: Batch | None, mask: Op | None) -> Array:
        factors, logs = checked_weights(X, Y, weights, log_weights, exclude_self, batch)
        several = factors is not None and factors.ndim == 2
        columns = factors if several or factors is None else factors[:, None]
        if blocks is not None:
            totals, dtype = listed_sums(
                X, Y, blocks, kernel, params, columns, logs, mask, normalize=normalize, exclude_self=exclude_self
            )
        else:
            call = Call(X, Y, batch, mask, kernel, params, rtol)
            totals, dtype = row_sums(call, columns, logs, normalize, exclude_self)
        return rounded(totals if several else totals[:, 0], dtype)

    if blocks is not None:
        refuse_batch(X, Y)
    return _for_each_row(of, X, Y, mask_op(mask))


@reusing
def kernel_logsumexp(
    X: Any,
    Y: Any = None,
    log_weights: Any = None,
    kernel: Choice = "rbf",
    *,
    mask: Any = None,
    boxsize: Any = None,
    rtol: float = NO_RTOL,
    **params: Any,
) -> Any:
    """The logarithm of `kernel_sum`, which does not underflow however far the points are.

    Entry i of the result is the log of the sum over j of ``K(X[i], Y[j]) * exp(log_weights[j])``.

    Parameters
    ----------
    X : (..., m, d) array_like, or a list of 2-D arrays
        The points at which the sums are taken.
    Y : (..., n, d) array_like, or a list of 2-D arrays, optional
        The points that are summed over. Defaults to `X`. Batches are as for `kernel_matrix`, and what belongs to
        the rows of Y then has its batch axes, or is a list.
    log_weights : (..., n) array_like, optional
        Defaults to zeros. ``-inf`` leaves a point out.
    kernel : str, callable or Metric, default "rbf"
        As for `kernel_matrix`. Your own kernel gives its value, not its logarithm.
    mask : callable, optional
        As for `kernel_sum`.
    rtol : float, default 0
        As for `kernel_sum`. If no term is negative, each result is then off by at most this much.
    boxsize, **params
        As for `kernel_matrix`.

    Returns
    -------
    (..., m) ndarray
        In NumPy's result type for the points and `log_weights`. ``-inf`` where the sum is truly 0, and NaN
        where it is negative.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.kernel_logsumexp([[0.0], [1000.0]], [[0.0], [100.0]], gamma=1)
    array([      0., -810000.])
    """
    rtol, params = split_rtol(rtol, kernel, with_boxsize(params, boxsize))

    def of(X: Array, Y: Array, batch: Batch | None, mask: Op | None) -> Array:
        _, logs = checked_weights(X, Y, None, log_weights, batch=batch)
        return rounded(*row_logarithms(Call(X, Y, batch, mask, kernel, params, rtol), logs))

    return _for_each_row(of, X, Y, mask_op(mask))


def _for_each_row(compute: Callable[..., Array], X: Any, Y: Any, mask: Op | None) -> Any:
    """The result of `compute`, which gets two checked point sets, or a batch's flat points, and its mask."""
    if not is_batch(X, Y):
        return compute(*point_sets(X, Y, device=True), None, mask)
    with point_batch(X, Y, distinct=True) as batch:
        if batch.is_ragged and not batch.count:
            return []
        return batch.by_rows(compute(batch.x.flat, batch.y.flat, batch, mask and batch.bound(mask)))

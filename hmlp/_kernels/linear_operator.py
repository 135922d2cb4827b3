"""A kernel matrix as a SciPy linear operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from hmlp._kernels.registry import describe
from hmlp._kernels.sums import sums
from hmlp._metric import Metric
from hmlp._operands import as_array
from hmlp._points import point_sets


class KernelOperator(LinearOperator):
    """``K + shift * I`` as a `scipy.sparse.linalg.LinearOperator` that never forms the kernel matrix K.

    Each product is one `kernel_sum`, however many columns it has. The points are not copied.

    Parameters
    ----------
    X : (m, d) array_like
        The points of the rows.
    Y : (n, d) array_like, optional
        The points of the columns. Defaults to `X`.
    kernel : str or Metric, default "rbf"
        As for `kernel_matrix`.
    shift : scalar, default 0
        Added to the diagonal. Any other value than 0 needs m = n.
    **params
        As for `kernel_matrix`.

    Examples
    --------
    >>> import hmlp
    >>> from scipy.sparse.linalg import cg
    >>> K = hmlp.KernelOperator([[0.0], [0.5]], kernel="epanechnikov", shift=0.25)
    >>> K @ [1.0, 2.0]
    array([2.75, 3.25])
    >>> cg(K, [2.75, 3.25])[0].round(6)
    array([1., 2.])
    """

    __module__ = "hmlp"  # Pickles name the class by its public path.

    def __init__(self, X: Any, Y: Any = None, kernel: str | Metric = "rbf", *, shift: Any = 0, **params: Any) -> None:
        X, Y = point_sets(X, Y)
        described, dtype = describe(X, Y, kernel, params)
        shift = as_array(shift, "shift")
        if shift.ndim:
            raise ValueError(f"shift must be one number, but has shape {shift.shape}")
        if shift and len(X) != len(Y):
            raise ValueError(f"shift needs a square matrix, but X has {len(X)} rows and Y has {len(Y)}")
        self._X, self._Y, self._kernel, self._params, self._shift = X, Y, kernel, params, shift.item()
        super().__init__(np.result_type(dtype, self._shift), described.shape)

    def _matmat(self, columns: Any) -> np.ndarray:
        return self._product(as_array(columns, "the right-hand side"), transposed=False)

    def _rmatmat(self, columns: Any) -> np.ndarray:
        return self._product(as_array(columns, "the right-hand side").conj(), transposed=True).conj()

    def _matvec(self, column: Any) -> np.ndarray:
        return self._matmat(column.reshape(-1, 1))

    def _rmatvec(self, column: Any) -> np.ndarray:
        return self._rmatmat(column.reshape(-1, 1))

    def _product(self, columns: np.ndarray, transposed: bool) -> np.ndarray:
        kernel, dtype = describe(self._X, self._Y, self._kernel, self._params, columns)
        product = sums(kernel.transposed() if transposed else kernel, columns)
        if self._shift:
            product = product + self._shift * columns.astype(product.dtype, copy=False)
        return product.astype(np.result_type(dtype, self._shift), copy=False)


__test__ = {"KernelOperator": KernelOperator.__doc__}  # doctest passes over a class that names another module.

"""Kernel ridge regression."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from hmlp.estimators import checks, solvers
from hmlp.gate.arrays import as_array
from hmlp.kernels.functions import kernel_matrix, kernel_sum
from hmlp.kernels.registry import KERNELS
from hmlp.pairs.metric import Choice
from hmlp.pairs.names import parameters
from hmlp.products.primitives import gkmm

# Up to this many samples the kernel matrix is formed (72 MB) and factorised; beyond, it never exists.
_MOST_DENSE = 3000


class KernelRidge(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge regression whose memory grows with the number of samples, not with its square.

    A small problem is factorised. A large one is solved by a Krylov method with a Nyström preconditioner,
    to a relative residual of about 1e-9. Both work in float64, as does `predict`: under a small `alpha` the
    coefficients are large and cancel.

    Parameters
    ----------
    alpha : float or (n_targets,) array_like, default 1
        The weight of the penalty.
    kernel : str, callable or Metric, default "linear"
        A symmetric kernel of `hmlp.kernel_matrix`, or "precomputed" if X is the kernel matrix itself.
    gamma : float, optional
        Defaults to the kernel's own default. Ignored, as are the next two, by a kernel without it.
    degree : float, default 3
    coef0 : float, default 1
    kernel_params : dict, optional
        Further parameters of the kernel, such as ``{"nu": 2.5}`` for "matern".

    Attributes
    ----------
    dual_coef_ : (n_samples,) or (n_samples, n_targets) float64 ndarray
    X_fit_ : (n_samples, n_features) ndarray
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from hmlp.estimators import KernelRidge
    >>> KernelRidge(alpha=1).fit([[1.0], [2.0]], [6.0, 12.0]).predict([[3.0]]).round(6)
    array([15.])
    """

    __module__ = "hmlp.estimators"  # Pickles name the class by its public path.

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Choice = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> KernelRidge:
        """Finds `dual_coef_` for the samples X and their targets y, which may have several columns."""
        params = self._parameters()
        X, y = checks.points(self, X, self.kernel, y=y, multi_output=True, y_numeric=True)
        if self._is_precomputed and X.shape[0] != X.shape[1]:
            raise ValueError(f"X must be square when the kernel is precomputed, but has shape {X.shape}")
        targets = y.reshape(len(y), -1).astype(np.float64)
        alphas = as_array(self.alpha, "alpha").astype(np.float64).ravel()
        if alphas.size not in (1, targets.shape[1]):
            raise ValueError(f"alpha has {alphas.size} values, but y has {targets.shape[1]} targets")
        if not (np.isfinite(alphas) & (alphas >= 0)).all():
            raise ValueError(f"alpha must be finite and at least 0, not {self.alpha}")
        weights = checks.sample_weights(sample_weight, len(X))
        scales = np.ones((len(X), 1)) if weights is None else np.sqrt(weights)[:, None]
        dual = scales * self._solve(X, params, scales, np.resize(alphas, targets.shape[1]), scales * targets)
        self.X_fit_, self.dual_coef_ = X, dual.reshape(y.shape)
        self._dtype = np.result_type(X, y, np.float32)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The targets at the samples X or, for a precomputed kernel, at X's rows of kernel values."""
        check_is_fitted(self)
        X = checks.points(self, X, self.kernel, reset=False)
        targets = self._multiply(X, self.X_fit_, self.dual_coef_, self._parameters())
        return targets.astype(np.result_type(X, self._dtype), copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed
        return tags

    @property
    def _is_precomputed(self) -> bool:
        return checks.lower_case(self.kernel) == "precomputed"

    def _parameters(self) -> dict[str, Any]:
        if self.gamma is not None:
            check_scalar(self.gamma, "gamma", Real, min_val=0)
        known: dict[str, Any] = {}
        if isinstance(self.kernel, str) and not self._is_precomputed:
            known = parameters(KERNELS.find(self.kernel))
        direct = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
        if callable(self.kernel):
            return dict(self.kernel_params or {})
        # As in scikit-learn, kernel_params does not override the estimator's own parameters.
        extra = {name: value for name, value in (self.kernel_params or {}).items() if name not in direct}
        return extra | {name: value for name, value in direct.items() if name in known}

    def _multiply(self, X: np.ndarray, Y: np.ndarray, z: np.ndarray, params: dict[str, Any]) -> np.ndarray:
        if self._is_precomputed:
            return gkmm("N", "N", X, z)
        return kernel_sum(X, Y, z, self.kernel, **params)

    def _solve(
        self, X: np.ndarray, params: dict[str, Any], scales: np.ndarray, alphas: np.ndarray, b: np.ndarray
    ) -> np.ndarray:
        if isinstance(self.kernel, str) and not self._is_precomputed and X.dtype == np.float32:
            X = X.astype(np.float64)

        def block(rows: Any, columns: Any) -> np.ndarray:
            if self._is_precomputed:
                return X[np.arange(len(X))[rows, None], np.arange(len(X))[columns]].astype(np.float64)
            return kernel_matrix(X[rows], X[columns], self.kernel, **params).astype(np.float64, copy=False)

        if len(X) <= _MOST_DENSE:
            return solvers.solve_dense(block(slice(None), slice(None)), scales, alphas, b)
        basis, values = solvers.nystrom_factor(block, scales)
        return solvers.solve_iteratively(
            lambda z: scales * self._multiply(X, X, scales * z, params), basis, values, alphas, b
        )

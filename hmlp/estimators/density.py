"""Kernel density estimation."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtr
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted

from hmlp.estimators import checks
from hmlp.kernels.approximate import Sum, checked_rtol, may_have_proxies, proxied_log_sums, with_tolerance
from hmlp.kernels.registry import describe
from hmlp.kernels.sums import log_sums
from hmlp.kernels.terms import Kernel
from hmlp.pairs.measure import measure_for
from hmlp.pairs.metric import Choice


class _Profile(NamedTuple):
    """A kernel as a function of s, the distance in bandwidths."""

    part: str  # Which part of a `Kernel` the function is.
    function: Callable[[Any], Any]
    log_mass: Callable[[int], float]  # Of its integral in d dimensions, over the volume of the unit ball.


def _cosine_mass(d: int) -> float:
    """d times the integral of s^(d - 1) cos(pi s / 2) from 0 to 1, as a series that does not cancel."""
    term = total = math.pi / 2 / (d + 1)
    for power in range(3, 31, 2):
        term *= -((math.pi / 2) ** 2) / ((d + power - 1) * (d + power))
        total += term
    return total


_PROFILES = {
    "gaussian": _Profile("exponent", lambda s: -0.5 * s * s, lambda d: d / 2 * math.log(2) + math.lgamma(d / 2 + 1)),
    "exponential": _Profile("exponent", lambda s: -s, lambda d: math.lgamma(d + 1)),
    "tophat": _Profile("factor", lambda s: np.float64(s < 1), lambda d: 0),
    "epanechnikov": _Profile("factor", lambda s: max(1 - s * s, 0), lambda d: math.log(2 / (d + 2))),
    "linear": _Profile("factor", lambda s: max(1 - s, 0), lambda d: -math.log(d + 1)),
    "cosine": _Profile("factor", lambda s: np.sin(math.pi / 2 * max(1 - s, 0)), lambda d: math.log(_cosine_mass(d))),
}
_RULES = {
    "scott": lambda n, d: n ** (-1 / (d + 4)),
    "silverman": lambda n, d: (n * (d + 2) / 4) ** (-1 / (d + 4)),
}


class KernelDensity(BaseEstimator):
    """Kernel density estimation, in the log domain. It is exact unless a tolerance is given.

    Parameters
    ----------
    bandwidth : float or {"scott", "silverman"}, default 1.0
        The kernel's width, or a rule that gives it for samples of unit variance.
    kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}, default "gaussian"
    metric : str, callable or Metric, default "euclidean"
        A metric of `hmlp.cdist`. Only with the Euclidean one does the density integrate to 1.
    metric_params : dict, optional
        The metric's parameters.
    atol, rtol : float, default 0
        Each density may be off by `atol`, plus `rtol` times itself.
    algorithm, breadth_first, leaf_size
        Checked, but without effect.

    Attributes
    ----------
    bandwidth_ : float
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> import numpy as np
    >>> from hmlp.estimators import KernelDensity
    >>> density = KernelDensity(kernel="linear").fit([[0.0], [1.0]])
    >>> np.exp(density.score_samples([[-0.5], [0.5], [3.0]]))
    array([0.25, 0.5 , 0.  ])
    """

    __module__ = "hmlp.estimators"  # Pickles name the class by its public path.

    def __init__(
        self,
        *,
        bandwidth: float | str = 1.0,
        algorithm: str = "auto",
        kernel: str = "gaussian",
        metric: Choice = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.algorithm = algorithm
        self.kernel = kernel
        self.metric = metric
        self.atol = atol
        self.rtol = rtol
        self.breadth_first = breadth_first
        self.leaf_size = leaf_size
        self.metric_params = metric_params

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> KernelDensity:
        """Remembers the samples X and their weights. `y` is ignored."""
        checks.one_of(checks.lower_case(self.kernel), "kernel", _PROFILES)
        checks.one_of(self.algorithm, "algorithm", ("auto", "ball_tree", "kd_tree"))
        checks.positive_integer(self.leaf_size, "leaf_size")
        for name in ("atol", "rtol"):
            if math.isnan(check_scalar(getattr(self, name), name, Real, min_val=0)):
                raise ValueError(f"{name} must be at least 0, not nan")
        if isinstance(self.bandwidth, str):
            checks.one_of(self.bandwidth, "bandwidth", _RULES)
        elif not 0 < check_scalar(self.bandwidth, "bandwidth", Real) < math.inf:
            raise ValueError(f"bandwidth must be finite and greater than 0, not {self.bandwidth}")
        X = checks.points(self, X, self.metric)
        self._distances(X[:1], X)  # Checks the metric.
        self._fit_X, self._sample_weight = X, checks.sample_weights(sample_weight, len(X))
        self.bandwidth_ = _RULES[self.bandwidth](*X.shape) if isinstance(self.bandwidth, str) else self.bandwidth
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """The logarithm of the density at each row of X."""
        check_is_fitted(self, "bandwidth_")
        X = checks.points(self, X, self.metric, reset=False)
        (n, d), width = self._fit_X.shape, np.float64(self.bandwidth_)
        weights, log_mass = self._sample_weight, _PROFILES[self.kernel.lower()].log_mass
        log_ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1) + d * math.log(width)
        log_whole = math.log(n if weights is None else weights.sum()) + log_ball + log_mass(d)
        with np.errstate(divide="ignore"):
            logs, log_atol = None if weights is None else np.log(weights), float(np.log(self.atol)) + log_whole
        kernel = self._kernel_on(X, self._fit_X, True)
        kernel, totals = with_tolerance(kernel, checked_rtol(self.rtol), kernel.real, True), None
        if (kernel.rtol or self.atol) and may_have_proxies(kernel) and "boxsize" not in (self.metric_params or {}):
            task = Sum(X, self._fit_X, self._kernel_on, kernel.rtol, kernel.real, isinstance(self.metric, str))
            totals = proxied_log_sums(task, logs, log_atol)
        return (log_sums(kernel, logs) if totals is None else totals) - log_whole

    def score(self, X: Any, y: Any = None) -> float:
        """The log-likelihood of all the rows of X together. `y` is ignored."""
        return float(self.score_samples(X).sum())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Random points from the density, for the "gaussian" and "tophat" kernels."""
        check_is_fitted(self, "bandwidth_")
        if self.kernel.lower() not in ("gaussian", "tophat"):
            raise NotImplementedError(f"sample needs the gaussian or the tophat kernel, not {self.kernel}")
        random, (n, d) = check_random_state(random_state), self._fit_X.shape
        shares = np.arange(1, n + 1) if self._sample_weight is None else np.cumsum(self._sample_weight)
        centres = self._fit_X[np.searchsorted(shares, random.uniform(size=n_samples) * shares[-1], "right")]
        steps = random.normal(size=centres.shape)
        if self.kernel.lower() == "tophat":
            # Each step is scaled so that its length has the same quantile in the ball as it had before.
            lengths = np.linalg.norm(steps, axis=1, keepdims=True)
            steps *= chdtr(d, lengths**2) ** (1 / d) / lengths
        return centres + self.bandwidth_ * steps

    def _kernel_on(self, X: np.ndarray, Y: np.ndarray, rescaled: bool) -> Kernel:
        name, width = self.kernel.lower(), np.float64(self.bandwidth_)
        is_rbf = name == "gaussian" and checks.lower_case(self.metric) == "euclidean" and not self.metric_params
        if is_rbf and 1e-150 < width < 1e150:  # Saves the root.
            as_float64 = np.empty(0)  # Weights of that dtype make the kernel float64.
            return describe(X, Y, "rbf", {"gamma": 0.5 / width**2}, as_float64, rescaled=rescaled)[0]
        part, function, _ = _PROFILES[name]
        parts: dict[str, Any] = {part: lambda t, i, j: function(t / width)}
        return self._distances(X, Y)._replace(**parts)

    def _distances(self, X: np.ndarray, Y: np.ndarray) -> Kernel:
        """A kernel that has the metric as its measure, and no parts yet."""
        measure = measure_for(*checks.translated(self.metric, self.metric_params), X, Y, (Y,), at_least=np.float64)
        measured = measure.pairing(*measure.pair(X, Y), np.float64)
        if measured.algebra.is_tuple:
            raise TypeError("metric is a Metric that gives a tuple; give it an opkernel that returns one number")
        return Kernel(measured, np.dtype(np.float64))

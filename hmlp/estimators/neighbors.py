"""The graph of nearest neighbours, as a step of a pipeline."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted, check_non_negative

from hmlp.estimators import checks
from hmlp.gkmx.settings import current, options
from hmlp.neighbors.functions import Neighbors
from hmlp.pairs.metric import Choice
from hmlp.pairs.points import pieces

_MODES = ("distance", "connectivity")
_NAMED_ORDERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns samples into the sparse graph of their exact nearest neighbours among the fitted samples.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default "distance"
        Whether an edge holds its length or 1.
    n_neighbors : int, default 5
        A fitted sample is its own neighbour, so with distances each row has one edge more than this.
    algorithm, leaf_size
        Checked, but without effect: hmlp chooses between a tree and all the pairs by itself.
    metric : str, callable or Metric, default "minkowski"
        A metric of `hmlp.knn`, or "precomputed" if X holds the distances to the fitted samples.
    p : float, default 2
        The order of "minkowski".
    metric_params : dict, optional
        The metric's other parameters.
    n_jobs : int, optional
        The number of threads; -1 is all, -2 all but one. Defaults to that of `hmlp.options`.

    Attributes
    ----------
    effective_metric_ : str, callable or Metric
    effective_metric_params_ : dict
    n_samples_fit_, n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from hmlp.estimators import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [1.0], [3.0]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """

    __module__ = "hmlp.estimators"  # Pickles name the class by its public path.

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Choice = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> KNeighborsTransformer:
        """Remembers the samples X. `y` is ignored."""
        checks.one_of(self.mode, "mode", _MODES)
        checks.one_of(self.algorithm, "algorithm", ("auto", "ball_tree", "kd_tree", "brute"))
        if self.n_neighbors is not None:  # `kneighbors` may be given it instead.
            checks.positive_integer(self.n_neighbors, "n_neighbors")
        checks.positive_integer(self.leaf_size, "leaf_size")
        metric, params = checks.translated(self.metric, self.metric_params)
        if metric == "minkowski":
            order = params.setdefault("p", self.p)
            if params.keys() == {"p"} and order in _NAMED_ORDERS:
                metric, params = _NAMED_ORDERS[order], {}
        self.effective_metric_, self.effective_metric_params_ = metric, params
        X = self._points(X, reset=True)
        if metric == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"X must be square when the metric is precomputed, but has shape {X.shape}")
        self._fit_X = X
        self._build_index()
        self.n_samples_fit_ = len(X)
        return self

    def transform(self, X: Any) -> Any:
        """The (n_queries, n_samples_fit) CSR graph from each row of X to its neighbours, nearest first."""
        check_is_fitted(self)
        checks.positive_integer(self.n_neighbors, "n_neighbors")
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Distances and indices, or only indices. Without X, those of each fitted sample among the others."""
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        checks.positive_integer(k, "n_neighbors")
        if k > self.n_samples_fit_ - (X is None):
            raise ValueError(
                f"{k} neighbours are needed for n_neighbors, but n_samples_fit = {self.n_samples_fit_}"
                + " and no sample is its own neighbour" * (X is None)
            )
        queries = self._fit_X if X is None else self._points(X, reset=False)
        with self._threads():
            if self._index is None:
                distances, indices = _least_in_rows(queries, k, skip_diagonal=X is None)
            else:
                distances, indices = self._index.knn(None if X is None else queries, k)
        return (distances.astype(np.float64, copy=False), indices) if return_distance else indices

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """`kneighbors` as a CSR graph, in which a distance of 0 is a stored entry."""
        checks.one_of(mode, "mode", _MODES)
        distances, indices = self.kneighbors(X, n_neighbors)
        edges = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        graph = sparse.csr_matrix((edges, indices.ravel(), starts), (len(indices), self.n_samples_fit_))
        return sparse.csr_array(graph) if get_config().get("sparse_interface") == "sparray" else graph

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "n_samples_fit_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = checks.lower_case(self.metric) == "precomputed"
        tags.input_tags.allow_nan = checks.lower_case(self.metric) == "nan_euclidean"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the index, which is laid out for one CPU and one release."""
        return {name: value for name, value in super().__getstate__().items() if name != "_index"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._build_index()

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def _build_index(self) -> None:
        metric, params = self.effective_metric_, self.effective_metric_params_
        self._index: Neighbors | _Directions | None = None
        if metric == "cosine" and not params:
            self._index = _Directions(self._fit_X)
        elif metric != "precomputed":
            self._index = Neighbors(self._fit_X, metric, **params)

    def _points(self, X: Any, reset: bool) -> np.ndarray:
        metric = self.effective_metric_
        unconverted = {"dtype": "numeric"} if self.effective_metric_params_.get("packed") else {}
        finite = "allow-nan" if metric == "nan_euclidean" else True
        X = checks.points(self, X, metric, reset=reset, ensure_all_finite=finite, **unconverted)
        if metric == "precomputed":
            check_non_negative(X, "precomputed distances")
        return X

    def _threads(self) -> AbstractContextManager[Any]:
        if self.n_jobs is None:
            return nullcontext()
        if check_scalar(self.n_jobs, "n_jobs", Integral) == 0:
            raise ValueError("n_jobs must not be 0")
        return options(threads=self.n_jobs if self.n_jobs > 0 else max(1, current().threads + 1 + self.n_jobs))


class _Directions:
    """Neighbours by scikit-learn's cosine distance, in which the origin is 1 from every point, even itself."""

    def __init__(self, Y: np.ndarray) -> None:
        # Along an axis of its own, the origin is at right angles to the other points.
        self._is_origin = ~Y.any(axis=1)
        self._index = Neighbors(np.c_[Y, self._is_origin], "cosine")

    def knn(self, X: np.ndarray | None, k: int) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = self._index.knn(None if X is None else np.pad(X, ((0, 0), (0, 1))), k)
        origins = np.flatnonzero(self._is_origin if X is None else ~X.any(axis=1))
        distances[origins], indices[origins] = 1, np.arange(k)  # All points tie, so the first k win.
        if X is None:  # Each query passes over itself.
            indices[origins] += np.arange(k) >= origins[:, None]
        return distances, indices


def _least_in_rows(distances: np.ndarray, k: int, skip_diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    indices = np.empty((len(distances), k), np.int64)
    for start, piece in pieces(distances):
        if skip_diagonal:
            piece = piece.astype(np.float64)
            np.fill_diagonal(piece[:, start : start + len(piece)], np.inf)
        indices[start : start + len(piece)] = np.argsort(piece, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, indices, axis=1), indices

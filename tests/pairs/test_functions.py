"""A plain function of two points serves as `metric` or `kernel` everywhere."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import distance
from scipy.special import logsumexp, softmax

import hmlp

rng = np.random.default_rng(0)
X, Y, W = rng.random((23, 11)), rng.random((37, 11)), rng.normal(size=(37, 3))


def lopsided(x, y, weight=2.0):
    """It is not symmetric, and has a part that belongs to each point alone."""
    return np.abs(x - weight * y).sum() / np.linalg.norm(x) + y.max()


def gaussian(x, y, gamma=0.5):
    return np.exp(-gamma * np.sum((x - y) ** 2))


def test_matrices_are_scipys():
    assert_allclose(hmlp.cdist(X, Y, lopsided), distance.cdist(X, Y, lopsided), 1e-14)
    assert_allclose(hmlp.cdist(X, Y, lopsided, weight=0.5), distance.cdist(X, Y, lopsided, weight=0.5), 1e-14)
    assert_allclose(hmlp.pdist(X, lopsided), distance.pdist(X, lopsided), 1e-14)
    assert_allclose(hmlp.kernel_matrix(X, Y, gaussian, gamma=3.0), distance.cdist(X, Y, gaussian, gamma=3.0), 1e-14)


def test_out_may_be_the_points_and_of_another_dtype():
    square = X[:11].copy()
    expected = distance.cdist(square, square, lopsided)
    assert hmlp.cdist(square, metric=lopsided, out=square) is square
    assert_allclose(square, expected, 1e-14)
    narrow = hmlp.cdist(X[:11], metric=lopsided, out=np.empty((11, 11), np.float32))
    assert_allclose(narrow, expected, 1e-6)


def test_pdist_never_pairs_a_point_with_itself():
    inverse = lambda x, y: 1 / float(abs(x - y).sum())
    assert_allclose(hmlp.pdist(X, inverse), distance.pdist(X, inverse), 1e-14)
    with pytest.raises(ZeroDivisionError):
        hmlp.cdist(X, X, inverse)


def test_searches():
    D = distance.cdist(X, Y, lopsided)
    index = pickle.loads(pickle.dumps(hmlp.Neighbors(Y, lopsided)))
    for distances, indices in (hmlp.knn(X, Y, 4, lopsided), index.knn(X, 4)):
        assert_array_equal(indices, D.argsort(axis=1)[:, :4])
        assert_allclose(distances, np.sort(D, axis=1)[:, :4], 1e-14)
    radius = np.sort(D, axis=None)[99:101].mean()
    for graph in (hmlp.radius_neighbors(X, Y, radius=radius, metric=lopsided), index.radius(X, radius)):
        assert_allclose(graph.toarray(), np.where(D <= radius, D, 0), 1e-14)
    among = distance.cdist(Y, Y, lopsided) + np.diag(np.full(len(Y), np.inf))
    assert_array_equal(index.knn(k=2)[1], among.argsort(axis=1)[:, :2])


def test_a_count_keeps_its_dtype():
    a, b = X > 0.5, Y > 0.5
    counts = (a[:, None] != b).sum(axis=2)
    distances, indices = hmlp.knn(a, b, 3, lambda x, y: (x != y).sum())
    assert distances.dtype == counts.dtype
    assert_array_equal(indices, counts.argsort(axis=1, kind="stable")[:, :3])


def test_a_radius_that_holds_too_many_pairs_is_refused():
    many = rng.random((400_000, 11))
    with pytest.raises(MemoryError, match="pairs are within the radius"):
        hmlp.radius_neighbors(many, radius=1e9, metric=lopsided)


def test_sums_and_the_operator():
    K = distance.cdist(X, Y, lopsided)
    assert_allclose(hmlp.kernel_sum(X, Y, W, lopsided), K @ W, 1e-11)
    operator = hmlp.KernelOperator(X, Y, lopsided)
    assert_allclose(operator.T @ X[:, 0], K.T @ X[:, 0], 1e-13)


def test_exponentials_stay_in_log_space():
    exponents = -1e4 * distance.cdist(X, Y, "sqeuclidean")
    assert_allclose(hmlp.kernel_logsumexp(X, Y, None, gaussian, gamma=1e4), logsumexp(exponents, axis=1), 1e-13)
    means = hmlp.kernel_sum(X, Y, W, gaussian, normalize=True, gamma=1e4)
    assert_allclose(means, softmax(exponents, axis=1) @ W, 1e-9)


def test_estimators_match_scikit_learn():
    pytest.importorskip("sklearn")
    from sklearn import kernel_ridge, neighbors

    from hmlp import estimators

    options = {"kernel": gaussian, "kernel_params": {"gamma": 2.0}}
    ours, theirs = (module.KernelRidge(**options).fit(Y, W).predict(X) for module in (estimators, kernel_ridge))
    assert_allclose(ours, theirs, 1e-9)
    options = {"metric": lopsided, "metric_params": {"weight": 1.0}, "algorithm": "brute"}
    ours, theirs = (module.KNeighborsTransformer(**options).fit(Y).transform(X) for module in (estimators, neighbors))
    assert_allclose(ours.toarray(), theirs.toarray(), 1e-13)
    ours = estimators.KernelDensity(metric=lambda x, y: abs(x - y).sum()).fit(Y).score_samples(X)
    assert_allclose(ours, neighbors.KernelDensity(metric="manhattan").fit(Y).score_samples(X), 1e-12)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x - y, "metric must give one number"),
        (lambda x, y: (x @ y, x.sum()), "metric must give one number"),
        (lambda x, y, i, j: x @ y, r"metric must take \(x, y\), but it requires 4"),
        (lambda x, y: np.sort(x - y)[0], "metric cannot be compiled because"),
        (5, "metric must be a name, a function of two points or an hmlp.Metric, not int"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(TypeError, match=message):
        hmlp.cdist(X, Y, function)

"""`boxsize`, against the differences that NumPy's remainder gives."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hmlp
from hmlp import Metric, cdist, pairwise

rng = np.random.default_rng(0)
X, Y, V = rng.uniform(-9, 9, (11, 3)), rng.uniform(-9, 9, (21, 3)), rng.normal(size=(21, 2))
BOX = np.array([2.5, np.inf, 4.0])
VI = np.array([[2, 1, 0], [1, 3, 0.5], [0, 0.5, 1]])


def differences(X, Y, box):
    plain = X[:, None].astype(float) - Y
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(box), plain, (plain + np.divide(box, 2)) % box - np.divide(box, 2))


DIFFERENCES = differences(X, Y, BOX)
D = np.linalg.norm(DIFFERENCES, axis=2)


@pytest.mark.parametrize("box", [3.0, BOX, [2, 3, 4], np.inf])
def test_a_function_sees_the_nearest_image(box):
    d = differences(X, Y, box)
    found = pairwise(lambda x, y: (y - x, y, np.sum((x - y) ** 2), x[1] - y[1] + y[0], x[0] - y[2]), X, Y, boxsize=box)
    image = X[:, None] - d
    expected = -d, image, (d**2).sum(2), d[..., 1] + image[..., 0], X[:, :1] - image[..., 2]
    for each in zip(found, expected, strict=True):
        assert_allclose(*each, atol=1e-13)


def test_long_vectors_slices_and_batches():
    P, box = rng.normal(size=(2, 9, 7)) * 9, np.arange(1.0, 8.0)
    found = pairwise(lambda x, y: np.sum(x[2:] - y[2:]) * (y - x), P, None, "sum", boxsize=box)
    for member, points in zip(found, P, strict=True):
        d = differences(points, points, box)
        assert_allclose(member, -(d[..., 2:].sum(2, keepdims=True) * d).sum(1), atol=1e-12)


@pytest.mark.parametrize(
    ("metric", "params", "expected"),
    [
        ("euclidean", {}, D),
        ("cityblock", {"w": [0, 2, 1]}, abs(DIFFERENCES) @ [0, 2, 1]),
        ("chebyshev", {}, abs(DIFFERENCES).max(2)),
        ("minkowski", {"p": 3}, (abs(DIFFERENCES) ** 3).sum(2) ** (1 / 3)),
        ("seuclidean", {"V": [1, 2, 4]}, np.sqrt(DIFFERENCES**2 @ [1, 0.5, 0.25])),
        ("mahalanobis", {"VI": VI}, np.sqrt((DIFFERENCES @ VI * DIFFERENCES).sum(2))),
        (Metric(lambda x, y: abs(y - x) / 2 + y), {}, (abs(DIFFERENCES) / 2 + X[:, None] - DIFFERENCES).sum(2)),
        (lambda x, y: np.linalg.norm(x - y), {}, D),
    ],
)
def test_metrics(metric, params, expected):
    assert_allclose(cdist(X, Y, metric, boxsize=BOX, **params), expected)
    assert_array_equal(hmlp.knn(X, Y, 3, metric, boxsize=BOX, **params)[1], expected.argsort(1)[:, :3])


def test_metrics_that_compare_coordinates():
    assert cdist([[1, 2, 3, 4]], [[11, 2, -7, 5]], "hamming", boxsize=10) == 0.25
    assert cdist([[1.0, 2]], [[-1.0, 11]], "nan_euclidean", missing_values=-1, squared=True, boxsize=10) == 2


def test_no_product_expansion_is_used():
    P = rng.uniform(0, 1, (1100, 64))
    expected = np.linalg.norm(differences(P[:50], P, 1.0), axis=2)
    assert_allclose(cdist(P[:50], P, boxsize=1), expected)
    assert_array_equal(hmlp.knn(P[:50], P, 2, boxsize=1)[1], expected.argsort(1)[:, :2])


def test_dtypes():
    x, y = X.astype(np.float32), Y.astype(np.float32)
    for found in (cdist(x, y, boxsize=BOX), pairwise(lambda x, y: np.linalg.norm(x - y), x, y, boxsize=BOX)):
        assert found.dtype == np.float32
        assert_allclose(found, D, atol=1e-5)
    a, b = np.array([[1]], np.uint8), np.array([[250]], np.uint8)
    assert cdist(a, b, boxsize=255.5) == cdist(a, b, Metric(lambda x, y: x - y), boxsize=255.5) == 6.5
    assert pairwise(lambda x, y: y[0], a, b, boxsize=255.5) == -5.5
    assert cdist([[2**60 + 1, 2**60]], [[2**60 + 10, 2**60 + 3]], "cityblock", boxsize=[10, np.inf]) == 4


def test_an_infinite_coordinate_without_a_period_is_infinitely_far():
    far = [[0, np.inf, 0]]
    assert cdist(X[:1], far, boxsize=BOX) == np.inf
    assert pairwise(lambda x, y: y, X[:1], far, boxsize=BOX)[0, 0, 1] == np.inf


def test_every_function_of_distances():
    own = np.linalg.norm(differences(X, X, BOX), axis=2)
    assert_allclose(hmlp.pdist(X, boxsize=BOX), own[np.triu_indices(11, 1)])
    assert_allclose(cdist([X, X[:3]], Y, boxsize=BOX)[1], D[:3])
    index = pickle.loads(pickle.dumps(hmlp.Neighbors(Y, boxsize=BOX)))
    assert_allclose(index.knn(X, 2)[0], np.sort(D)[:, :2])
    for graph in (index.radius(X, 3), hmlp.radius_neighbors(X, Y, radius=3, boxsize=BOX)):
        assert_allclose(graph.toarray(), D * (D <= 3))


def test_every_function_of_kernels():
    K, options = np.exp(-0.1 * D**2), {"gamma": 0.1, "boxsize": BOX}
    assert_allclose(hmlp.kernel_matrix(X, Y, **options), K)
    assert_allclose(hmlp.kernel_sum(X, Y, V, **options), K @ V)
    assert_allclose(hmlp.kernel_logsumexp(X, Y, **options), np.log(K.sum(1)))
    operator = pickle.loads(pickle.dumps(hmlp.KernelOperator(X, Y, **options)))
    assert_allclose(operator.T @ X, K.T @ X)
    users = hmlp.KernelOperator(X, Y, Metric(lambda x, y: y), boxsize=BOX)
    assert_allclose(users.T @ X, (X[:, None] - DIFFERENCES).sum(2).T @ X)


@pytest.mark.parametrize("box", [0, -1, np.nan, [1, 2], [[1, 2, 3]], [1, 0, 1], 1e-320, 1j, "wide", True])
def test_a_bad_boxsize_is_named(box):
    for call in (cdist, hmlp.kernel_sum, lambda *points, **box: pairwise(lambda x, y: x @ y, *points, **box)):
        with pytest.raises((TypeError, ValueError), match="boxsize"):
            call(X, Y, boxsize=box)


def test_what_has_no_meaning_in_a_box():
    words = np.ones((2, 2), np.uint8)
    for call in (
        lambda: cdist(X, Y, "cosine", boxsize=1),
        lambda: hmlp.knn(X, Y, 1, "canberra", boxsize=1),
        lambda: cdist(words, words, "hamming", packed=True, boxsize=1),
        lambda: hmlp.kernel_sum(X, Y, kernel="linear", boxsize=1),
        lambda: pairwise(lambda x, y: x[0] - y[0], X, V, boxsize=1),
    ):
        with pytest.raises(ValueError, match="boxsize"):
            call()

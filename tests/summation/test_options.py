"""`rtol` with the other arguments and in the other functions, by both routes, against the exact sums."""

import math
import pickle

import numpy as np
import pytest
from scipy.sparse.linalg import cg

import hmlp
from hmlp.kernels import approximate
from hmlp.summation import convergence
from tests.support.pruning import clustered
from tests.support.sums import WEIGHTS, assert_within, by_dropping, by_proxies

N, RTOL = 1200, 1e-4
rng = np.random.default_rng(0)
Y, w = rng.random((N, 2)), rng.normal(size=N)
X = np.concatenate([rng.random((N - 200, 2)), rng.normal(size=(100, 2)) * 3, [[40.0, -70.0]]])  # Some are far away.

routes = pytest.mark.parametrize("route", [by_proxies, by_dropping])


def assert_as_exact(route, X, Y, weights, rtol=RTOL, gamma=300, **keywords):
    with route():
        found = hmlp.kernel_sum(X, Y, weights, rtol=rtol, gamma=gamma, **keywords)
    exact, sizes = (hmlp.kernel_sum(X, Y, each, gamma=gamma, **keywords) for each in (weights, abs(weights)))
    assert (found.dtype, found.shape) == (exact.dtype, exact.shape)
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~is_finite], exact[~is_finite])
    assert (
        abs(found[is_finite] - exact[is_finite]) <= rtol * sizes[is_finite] + 1e3 * np.finfo(exact.dtype).tiny
    ).all()
    assert not np.array_equal(found, exact, equal_nan=True)


@routes
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("logs", [None, 5 * w, 400 * Y[:, 0] ** 8 - 100, 1000 * Y[:, 0] - 500], ids=range(4))
def test_log_weights_and_means(route, normalize, logs):
    assert_as_exact(route, X, Y, np.column_stack([w, Y[:, 0]]), normalize=normalize, log_weights=logs)


@routes
@pytest.mark.parametrize("logs", [None, 5 * w + 1e4, 1000 * Y[:, 0]], ids=range(3))
def test_logsumexp(route, logs):
    with route():
        found = hmlp.kernel_logsumexp(X, Y, logs, gamma=300, rtol=RTOL)
    assert 0 < abs(found - hmlp.kernel_logsumexp(X, Y, logs, gamma=300)).max() <= RTOL


@routes
@pytest.mark.parametrize("normalize", [False, True])
def test_exclude_self(route, normalize):
    """A lone point's sum is far smaller than its own term."""
    assert_as_exact(route, X, None, w[: len(X)], exclude_self=True, normalize=normalize)


def test_exclude_self_hides_a_pole():
    with by_proxies():
        found = hmlp.kernel_sum(Y, Y.copy(), w, lambda x, y: 1 / np.linalg.norm(x - y), exclude_self=True, rtol=RTOL)
    assert_within(found, hmlp.kernel_matrix(Y, kernel="coulomb"), w, RTOL)


@routes
def test_dtypes_and_layouts(route):
    assert_as_exact(route, X, Y, w + 1j * w[::-1])
    assert_as_exact(route, X.astype("f4"), Y.astype(">f4"), w.astype("f4"), rtol=1e-2, gamma=30)


def test_integer_points():
    assert_as_exact(by_proxies, np.asfortranarray(100 * X).astype(int), (100 * Y).astype("u1")[::-1], w, gamma=0.03)


@routes
def test_points_that_are_not_finite(route):
    wild, logs = Y.copy(), np.zeros(N)
    wild[[3, 500, 700]], logs[[3, 500, 700]] = [[np.nan, 0], [np.inf, 0], [0, -1e200]], -np.inf
    assert_as_exact(route, wild, Y, w)
    assert_as_exact(route, X, wild, np.where(logs < 0, np.nan, w), log_weights=logs)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_source_that_is_not_finite_enters_as_in_the_exact_sum(value):
    for points, weights in ((np.where(Y == Y[7, 0], value, Y), w), (Y, np.where(w == w[7], value, w))):
        with by_proxies(is_required=False):
            found = hmlp.kernel_sum(X, points, weights, gamma=300, rtol=RTOL)
        np.testing.assert_allclose(found, hmlp.kernel_sum(X, points, weights, gamma=300), rtol=1e-9)


def test_a_kernel_that_is_nan_or_raises_for_a_few_pairs():
    def kernel(x, y):
        return np.sqrt(1.7 - np.sum((x - y) ** 2))

    with by_proxies():
        found = hmlp.kernel_sum(Y, None, w * (Y[:, 0] < 0.9), kernel, rtol=0.1)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(hmlp.kernel_sum(Y, None, w, kernel)))
    assert 0 < np.isnan(found).sum() < N / 10
    table = np.ones(17)
    with by_proxies(), pytest.raises(IndexError):
        hmlp.kernel_sum(Y, None, w, lambda x, y: table[int(10 * np.sum((x - y) ** 2))], rtol=0.1)


@pytest.mark.parametrize(
    "keywords",
    [{"mask": lambda i, j: (i + j) % 3 > 0}, {"boxsize": 1.0}, {"gamma": 300 + 200 * np.sin(w)}],
    ids=["mask", "boxsize", "gamma for each point"],
)
def test_what_rules_out_proxies_still_drops_terms(keywords):
    with by_proxies(is_required=False) as plans:
        hmlp.kernel_sum(X, Y, w, rtol=RTOL, **keywords)
    assert not plans
    assert_as_exact(by_dropping, X, Y, w, **keywords)


def test_a_kernel_of_i_and_j_has_no_proxies():
    kernel = hmlp.Metric(lambda x, y: (x - y) ** 2, opkernel=lambda v, i, j: np.exp(-v) * w[j])
    with by_proxies(is_required=False) as plans:
        np.testing.assert_allclose(hmlp.kernel_sum(Y, kernel=kernel, rtol=RTOL), hmlp.kernel_sum(Y, None, w, gamma=1))
    assert not plans


@pytest.mark.parametrize(("dimension", "weights"), [(1, "of all sizes"), (5, "signed"), (5, "one point"), (20, "ones")])
def test_dropping_in_any_dimension(dimension, weights):
    points = clustered(N, dimension)
    weights = WEIGHTS[weights](np.random.default_rng(1), points) + 1e-20
    with by_dropping():
        found = hmlp.kernel_sum(points, None, weights, gamma=100, rtol=1e-2)
    K = np.exp(-100 * ((points[:, None] - points) ** 2).sum(axis=2))
    assert_within(found, K, weights, 1e-2)


def test_each_member_of_a_batch():
    sets, weights = [Y, X], [w, w[: len(X)]]
    with by_proxies() as plans:
        found = hmlp.kernel_sum(sets, None, weights, exclude_self=True, gamma=30, rtol=RTOL)
    assert len(plans) == 2
    for each, points, own in zip(found, sets, weights, strict=True):
        assert_within(each, hmlp.kernel_matrix(points, gamma=30) - np.eye(len(own)), own, RTOL)
    with by_proxies():
        found = hmlp.kernel_logsumexp(np.stack([Y, 2 * Y]), Y, w, gamma=30, rtol=RTOL)
    np.testing.assert_allclose(found, hmlp.kernel_logsumexp(np.stack([Y, 2 * Y]), Y, w, gamma=30), 0, RTOL)


def test_a_ragged_gamma():
    sets = [Y, X[:5]]
    gamma = [1 + abs(points[:, 0]) for points in sets]
    for found, points, own in zip(hmlp.kernel_sum(sets, gamma=gamma, rtol=RTOL), sets, gamma, strict=True):
        np.testing.assert_allclose(found, hmlp.kernel_matrix(points, gamma=own).sum(axis=1), RTOL)


def test_results_do_not_depend_on_the_threads():
    found = []
    for threads in (1, 3):
        with by_proxies(), hmlp.options(threads=threads):
            found.append(hmlp.kernel_sum(X, Y, w, gamma=30, rtol=RTOL))
    np.testing.assert_array_equal(*found)


def test_a_wrong_estimate_is_noticed(monkeypatch):
    check = approximate.Plan.is_borne_out
    monkeypatch.setattr(convergence, "_SAFETY", 1e-9)
    with by_proxies(), monkeypatch.context() as patch:
        patch.setattr(approximate.Plan, "is_borne_out", check)
        found = hmlp.kernel_sum(Y, None, w, gamma=30, rtol=RTOL)
    assert_within(found, hmlp.kernel_matrix(Y, gamma=30), w, RTOL)


@pytest.mark.parametrize("rows", [Y, X], ids=["square", "oblong"])
def test_the_operator_is_one_matrix(rows):
    rows, columns = (rows[-500:], Y[-500:]) if rows is X else (Y[:500], None)
    K = hmlp.kernel_matrix(rows, columns, gamma=5)
    A = hmlp.KernelOperator(rows, columns, gamma=5, rtol=1e-2)
    with by_proxies():
        A @ w[:500]
    matrix = A @ np.eye(500)
    assert (abs(matrix - K) <= 1e-2 * K + 1e-300).all()
    assert abs(matrix - K).max() > 1e-12
    v = w[:500] + 1j * w[500:1000]
    np.testing.assert_allclose(A @ v, matrix @ v, 0, 1e-12)
    np.testing.assert_allclose(A.H @ v, matrix.T @ v, 0, 1e-12)
    if columns is None:
        np.testing.assert_allclose(matrix, matrix.T, 0, 1e-13)


def test_the_operator_solves_and_pickles():
    A = hmlp.KernelOperator(Y, kernel="matern", gamma=3, shift=5, rtol=RTOL)
    with by_proxies() as plans:
        solution, info = cg(A, w, rtol=1e-10)
    assert (info, len(plans)) == (0, 1)
    assert np.linalg.norm(A @ solution - w) < 1e-9 * np.linalg.norm(w)
    assert np.isnan(A @ np.where(w == w[3], np.nan, w)).all()
    assert len(stored := pickle.dumps(A)) < 1.2 * Y.nbytes
    with by_proxies():
        np.testing.assert_array_equal(pickle.loads(stored) @ w, A @ w)


def test_the_operator_follows_its_points_and_what_its_kernel_captured():
    points, rates = Y.copy(), np.array([3.0])
    kernel = lambda x, y: np.exp(-rates[0] * np.sum((x - y) ** 2))
    A = hmlp.KernelOperator(points, kernel=kernel, rtol=RTOL)
    with by_proxies() as plans:
        for changed, factor in ((rates, 1), (rates, 3), (points, 0.5), (points, 1)):
            changed *= factor
            assert_within(A @ w, hmlp.kernel_matrix(points, gamma=rates[0]), w, RTOL)
    assert len(plans) == 3


@pytest.mark.parametrize("keywords", [{}, {"rtol": 0}, {"rtol": -2.0}])
def test_a_function_that_takes_rtol_gets_it(keywords):
    def kernel(x, y, rtol=0.5):
        return 3 + rtol + x[0] * y[0]

    points = Y[:9]
    expected = (3 + keywords.get("rtol", 0.5) + np.outer(points[:, 0], points[:, 0])).sum(axis=1)
    for each in (kernel, lambda x, y, **params: kernel(x, y, **params)):
        np.testing.assert_allclose(hmlp.kernel_sum(points, kernel=each, **keywords), expected)
        np.testing.assert_allclose(hmlp.kernel_logsumexp(points, kernel=each, **keywords), np.log(expected))
        np.testing.assert_allclose(hmlp.KernelOperator(points, kernel=each, **keywords) @ np.ones(9), expected)
        assert not hmlp.explain(hmlp.kernel_sum, points, kernel=each, **keywords).skips


def test_means_of_tiny_weights():
    assert_as_exact(by_proxies, Y + 10, Y, 1e-260 * w, gamma=1, normalize=True)


@pytest.mark.parametrize(
    ("route", "keywords"),
    [
        (by_proxies, {"rtol": RTOL}),
        (by_dropping, {"rtol": RTOL}),
        (by_proxies, {"atol": 1e-3}),
        (by_proxies, {"rtol": RTOL, "kernel": "tophat", "bandwidth": 0.4}),
        (by_proxies, {"rtol": RTOL, "kernel": "exponential", "metric": "mahalanobis"}),
    ],
)
def test_density(route, keywords):
    estimators = pytest.importorskip("hmlp.estimators")
    model = estimators.KernelDensity(**{"bandwidth": 0.05} | keywords).fit(Y, sample_weight=np.maximum(w, 0))
    with route():
        found = model.score_samples(X)
    rtol, atol = model.rtol, model.atol
    exact = model.set_params(rtol=0, atol=0).score_samples(X)
    assert (abs(np.exp(found) - np.exp(exact)) <= atol + rtol * np.exp(exact)).all()
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(exact))
    assert not np.array_equal(found, exact)


def test_a_large_sum_decides_by_itself():
    points = np.random.default_rng(0).random((30_000, 2))
    assert "by proxy points" in hmlp.explain(hmlp.kernel_sum, points, gamma=30, rtol=1e-6).skipping
    assert not hmlp.explain(hmlp.kernel_sum, points[:500], gamma=30, rtol=1e-6).skips
    wave = lambda x, y: np.cos(1e4 * np.linalg.norm(x - y))
    assert "no proxy points" in hmlp.explain(hmlp.kernel_sum, points, kernel=wave, rtol=1e-6).skipping
    found, exact = hmlp.kernel_sum(points, gamma=30, rtol=1e-6)[:500], hmlp.kernel_sum(points[:500], points, gamma=30)
    assert 0 < abs(found / exact - 1).max() <= 1e-6


@pytest.mark.parametrize(("dtype", "rtol"), [("f8", 0), ("f8", 1e-16), ("f4", 1e-7), ("f2", 1e-4)])
def test_a_tolerance_that_the_dtype_cannot_hold_gives_the_exact_sum(dtype, rtol):
    with by_proxies(is_required=False):
        found = hmlp.kernel_sum(Y.astype(dtype), gamma=300, rtol=rtol)
    np.testing.assert_array_equal(found, hmlp.kernel_sum(Y.astype(dtype), gamma=300))


@pytest.mark.parametrize("function", [hmlp.kernel_sum, hmlp.kernel_logsumexp, hmlp.KernelOperator])
def test_bad_tolerances(function):
    for rtol in (-1e-3, math.nan):
        with pytest.raises(ValueError, match="rtol must be at least 0"):
            function(Y, rtol=rtol)
    for rtol in (None, "1e-3", [1e-3], 1j):
        with pytest.raises(TypeError, match="rtol must be one real number"):
            function(Y, rtol=rtol)


def test_empty_sums():
    assert hmlp.kernel_sum(Y[:0], Y, rtol=0.1).shape == (0,)
    assert not hmlp.kernel_sum(Y, Y[:0], rtol=0.1).any()
    with by_proxies(is_required=False):
        assert hmlp.kernel_sum(Y, None, np.ones((N, 0)), rtol=0.1).shape == (N, 0)
        assert not hmlp.kernel_sum(Y, None, np.zeros(N), rtol=math.inf).any()
        assert not hmlp.kernel_sum(Y, log_weights=np.full(N, -np.inf), rtol=0.1).any()

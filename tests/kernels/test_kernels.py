import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, cg, eigsh
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels

import hmlp
from hmlp import KernelOperator, Metric, kernel_logsumexp, kernel_matrix, kernel_sum
from hmlp.jit import compiler
from hmlp.kernels.registry import KERNELS

f4, f8 = np.float32, np.float64
TINY = hmlp.Blocking(mc=16, nc=32, kc=2)

OF_SCALED_DISTANCE = {
    "exponential": lambda s: np.exp(-s),
    "matern": lambda s: (1 + 3**0.5 * s) * np.exp(-(3**0.5) * s),
    "epanechnikov": lambda s: np.maximum(0, 1 - s**2),
    "quartic": lambda s: np.maximum(0, 1 - s**2) ** 2,
    "multiquadric": lambda s: np.sqrt(1 + s**2),
    "coulomb": lambda s: np.divide(1, s, out=np.zeros_like(s), where=s != 0),
}


def dense(X, Y, kernel, **params):
    X, Y = np.asarray(X, f8), np.asarray(Y, f8)
    if kernel in OF_SCALED_DISTANCE:
        return OF_SCALED_DISTANCE[kernel](params.get("gamma", 1) * cdist(X, Y))
    if np.ndim(params.get("gamma")):
        return np.exp(-params["gamma"] * cdist(X, Y, {"rbf": "sqeuclidean", "laplacian": "cityblock"}[kernel]))
    return pairwise_kernels(X, Y, kernel, **params)


def clouds(m=37, n=53, d=3, dtype=f8, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((m, d)).astype(dtype), rng.random((n, d)).astype(dtype)


def noise(*shape, dtype=f8):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def column(*values, dtype=f8):
    return np.array(values, dtype)[:, None]


def assert_close(ours, expected, tolerance=None):
    tolerance = tolerance or (3e-6 if np.finfo(ours.dtype).bits == 32 else 1e-13)
    assert ours.shape == np.shape(expected)
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance * scale)


def test_every_kernel_has_an_oracle():
    assert KERNELS.keys() == kernel_metrics().keys() | OF_SCALED_DISTANCE.keys()


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_with_its_defaults(kernel):
    X, Y = clouds(d=5)
    X[0], Y[1], Y[2, 0] = 0, X[2], 0
    K, w = dense(X, Y, kernel), noise(len(Y))
    assert_close(kernel_matrix(X, Y, kernel), K)
    single = kernel_sum(X.astype(f4), Y.astype(f4), w.astype(f4), kernel)
    assert single.dtype == f4
    assert np.all(abs(single - K @ w) <= 2e-6 * (abs(K) @ abs(w) + 1))
    with np.errstate(all="ignore"):
        assert_close(kernel_logsumexp(X, Y, w, kernel), np.log(K @ np.exp(w)), 1e-12)


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        ("poly", {"degree": 2, "gamma": 3, "coef0": -0.5}),
        ("poly", {"degree": 2.5, "gamma": np.float32(0.5), "coef0": 0}),
        ("poly", {"degree": 11}),
        ("sigmoid", {"gamma": 2, "coef0": -1}),
        ("chi2", {"gamma": 0.3}),
        ("rbf", {"gamma": 0}),
        ("laplacian", {"gamma": None}),
    ],
)
def test_scikit_learn_parameters(kernel, params):
    X, Y = clouds()
    assert_close(kernel_matrix(X, Y, kernel, **params), dense(X, Y, kernel, **params))


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern(nu):
    X, Y = clouds()
    assert_close(kernel_matrix(X, Y, "matern", nu=nu, gamma=4), Matern(0.25, nu=nu)(X, Y))


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", *sorted(OF_SCALED_DISTANCE.keys() - {"coulomb"})])
def test_gamma_for_each_row(kernel):
    X, Y = clouds()
    gamma = np.linspace(0, 3, len(Y))[::-1]
    assert_close(kernel_sum(X, Y, None, kernel, gamma=gamma), dense(X, Y, kernel, gamma=gamma).sum(axis=1))


@pytest.mark.parametrize(("kernel", "dtype"), [("rbf", f4), ("matern", f8), ("multiquadric", f8)])
@pytest.mark.parametrize(("logs", "normalize", "exclude_self"), list(itertools.product([False, True], repeat=3)))
def test_options_combine(kernel, dtype, logs, normalize, exclude_self):
    X = clouds(m=70, dtype=dtype)[0]
    X[1] = X[0]
    K, log_weights = dense(X, X, kernel), None
    if logs:
        log_weights = noise(len(X), dtype=dtype)
        log_weights[[0, 5]] = -np.inf
        K *= np.exp(log_weights)
    if exclude_self:
        np.fill_diagonal(K, 0)
    if normalize:
        K /= K.sum(axis=1, keepdims=True)
    for weights in (noise(len(X), dtype=dtype), noise(len(X), 3, dtype=dtype)):
        ours = kernel_sum(
            X, None, weights, kernel, log_weights=log_weights, normalize=normalize, exclude_self=exclude_self
        )
        assert ours.dtype == dtype
        assert_close(ours, K @ weights)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 70), st.integers(0, 90), st.integers(1, 9), st.integers(0, 19), st.integers(1, 3))
def test_any_shape(m, n, d, columns, threads):
    X, Y = clouds(m, n, d)
    W, log_weights, exponents = noise(n, columns), 30 * noise(n), -2 * cdist(X, Y, "sqeuclidean")
    with hmlp.options(threads=threads, blocking=TINY):
        assert_close(kernel_matrix(X, Y, gamma=2), np.exp(exponents))
        assert_close(kernel_sum(X, Y, W, gamma=2), np.exp(exponents) @ W)
        logs = kernel_logsumexp(X, Y, log_weights, gamma=2)
        assert_close(logs, np.logaddexp.reduce(exponents + log_weights, axis=1, initial=-np.inf))
        scaled = kernel_sum(X, Y, W, log_weights=log_weights, gamma=2)
        assert_close(scaled, np.exp(exponents + log_weights) @ W, 1e-12)


def test_points_without_coordinates():
    assert kernel_sum(np.empty((2, 0)), np.empty((3, 0))).tolist() == [3, 3]
    assert kernel_matrix(np.empty((1, 0)), kernel="cosine").tolist() == [[0]]


@pytest.mark.parametrize(
    ("points", "weights", "result"),
    [
        ("f4", "f8", "f8"),
        ("f4", "i1", "f4"),
        ("f4", "i8", "f8"),
        ("f4", "?", "f4"),
        ("f4", "c8", "c8"),
        ("f8", "c8", "c16"),
        ("u1", "f4", "f8"),
        ("?", "i4", "f8"),
        ("f2", "f2", "f2"),
        (">f4", ">f4", "f4"),
    ],
)
def test_types(points, weights, result):
    X, Y = ((4 * cloud).astype(points) for cloud in clouds())
    W = 3 * noise(len(Y), 2)
    W = (W + 1j * W[::-1] if weights[0] == "c" else W).astype(weights)
    K, tolerance = dense(X, Y, "rbf"), 1e-3 if result == "f2" else None
    for w in (W, W[:, 0]):
        ours = kernel_sum(X, Y, w)
        assert ours.dtype == result
        assert_close(ours, K @ w, tolerance)
    assert_close(kernel_sum(X, Y, W, normalize=True), K @ W / K.sum(axis=1)[:, None], tolerance)


def test_layouts_and_containers():
    pandas = pytest.importorskip("pandas")
    X, Y = clouds()
    W = noise(len(Y), 3)
    expected = kernel_sum(X, Y, W)
    for change in (
        np.asfortranarray,
        np.ndarray.tolist,
        pandas.DataFrame,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f8"),
    ):
        np.testing.assert_array_equal(kernel_sum(change(X), change(Y), change(W)), expected)


def test_out():
    X = clouds(m=9, d=9)[0]
    expected = kernel_matrix(X)
    whole = np.full((9, 18), np.nan)
    out = whole[::-1, ::2]
    assert kernel_matrix(X, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert np.isnan(whole[:, 1::2]).all()
    with hmlp.options(blocking=TINY):
        np.testing.assert_array_equal(kernel_matrix(X, out=X), expected)


@pytest.mark.parametrize(("dtype", "start"), [(f4, 8192), (f8, 2**27)])
@pytest.mark.parametrize("d", [1, 300])
def test_no_cancellation(dtype, start, d):
    X = np.full((40, d), start, dtype)
    X[1:, 0] += 1
    K = kernel_matrix(X, gamma=1)
    assert K[0, 0] == K[1, 2] == 1
    assert K[0, 1] == pytest.approx(math.exp(-1), rel=4 * float(np.finfo(dtype).eps))
    assert kernel_sum(X, gamma=1)[0] == pytest.approx(1 + 39 / math.e, rel=1e-6)


@pytest.mark.parametrize(("dtype", "size"), [(f4, 1e30), (f4, 1e-30), (f8, 1e200), (f8, 1e-200)])
def test_squares_beyond_the_dtype(dtype, size):
    X, origin = np.array([[3 * size, 4 * size]], dtype), np.zeros((1, 2), dtype)
    expected = {
        "coulomb": (1 / (5 * size), {}),
        "exponential": (math.exp(-5), {"gamma": 1 / size}),
        "multiquadric": (26**0.5, {"gamma": 1 / size}),
        "quartic": (0.75**2, {"gamma": 0.1 / size}),
    }
    for kernel, (value, params) in expected.items():
        assert kernel_matrix(X, origin, kernel, **params)[0, 0] == pytest.approx(value, rel=2e-6, abs=0)
    assert kernel_matrix(X, X[:, ::-1], "cosine")[0, 0] == pytest.approx(24 / 25)
    if size > 1:
        assert kernel_matrix(X, origin, "multiquadric")[0, 0] == pytest.approx(5 * size)
        assert kernel_matrix(X, origin, "matern", nu=2.5)[0, 0] == 0
        assert kernel_logsumexp(X, origin, None, "matern", nu=2.5)[0] == pytest.approx(-(5**1.5) * size)
        assert kernel_logsumexp(X, origin, gamma=1 / size)[0] == pytest.approx(-25 * size)


def test_a_million_equal_terms():
    Y, w = np.zeros((10**6, 1), f4), np.full((10**6, 2), 0.1, f4)
    for X in (Y[:1], Y[:40]):
        np.testing.assert_allclose(kernel_sum(X, Y, w[:, 0]), 1e5, rtol=1e-6)
        np.testing.assert_allclose(kernel_sum(X, Y, w), 1e5, rtol=1e-6)


@pytest.mark.parametrize("d", [1, 8])  # In two passes, and with a running peak.
def test_logsumexp_of_a_long_rising_row(d):
    Y = np.broadcast_to(f4(0), (10**6, d))
    log_weights = np.linspace(-16, -12, len(Y), dtype=f4)
    expected = logsumexp(log_weights.astype(f8))
    for X in (Y[:1], Y[:40]):
        np.testing.assert_allclose(kernel_logsumexp(X, Y, log_weights), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [f4, f8])
def test_far_points(dtype):
    X, Y = column(-100, 100, 0.5, dtype=dtype), column(0, 1 / 128, 1 / 256, dtype=dtype)
    exponents, w = -cdist(X, Y, "sqeuclidean"), np.array([1, 2, 4], dtype)
    assert kernel_sum(X, Y, w)[0] == 0
    np.testing.assert_allclose(kernel_logsumexp(X, Y), logsumexp(exponents, axis=1), rtol=1e-6)
    np.testing.assert_allclose(kernel_sum(X, Y, w, normalize=True), softmax(exponents, axis=1) @ w, rtol=1e-3)
    apart = column(0, 1e6, 3e6, 1e25, dtype=dtype)
    for kernel in ("rbf", "matern"):
        means = kernel_sum(apart, None, np.arange(4, dtype=dtype), kernel, normalize=True, exclude_self=True)
        np.testing.assert_allclose(means, [1, 0, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [f4, f8])
def test_huge_log_weights(dtype):
    def total(Y, weights, log_weights, kernel="rbf", **options):
        weights, log_weights = np.array(weights, dtype), np.array(log_weights, dtype)
        X, Y = column(0, dtype=dtype), column(*Y, dtype=dtype)
        return kernel_sum(X, Y, weights, kernel, log_weights=log_weights, **options)[0]

    beyond = math.ceil(math.log(np.finfo(dtype).max)) + 1
    assert total([100, 0], [3, 4], [10_000, 0]) == pytest.approx(7)
    assert total([0, 0], [0, 4], [10_000, 0]) == 4
    assert total([0], [1e-20], [beyond]) == pytest.approx(math.exp(beyond - 20 * math.log(10)), rel=1e-6)
    assert total([0], [1e20], [-beyond - 30]) == pytest.approx(math.exp(math.log(1e20) - beyond - 30), 1e-6, 0)
    assert total([2**-10], [1], [beyond], "poly", coef0=2**-10, degree=1) == pytest.approx(
        math.exp(beyond - 10 * math.log(2)), rel=1e-6
    )
    assert total([0], [1], [10_000]) == np.inf
    assert total([2, 0], [3, 4], [10_000, 0], "epanechnikov") == 4
    assert total([2, 0], [3, 4], [10_000, 0], "epanechnikov", normalize=True) == 4
    for shared in (1e6, -1e6):
        expected = math.exp(-0.09) / (1 + math.exp(-0.09))
        assert total([0, 0.3], [0, 1], [shared, shared], normalize=True) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("d", [1, 8])
def test_infinite_exponents(d):
    X, nothing = np.eye(2, d, -1), np.full(2, -np.inf)
    assert kernel_logsumexp(X, X, nothing).tolist() == [-np.inf, -np.inf]
    assert kernel_logsumexp(X, X, -nothing).tolist() == [np.inf, np.inf]
    assert kernel_logsumexp(X, X, [-np.inf, 0], gamma=1e9).tolist() == [-1e9, 0]
    assert kernel_logsumexp(X, np.where(X, np.inf, 0), gamma=1).tolist() == [0, -1]


def test_rows_with_nothing_in_them():
    X, nothing = column(0, 1), np.full(2, -np.inf)
    assert kernel_sum(X, X, [1, 2], log_weights=nothing).tolist() == [0, 0]
    assert kernel_logsumexp(X, column(5), kernel="quartic").tolist() == [-np.inf, -np.inf]
    assert np.isnan(kernel_sum(X, X, [1, 2], log_weights=nothing, normalize=True)).all()
    assert np.isnan(kernel_sum(X, column(5), [1], "quartic", normalize=True)).all()
    assert kernel_sum(X, normalize=True).tolist() == [1, 1]


@pytest.mark.parametrize("kernel", ["rbf", "matern", "epanechnikov", "coulomb", "chi2", "cosine"])
def test_nan_reaches_only_its_own_results(kernel):
    X, Y = clouds(d=1)
    X[3] = np.nan
    for result in (kernel_matrix(X, Y, kernel)[:, 0], kernel_logsumexp(X, Y, noise(len(Y)), kernel)):
        assert np.flatnonzero(np.isnan(result)).tolist() == [3]
    assert np.isnan(kernel_logsumexp(Y, X, noise(len(X)), kernel)).all()


@pytest.mark.parametrize("kernel", ["rbf", "multiquadric"])
@pytest.mark.parametrize("normalize", [False, True])
def test_points_that_are_left_out_may_hold_anything(kernel, normalize):
    X, Y, w = column(0, 1), column(np.nan, np.inf, 2, 3, 4), np.array([1, 1, np.nan, 2, 3])
    log_weights = np.array([-np.inf, -np.inf, -np.inf, 0, 1])
    expected = kernel_sum(X, Y[3:], w[3:], kernel, log_weights=log_weights[3:], normalize=normalize)
    assert_close(kernel_sum(X, Y, w, kernel, log_weights=log_weights, normalize=normalize), expected)
    assert_close(kernel_logsumexp(X, Y, log_weights, kernel), kernel_logsumexp(X, Y[3:], log_weights[3:], kernel))
    expected = kernel_sum(X[:1], X[1:], [5], kernel, normalize=normalize)
    for own in (np.inf, np.nan):
        sums = kernel_sum(X, None, [7, 5], kernel, log_weights=[own, 0], normalize=normalize, exclude_self=True)
        assert_close(sums[:1], expected)


@pytest.mark.parametrize("dtype", [f4, f8])
def test_results_in_range_from_steps_that_are_not(dtype):
    huge, origin = np.finfo(dtype).max, column(0, dtype=dtype)
    assert kernel_sum(origin, origin.repeat(4, 0), np.full(4, huge / 2), normalize=True) == huge / 2
    assert kernel_matrix(origin + huge, origin + huge / 3, "additive_chi2")[0, 0] == pytest.approx(-huge / 3)
    for kernel in ("rbf", "matern", "quartic"):
        assert kernel_matrix(origin, origin + huge / 2, kernel, gamma=0) == 1


def test_float32_values_beyond_float32():
    assert kernel_logsumexp(column(1e10, dtype=f4), kernel="poly")[0] == pytest.approx(60 * math.log(10))
    near = column(2**-140, 2**-139, dtype=f4)
    assert kernel_sum(0 * near[:1], near, f4([3, 6]), "coulomb", normalize=True)[0] == pytest.approx(4)


def test_results_do_not_depend_on_threads():
    X, Y = clouds(2, 200_000, 8, f4)
    w = noise(len(Y), dtype=f4)
    results = []
    for threads in (1, 2, 3):
        with hmlp.options(threads=threads):
            results.append([kernel_logsumexp(X, Y, w), kernel_sum(X, Y, w), kernel_sum(X, Y, w, normalize=True)])
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_a_new_gamma_compiles_nothing(monkeypatch):
    X, Y = clouds(dtype=f4)
    w = noise(len(Y), dtype=f4)

    def use(gamma):
        kernel_matrix(X, Y, gamma=gamma)
        kernel_sum(X, Y, w, gamma=gamma)
        kernel_sum(X, Y, w, "matern", gamma=gamma, normalize=True)
        return kernel_logsumexp(X, Y, w, gamma=gamma)

    use(0.3)
    monkeypatch.setattr(compiler.Compiled, "__init__", lambda *_: pytest.fail("a kernel was compiled"))
    for gamma in (None, 0, 1, 2, 0.5, 1e-9, 1e9, np.float32(7), np.int64(3), np.array(4.0)):
        exponents = -(1 / 3 if gamma is None else gamma) * cdist(X, Y, "sqeuclidean")
        assert_close(use(gamma), logsumexp(exponents + w, axis=1))


def test_names_in_any_case():
    X, Y = clouds()
    for name in ("RBF", "Poly", "Additive_Chi2"):
        K = dense(X, Y, name.lower())
        assert_close(kernel_matrix(X, Y, name), K)
        assert_close(kernel_sum(X, Y, kernel=name), K.sum(axis=1))
        assert_close(KernelOperator(X, Y, name) @ np.ones(len(Y)), K.sum(axis=1))


@pytest.mark.parametrize(
    ("kernel", "metric"), [(Metric(lambda x, y: (x - y) ** 2),) * 2, ("linear", "inner_product")], ids=["own", "named"]
)
def test_a_long_float32_sum_has_the_bits_of_cdist(kernel, metric):
    X, Y = clouds(2, 3, 40_000, f4)
    K = kernel_matrix(X, Y, kernel)
    assert K.dtype == f4 and K.tobytes() == hmlp.cdist(X, Y, metric).tobytes()


def test_own_kernel():
    X, Y = clouds()
    scale, heights, W = np.array([1.0, 2, 3]), noise(len(Y)) ** 2, noise(len(Y), 2)
    own = Metric(lambda x, y, p: scale[p] * (x - y) ** 2, opkernel=lambda v, i, j: heights[j] / (1 + i + v))
    K = heights / (1 + np.arange(len(X))[:, None] + cdist(X, Y, "sqeuclidean", w=scale))
    assert_close(kernel_matrix(X, Y, own), K)
    assert_close(kernel_sum(X, Y, W, own), K @ W)
    assert_close(kernel_logsumexp(X, Y, W[:, 0] + 1000, own), np.log(K @ np.exp(W[:, 0])) + 1000)
    assert_close(kernel_sum(X, Y, W, own, normalize=True), K @ W / K.sum(axis=1)[:, None])
    with pytest.raises(IndexError):
        kernel_sum(X, np.r_[Y, Y], kernel=own)


def test_own_exponential_is_summed_in_log_space():
    own, x = Metric(lambda x, y: x * y, opkernel=math.exp), column(10, dtype=f4)
    for y, expected in ((10, 100), (-11, -110)):
        assert kernel_logsumexp(x, column(y, dtype=f4), kernel=own) == expected
        assert kernel_sum(x, column(y, dtype=f4), f4([1]), own, normalize=True) == 1
        assert kernel_sum(x, column(y, dtype=f4), kernel=own, log_weights=f4([-expected])) == 1
    assert kernel_logsumexp(x, column(np.inf, 1, dtype=f4), kernel=own) == np.inf
    assert kernel_logsumexp(x, column(-np.inf, dtype=f4), kernel=own) == -np.inf
    assert np.isnan(kernel_logsumexp(x, column(np.nan, 1, dtype=f4), kernel=own))


@pytest.mark.parametrize(
    "value",
    [
        lambda v: (1 + v) * np.exp(-v) / 3,
        lambda v: np.exp(-v) + 5 * np.exp2(-1.45 * v),
        lambda v: 1 / (1 + np.exp(v)),
        lambda v: np.where(v > 150.2, np.exp(-v), 0),
        lambda v: np.exp(-v) + (v < 0),
        lambda v: np.maximum(np.sqrt(np.exp(-2 * v)), abs(-np.exp(-v)) ** 1.002),
        lambda v: 0.25**v,
        lambda v: np.exp((1j - 1) * v),
    ],
)
def test_own_kernel_made_of_exponentials_far_away(value):
    X, Y, w = column(0, -0.5, dtype=f4), column(150, 150.5, 152, dtype=f4), f4([1, 2, 4])
    own, K = Metric(lambda x, y: abs(x - y), opkernel=value), value(cdist(X, Y))
    assert_close(kernel_sum(X, Y, w, own, normalize=True), K @ w / K.sum(axis=1), 3e-5)
    if K.dtype == f8:
        assert_close(kernel_logsumexp(X, Y, w, own), np.log(K @ np.exp(w)))


@pytest.mark.parametrize(("dtype", "heavy"), [(f4, 1e6), (f4, 1e30), (f8, 1e15)])
@pytest.mark.parametrize("kernel", ["rbf", "matern"])
def test_means_with_log_weights_of_very_different_sizes(dtype, heavy, kernel):
    X, Y = clouds(d=1, dtype=dtype)
    w, log_weights = noise(len(Y), dtype=dtype), heavy + noise(len(Y), dtype=dtype)
    log_weights[0] = 0
    K = dense(X, Y, kernel, gamma=9) * softmax(log_weights.astype(f8))
    means = kernel_sum(X, Y, w, kernel, log_weights=log_weights, normalize=True, gamma=9)
    assert_close(means, K @ w / K.sum(axis=1))


def test_a_heavy_point_out_of_reach_costs_the_others_nothing():
    Y, log_weights = column(0, 0.3, 1e4, dtype=f4), f4([-1e6, -1e6, 0])
    mean = kernel_sum(Y[:1], Y, f4([0, 1, 5]), log_weights=log_weights, normalize=True)
    assert_close(mean, [1 / (1 + math.exp(0.09))])


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "matern", "quartic", "coulomb"])
def test_integers_beyond_float64_keep_their_differences(kernel):
    X, Y = ((4 * points).astype(np.int64) for points in clouds())
    assert_close(kernel_matrix(X + 2**60, Y + 2**60, kernel), dense(X, Y, kernel))


def test_other_kernels_of_integers_beyond_float64():
    assert kernel_matrix([[2**60]], [[2**60 + 1]], "additive_chi2") == -(2.0**-61)
    assert kernel_matrix([[2**60]], [[2]], "linear") == 2.0**61
    assert kernel_matrix([[2**60]], [[2]], "cosine") == 1


def test_float16_overflows_with_a_warning():
    X, w = np.full((1, 384), 20, "f2"), np.ones(1, "f2")
    for call in (
        lambda: kernel_matrix(X, kernel="linear"),
        lambda: kernel_matrix(X, kernel=Metric(lambda x, y: x * y)),
        lambda: kernel_sum(X, X, w, "linear"),
        lambda: KernelOperator(X, kernel="linear") @ w,
    ):
        with pytest.warns(RuntimeWarning, match="overflow encountered.*float32"):
            assert call() == np.inf


def test_out_of_another_dtype():
    X, Y = clouds(dtype=f4)
    assert_close(kernel_matrix(X, Y, out=np.empty((37, 53))), dense(X, Y, "rbf"))
    assert kernel_matrix([[1, 5]], [[3, 2]], Metric(min), out=np.empty((1, 1))) == 3


def test_own_kernel_that_is_infinite_on_the_diagonal():
    X = column(0, 1, 3)
    own = Metric(lambda x, y: abs(x - y), opkernel=lambda v: 1 / v)
    assert_close(kernel_sum(X, None, [6, 12, 18], own, exclude_self=True), [18, 15, 8])
    means = kernel_sum(X, None, [6, 12, 18], own, log_weights=[5, 5, 5], normalize=True, exclude_self=True)
    assert_close(means, [13.5, 10, 9.6])


def test_own_kernel_of_integers():
    X = np.array([[200, 7], [250, 1]], np.uint8)
    own = Metric(min, acc_dtype=np.int32)
    K = kernel_matrix(X, kernel=own)
    assert K.dtype == np.int32 and K.tolist() == [[207, 201], [201, 251]]
    assert kernel_sum(X, kernel=own).tolist() == [408, 452]


def test_own_kernel_that_cannot_be_traced():
    def halvings(v):
        count = 0.0
        while v > 1:
            v, count = v / 2, count + 1
        return count

    with pytest.warns(hmlp.PerformanceWarning):
        total = kernel_sum(column(1, 2), column(4, 16), [1, 10], Metric(np.multiply, opkernel=halvings))
    assert total.tolist() == [42, 53]


def waves(X, Y):
    own = Metric(lambda x, y: x - 2 * y, opkernel=lambda v, i, j: np.exp(1j * v) * (1 + j))
    return own, {}, np.exp(1j * (X.sum(axis=1)[:, None] - 2 * Y.sum(axis=1))) * (1 + np.arange(len(Y)))


def adaptive(X, Y):
    gamma = np.linspace(1, 5, len(Y))
    return "rbf", {"gamma": gamma}, dense(X, Y, "rbf", gamma=gamma)


@pytest.mark.parametrize("case", [waves, adaptive, lambda X, Y: ("cosine", {}, dense(X, Y, "cosine"))])
@pytest.mark.parametrize(("n", "shift"), [(53, 0), (37, 2 - 1j)])
def test_operator_products(case, n, shift):
    X, Y = clouds(37, n)
    kernel, params, K = case(X, Y)
    K = K + shift * np.eye(*K.shape)
    A = KernelOperator(X, Y, kernel, shift=shift, **params)
    assert isinstance(A, LinearOperator) and A.shape == K.shape
    assert A.dtype == (K.dtype if shift or case is waves else f8)
    for ours, matrix in ((A, K), (A.T, K.T), (A.H, K.conj().T), (A.H.T, K.conj())):
        V = noise(matrix.shape[1], 3)
        for v in (V, V[:, 0], V[:, :1], V + 1j * V[::-1]):
            assert_close(ours @ v, matrix @ v)
    assert_close(noise(37) @ A, noise(37) @ K)


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.18.0", reason="older operators take no stacks")
def test_operator_on_stacks():
    X, Y = clouds(37, 40)
    kernel, _, K = waves(X, Y)
    A = KernelOperator(X, Y, kernel)
    for ours, matrix in ((A, K), (A.H, K.conj().T), (KernelOperator(Y, shift=2), dense(Y, Y, "rbf") + 2 * np.eye(40))):
        n = matrix.shape[1]
        for B in (noise(3, n, 2), noise(n, 1, n, n), noise(0, n, 2)):
            assert_close(ours @ B, matrix @ B)
        assert_close(ours.matvec(noise(3, 2, n)), noise(3, 2, n) @ matrix.T)


def test_operator_pickles_nothing_of_one_scipy_version():
    A = KernelOperator([[0.0], [1.0]])
    stored = pickle.dumps(A)
    assert b"_xp" not in stored
    assert_close(pickle.loads(stored).T @ np.ones(2), A @ np.ones(2))


def test_operator_in_solvers():
    X = clouds(m=150)[0]
    A, K, b = KernelOperator(X, shift=0.1, gamma=5), dense(X, X, "rbf", gamma=5) + 0.1 * np.eye(150), noise(150)
    solution, info = cg(A, b, rtol=1e-11)
    assert info == 0
    assert_close(solution, np.linalg.solve(K, b), 1e-8)
    assert_close(eigsh(A, 4, v0=b)[0], np.linalg.eigvalsh(K)[-4:], 1e-10)


def test_operator_keeps_float32_and_pickles():
    X = clouds(dtype=f4)[0]
    A, v = KernelOperator(X, shift=np.float64(0.5)), noise(len(X), dtype=f4)
    assert A.dtype == (A @ v).dtype == f4
    stored = pickle.dumps(A)
    assert b"hmlp." not in stored
    np.testing.assert_array_equal(pickle.loads(stored) @ v, A @ v)


P = np.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: kernel_sum(P[0]), ValueError, r"X\[:, None\]"),
        (lambda: kernel_sum(P, P.T), ValueError, "same number of coordinates"),
        (lambda: kernel_sum(P, P, [1, 2]), ValueError, r"weights must have shape \(3,\) or \(3, r\)"),
        (lambda: kernel_sum(P, P, 1.0), ValueError, "weights must have shape"),
        (lambda: kernel_sum(P, P, np.ones((3, 1, 1))), ValueError, "weights must have shape"),
        (lambda: kernel_sum(P, P, "rbf"), TypeError, "weights holds text"),
        (lambda: kernel_sum(P, P, np.ma.ones(3)), TypeError, "weights is masked"),
        (lambda: kernel_sum(P, log_weights=P), ValueError, "log_weights must have shape"),
        (lambda: kernel_logsumexp(P, P, [1j, 0, 0]), TypeError, "log_weights must be real"),
        (lambda: kernel_sum(P, P[:2], exclude_self=True), ValueError, "exclude_self"),
        (lambda: kernel_sum(P * 1j), TypeError, "X is complex"),
        (lambda: kernel_sum(P, kernel="gauss"), ValueError, "unknown kernel 'gauss' .did you mean 'rbf'"),
        (lambda: kernel_sum(P, kernel=3), TypeError, "hmlp.Metric"),
        (lambda: kernel_sum(P, kernel=3), TypeError, "kernel must be a name"),
        (lambda: kernel_sum(P, sigma=1), TypeError, "no parameter 'sigma'; it takes gamma"),
        (lambda: kernel_sum(P, kernel="coulomb", gamma=1), TypeError, "no parameter 'gamma'"),
        (lambda: kernel_sum(P, kernel=Metric(min), gamma=1), TypeError, "no parameter 'gamma'"),
        (lambda: kernel_sum(P, kernel=Metric(lambda x, y: (x, y))), TypeError, "tuple"),
        (lambda: kernel_logsumexp(P, kernel=Metric(lambda x, y: x * 1j)), TypeError, "complex"),
        (lambda: kernel_sum(P, gamma=-1), ValueError, "gamma must be finite and at least 0"),
        (lambda: kernel_sum(P, gamma=np.nan), ValueError, "gamma must be finite"),
        (lambda: kernel_sum(P, gamma="scale"), TypeError, "gamma"),
        (lambda: kernel_sum(P, gamma=[1, 2]), ValueError, "gamma must have shape"),
        (lambda: kernel_sum(P, gamma=[1, 2, -3]), ValueError, "gamma must be finite"),
        (lambda: kernel_sum(P, kernel="poly", gamma=[1, 2, 3]), TypeError, "gamma must be one real number"),
        (lambda: kernel_sum(P, kernel="matern", nu=2), ValueError, "nu must be"),
        (lambda: kernel_sum(P, [[1, 1], [1, -1]], kernel="chi2"), ValueError, "Y has one in row 1"),
        (lambda: kernel_matrix(P, out=np.empty((3, 2))), ValueError, "out has shape"),
        (lambda: kernel_matrix(P, out=np.empty((3, 3), int)), TypeError, "out has dtype"),
        (lambda: kernel_matrix(np.broadcast_to(0.0, (10**7, 1))), MemoryError, "GiB.*kernel_sum"),
        # Before the pass over the points, which would find them negative.
        (lambda: kernel_matrix(np.broadcast_to(-1.0, (10**7, 1)), kernel="chi2"), MemoryError, "GiB.*kernel_sum"),
        (lambda: kernel_sum(P, gamma=1j), TypeError, "gamma must be one real number"),
        (lambda: KernelOperator(P, P[:2], shift=1), ValueError, "shift needs a square"),
        (lambda: KernelOperator(P, shift=[1, 2, 3]), ValueError, "shift must be one number"),
        (lambda: KernelOperator(P, nu=1), TypeError, "no parameter 'nu'"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_optional_parts_load_on_demand():
    source = """
import sys, hmlp
assert not {"scipy.sparse", "sklearn", "dask"} & sys.modules.keys()
assert hmlp.KernelOperator.__name__ in dir(hmlp) and not hasattr(hmlp, "nothing")
sys.modules["sklearn"] = None
try:
    hmlp.estimators
except ImportError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "hmlp[sklearn]" in run.stdout, run.stderr

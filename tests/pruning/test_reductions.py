"""Reductions over points in few dimensions, which a k-d tree prunes."""

import math

import numpy as np
import pytest

import hmlp
from tests.support.pruning import (
    TREE,
    assert_as_all_pairs,
    assert_same,
    clustered,
    forced,
    on_grid,
    skipping,
    squared_distances,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = on_grid(130), on_grid(600, seed=1)
SQUARES, WEIGHTS = squared_distances(X, Y), on_grid(600, 40, seed=2) - 5
BUMPS = np.maximum(10 - SQUARES, 0)


def square(x, y):
    return np.sum((x - y) ** 2)


def bump(x, y):
    return max(10 - square(x, y), 0.0)


def pruned(f, reduce, X=X, Y=Y, **keywords):
    with skipping():
        return hmlp.pairwise(f, X, Y, reduce, **keywords)


@pytest.mark.parametrize("m", [1, 3, 17, 130])
def test_sum(m):
    assert_same(pruned(bump, "sum", X[:m]), BUMPS[:m].sum(axis=1))


def test_sum_of_bools():
    assert_same(pruned(lambda x, y: square(x, y) < 10, "sum"), (SQUARES < 10).sum(axis=1))


def test_sum_of_short_vectors():
    found = pruned(lambda x, y: x - y if 0 < square(x, y) < 10 else np.zeros(3), "sum")
    assert_same(found, ((X[:, None] - Y) * (SQUARES < 10)[..., None]).sum(axis=1))


def test_sum_of_long_vectors():
    assert_same(pruned(lambda x, y, i, j: bump(x, y) * WEIGHTS[j], "sum"), BUMPS @ WEIGHTS)


def test_sum_of_long_vectors_that_belong_to_both_points():
    found = pruned(lambda x, y, i, j: bump(x, y) * abs(WEIGHTS[j] - WEIGHTS[i]), "sum")
    assert_same(found, (BUMPS[..., None] * abs(WEIGHTS - WEIGHTS[:130, None])).sum(axis=1))


def test_members_with_cut_offs_of_their_own():
    found = pruned(lambda x, y, i, j: (bump(x, y), j if square(x, y) < 20 else 0), "sum")
    assert_same(found, (BUMPS.sum(axis=1), (SQUARES < 20) @ np.arange(600)))


def test_complex_terms():
    charges = WEIGHTS[:, 0] + 1j * WEIGHTS[:, 1]
    charges[5] = complex(0, np.nan)
    with forced():
        found = hmlp.pairwise(lambda x, y, i, j: bump(x, y) * charges[j], X, Y, "sum")
    assert np.isnan(found).all()
    assert_same(
        pruned(lambda x, y, i, j: charges[j] if square(x, y) < 10 and j != 5 else 0, "sum"),
        (SQUARES < 10) @ np.where(np.isnan(charges), 0, charges),
    )


@pytest.mark.parametrize("name", ["min", "max", "argmin", "argmax"])
def test_extremes_with_ties_and_then_with_nan(name):
    assert_same(pruned(square, name), getattr(np, name)(SQUARES, axis=1))
    assert_same(pruned(square, name, X[:2]), getattr(np, name)(SQUARES[:2], axis=1))
    holes = Y.copy()
    holes[[77, 400, 401], [0, 1, 2]] = np.nan
    assert_same(pruned(square, name, Y=holes), getattr(np, name)(squared_distances(X, holes), axis=1))


def test_extremes_of_vectors_and_tuples():
    found = pruned(lambda x, y: (abs(x - y) + square(x, y), -square(x, y)), "argmin")
    assert_same(found, ((abs(X[:, None] - Y) + SQUARES[..., None]).argmin(axis=1), SQUARES.argmax(axis=1)))


def test_extremes_of_integers_and_of_infinities():
    assert_same(pruned(square, "min", X.astype(int), Y.astype(int)), SQUARES.min(axis=1).astype(int))
    found = pruned(lambda x, y: square(x, y) if square(x, y) < 2 else math.inf, "argmin")
    assert_same(found, np.where(SQUARES < 2, SQUARES, np.inf).argmin(axis=1))


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_logsumexp(dtype):
    found = pruned(lambda x, y: -30 * square(x, y), "logsumexp", X.astype(dtype), Y.astype(dtype))
    assert_same(found, np.logaddexp.reduce(-30 * SQUARES, axis=1).astype(dtype), 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("largest", [False, True])
def test_top_k_with_rows_of_mostly_nan(largest):
    with np.errstate(invalid="ignore"):
        values = np.sqrt(2 - SQUARES)
    order = np.argsort(-values if largest else values, kind="stable")[:, :5]
    found = pruned(lambda x, y: np.sqrt(2 - square(x, y)), hmlp.TopK(5, largest))
    assert_same(found, (np.take_along_axis(values, order, 1), order))


def test_top_k_with_nan_in_a_batch_of_one_and_in_one_block():
    f = lambda x, y: np.sqrt(2 - square(x, y))
    assert_as_all_pairs(lambda: hmlp.pairwise(f, [X], [Y], hmlp.TopK(3)))
    assert_as_all_pairs(lambda: hmlp.pairwise(f, X, Y, hmlp.TopK(3), blocks=[(slice(None, None, -1), slice(None))]))


@pytest.mark.parametrize("edges", [[0, 3, 6, 9], [1, 2, 2, 11]])
def test_histogram(edges):
    assert_same(pruned(square, hmlp.Histogram(edges)), np.histogram(SQUARES, edges)[0])


def test_weighted_histogram_of_half_the_pairs_in_a_box():
    found = pruned(
        lambda x, y, i, j: (square(x, y), WEIGHTS[j, 0]),
        hmlp.Histogram([0, 2, 5]),
        Y,
        None,
        mask=lambda i, j: i < j,
        boxsize=16,
    )
    i, j = np.triu_indices(600, 1)
    gaps = abs(Y[i] - Y[j])
    assert_same(
        found, np.histogram((np.minimum(gaps, 16 - gaps) ** 2).sum(axis=1), [0, 2, 5], weights=WEIGHTS[j, 0])[0]
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("columns", [0, slice(None)])
def test_zero_times_a_far_weight_that_is_not_finite(value, columns):
    weights = WEIGHTS.copy()
    weights[300, 0] = value
    weights = weights[:, columns]
    with forced(), np.errstate(invalid="ignore"):
        found = hmlp.pairwise(lambda x, y, i, j: bump(x, y) * weights[j], X, Y, "sum")
        assert_same(found, np.einsum("ij,j...->i...", BUMPS, weights))


@pytest.mark.parametrize("reduce", ["sum", "max", hmlp.TopK(2, True), hmlp.Histogram([1, 5])], ids=str)
def test_one_far_pair_still_raises(reduce):
    table, far = np.ones(1), np.vstack([Y, [50, 50, 50]])
    f = lambda x, y, i, j: bump(x, y) * table[int(square(x, y) > 3000 and i == 77)]
    pruned(f, reduce)
    with skipping(), pytest.raises(IndexError):
        hmlp.pairwise(f, X, far, reduce)
    assert_as_all_pairs(lambda: hmlp.pairwise(f, X, far, reduce, mask=lambda i, j: i != 77))


@pytest.mark.parametrize("mask", [None, lambda i, j: i != j])
def test_one_far_pair_still_raises_in_a_long_vector(mask):
    far, powers, cuts = np.vstack([Y[:-1], [50, 50, 50]]), np.ones((600, 40), int), np.zeros((130, 40), int)
    powers[599, 7], cuts[77] = 0, 1
    with forced(), pytest.raises(ValueError, match="negative integer powers"):
        hmlp.pairwise(lambda x, y, i, j: bump(x, y) * 2 ** (powers[j] - cuts[i]), X, far, "sum", mask=mask)
    with skipping(), pytest.raises(IndexError):
        hmlp.pairwise(lambda x, y, i, j: bump(x, y) * WEIGHTS[j + (i == 77)], X, far, "sum", mask=mask)


P, Q = clustered(200), clustered(500, seed=1)
W, LOGS = np.random.default_rng(3).normal(size=(500, 5)), np.random.default_rng(4).normal(size=500) * 20
LOGS[::9] = -np.inf
RBF = np.exp(-2e4 * squared_distances(P, Q))


@pytest.mark.parametrize("weights", [None, W[:, 0], W, W * (1 + 2j)], ids=["none", "one", "several", "complex"])
def test_kernel_sum(weights):
    with skipping():
        found = hmlp.kernel_sum(P, Q, weights, gamma=2e4)
    np.testing.assert_allclose(found, RBF.sum(axis=1) if weights is None else RBF @ weights, 1e-9, 1e-300)


def test_kernel_sum_of_no_columns():
    with forced():
        assert hmlp.kernel_sum(P, Q, W[:, :0], gamma=2e4).shape == (200, 0)


OPTIONS = {
    "log_weights": {"log_weights": LOGS},
    "normalize": {"normalize": True},
    "all": {"normalize": True, "log_weights": LOGS, "exclude_self": True, "mask": lambda i, j: j <= i, "boxsize": 1},
    "gammas": {"gamma": np.linspace(1e4, 1e5, 500)},
    "epanechnikov": {"kernel": "epanechnikov", "gamma": 100, "exclude_self": True},
    "quartic": {"kernel": "quartic", "gamma": 100, "normalize": True},
    "matern": {"kernel": "matern", "gamma": 5e3, "nu": 1.5},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_kernel_sum_options(name):
    keywords = {"gamma": 2e4} | OPTIONS[name]
    assert_as_all_pairs(lambda: hmlp.kernel_sum(Q, None, W, **keywords), TREE, 1e-11)


def test_kernel_sum_in_float32():
    P32, Q32 = P.astype("f4"), Q.astype("f4")
    assert_as_all_pairs(lambda: hmlp.kernel_sum(P32, Q32, gamma=2e3), TREE, 1e-5)


def test_kernel_logsumexp_far_from_every_point():
    with skipping():
        found = hmlp.kernel_logsumexp(P + 1, Q, LOGS, gamma=2e4)
    assert_same(found, np.logaddexp.reduce(LOGS - 2e4 * squared_distances(P + 1, Q), axis=1), 1e-12)


def test_an_operator_and_its_transpose_follow_their_points():
    moving, gammas = Q.copy(), np.linspace(1e4, 1e5, 500)
    operator = hmlp.KernelOperator(P, moving, gamma=gammas)
    for _ in range(2):
        matrix = np.exp(-gammas * squared_distances(P, moving))
        with skipping():
            assert_same(operator @ W, matrix @ W, 1e-11)
        with skipping():
            assert_same(operator.T @ W[:200], matrix.T @ W[:200], 1e-11)
        moving[...] = moving[::-1]


def test_estimators():
    pytest.importorskip("sklearn")
    from hmlp.estimators import KernelDensity, KernelRidge, KNeighborsTransformer

    assert_as_all_pairs(lambda: KNeighborsTransformer().fit(Q).transform(P))
    for kernel in ("gaussian", "tophat"):
        density = KernelDensity(bandwidth=0.01, kernel=kernel).fit(Q, sample_weight=abs(W[:, 0]))
        assert_as_all_pairs(lambda density=density: density.score_samples(P), TREE, 1e-11)
    ridge = KernelRidge(kernel="rbf", gamma=2e4).fit(Q, W[:, 0])
    assert_as_all_pairs(lambda: ridge.predict(P), TREE, 1e-11)

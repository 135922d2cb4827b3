"""`blocks`, against the whole matrix in NumPy and a count of how often each pair is listed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import hmlp
from hmlp import Histogram, TopK, kernel_sum, pairwise
from hmlp.programs import function

rng = np.random.default_rng(0)
X, V = rng.integers(-2, 3, (23, 3)) / 2, rng.normal(size=(23, 6))
D = cdist(X, X, "sqeuclidean")
SLICES = [(slice(2, 9), slice(None, None, -3)), (slice(-9, -2, 2), slice(4, 99)), (slice(5, 2), slice(None))]
ARRAYS = [tuple(rng.integers(-20, 12, rng.integers(9), np.int32) for _ in "ij") for _ in range(7)]
MIXED = [*SLICES, *ARRAYS, ([0, 0, 3], range(3)), [[], [1]], np.array([[4, 5], [6, 6]], np.uint64)]


def counted(blocks):
    counts = np.zeros(D.shape, int)
    for rows, columns in blocks:
        np.add.at(counts, np.ix_(np.arange(23)[rows], np.arange(23)[columns]), 1)
    return counts


C = counted(MIXED)


def squared(x, y):
    return np.sum((x - y) ** 2)


@pytest.mark.parametrize("blocks", [SLICES, ARRAYS, MIXED, []])
def test_sums(blocks):
    counts = counted(blocks)
    pairs, pulls = pairwise(lambda x, y, i, j: (100 * i + j, squared(x, y) * V[j]), X, None, "sum", blocks=blocks)
    assert_array_equal(pairs, (counts * np.add.outer(100 * np.arange(23), np.arange(23))).sum(1), strict=True)
    assert_allclose(pulls, (D * counts) @ V, atol=1e-12)
    assert_allclose(kernel_sum(X, None, V, gamma=1, blocks=iter(blocks)), (np.exp(-D) * counts) @ V)


def test_the_other_reductions():
    def reduced(reduce, f=squared):
        return pairwise(f, X, None, reduce, blocks=MIXED)

    assert (C.sum(1) == 0).any() and C.max() > 1
    assert_array_equal(reduced("max"), np.where(C, D, -np.inf).max(1))
    assert_array_equal(reduced("argmin"), np.where(C.any(1), np.where(C, D, np.inf).argmin(1), -1))
    assert_allclose(reduced("logsumexp"), logsumexp(D, 1, C))
    shares = np.exp(D) * C
    means = shares @ V / np.maximum(shares.sum(1, keepdims=True), 1e-300)
    assert_allclose(reduced("softmax", lambda x, y, i, j: (squared(x, y), V[j])), means)
    values, columns = reduced(TopK(4))
    for i in range(23):
        best = sorted((D[i, j], j) for j in np.arange(23).repeat(C[i])) + [(np.inf, -1)] * 4
        assert list(zip(values[i], columns[i], strict=True)) == best[:4]


def test_a_histogram_of_more_blocks_than_run_at_once(monkeypatch):
    monkeypatch.setattr(function, "ALL_BINS", 20)
    found = pairwise(squared, X, None, Histogram([0, 1, 3, 20]), blocks=MIXED)
    assert_array_equal(found, np.histogram(D, [0, 1, 3, 20], weights=C)[0], strict=True)


def test_the_options_of_kernel_sum():
    gamma, logs = np.linspace(1, 2, 23), V[:, 0] + 900
    periodic = (((X[:, None] - X + 0.75) % 1.5 - 0.75) ** 2).sum(2)
    K = np.exp(V[:, 0] - gamma * periodic) * C * ~np.eye(23, dtype=bool) * (np.arange(23) % 5 > 0)
    options = {"gamma": gamma, "exclude_self": True, "blocks": MIXED, "boxsize": 1.5, "mask": lambda i, j: j % 5}
    assert_allclose(kernel_sum(X, None, V[:, 1], log_weights=V[:, 0], **options), K @ V[:, 1])
    with np.errstate(invalid="ignore"):
        means = K @ V / K.sum(1, keepdims=True)
    assert_allclose(kernel_sum(X, None, V, log_weights=logs, normalize=True, **options), means)


def test_a_users_kernel_sees_the_users_indices():
    weighted = hmlp.Metric(lambda x, y: (x - y) ** 2, opkernel=lambda v, i, j: v * V[i, 0] * V[j, 1])
    assert_allclose(kernel_sum(X, kernel=weighted, blocks=MIXED), V[:, 0] * ((D * C) @ V[:, 1]))
    assert_allclose(kernel_sum(X, kernel=squared, blocks=MIXED), (D * C).sum(1))


def test_work_follows_the_pairs_that_are_listed():
    points = np.zeros((10**6, 1), np.float32)
    found = kernel_sum(points, blocks=[(slice(3000), slice(-7, None)), ([-1], slice(None))])
    assert found.dtype == np.float32
    assert_array_equal(found, np.repeat([7, 0, 10**6], [3000, 10**6 - 3001, 1]))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ((np.array([23]), np.array([0])), IndexError),
        (([0], [-24]), IndexError),
        (([0], np.array([2**64 - 1], np.uint64)), IndexError),
        ((np.array([0.0]), np.array([0])), TypeError),
        ((np.ones(23, bool), np.array([0])), TypeError),
        ((slice(0.5), slice(2)), TypeError),
        ((slice(2), slice(0, 2, 0)), ValueError),
        ((0, [1]), ValueError),
        ((np.zeros((1, 1), int), np.array([0])), ValueError),
        (([0], [0], [0]), TypeError),
        (slice(2), TypeError),
    ],
)
def test_a_bad_block_is_named(bad, error):
    for good in (SLICES[0], ARRAYS[0]):
        with pytest.raises(error, match=r"blocks\[1\]"):
            kernel_sum(X, blocks=[good, bad])


def test_what_takes_no_blocks():
    with pytest.raises(TypeError, match="blocks must be a sequence"):
        pairwise(squared, X, None, "sum", blocks=3)
    with pytest.raises(ValueError, match="blocks needs a reduce"):
        pairwise(squared, X, blocks=[])
    for call in (lambda: pairwise(squared, [X], X, "sum", blocks=[]), lambda: kernel_sum(X[None], blocks=[])):
        with pytest.raises(ValueError, match="blocks cannot be combined with a batch"):
            call()


def test_explain_speaks_of_the_blocks():
    plan = hmlp.explain(kernel_sum, X, blocks=SLICES)
    assert not plan.skips and "blocks" in plan.skipping

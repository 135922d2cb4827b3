"""`mask`, against the whole matrix in NumPy with its masked entries taken out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import hmlp
from hmlp import Histogram, TopK, gkrm, opN, opT, pairwise

rng = np.random.default_rng(0)
X, Y, V = rng.normal(size=(37, 3)), rng.normal(size=(45, 3)), rng.normal(size=(45, 7))
M = rng.random((37, 45)) < 0.4
M[5], M[6], M[:, 9] = False, np.arange(45) == 3, False  # A row without pairs, one with one, and an unused column.
D = cdist(X, Y)
POISONED = np.where(np.arange(45)[:, None] == 9, np.nan, Y)


def allowed(i, j):
    return M[i, j]


def distance(x, y):
    return np.linalg.norm(x - y)


def nearest(distances, kept, k):
    distances = np.where(kept, distances, np.inf)
    order = np.argsort(distances, axis=-1, kind="stable")[..., :k]
    found = np.take_along_axis(distances, order, -1)
    return found, np.where(np.isinf(found), -1, order)


def assert_neighbours(found, expected):
    assert_allclose(found[0], expected[0])
    assert_array_equal(found[1], expected[1])


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("sum", (D * M).sum(1)),
        ("max", np.where(M, D, -np.inf).max(1)),
        ("argmin", nearest(D, M, 1)[1][:, 0]),
        ("logsumexp", logsumexp(np.where(M, D, -np.inf), axis=1)),
        (Histogram([0, 1, 2, 9]), np.histogram(D[M], [0, 1, 2, 9])[0]),
    ],
)
def test_a_masked_nan_enters_no_reduction(reduce, expected):
    for function in (pairwise, hmlp.pairwise_ref):
        assert_allclose(function(distance, X, POISONED, reduce, mask=allowed), expected)


@pytest.mark.parametrize("unused", [1.0, np.nan])
def test_vectors(unused):
    W = V.copy()
    W[9] = unused
    assert_allclose(pairwise(lambda x, y, i, j: distance(x, y) * W[j], X, POISONED, "sum", mask=allowed), (D * M) @ V)
    shares = np.exp(D) * M
    means = shares @ V / np.maximum(shares.sum(1, keepdims=True), 1e-300)
    assert_allclose(pairwise(lambda x, y, i, j: (distance(x, y), W[j]), X, POISONED, "softmax", mask=allowed), means)
    assert_allclose(hmlp.kernel_sum(X, POISONED, W, gamma=1, mask=allowed), (np.exp(-(D**2)) * M) @ V)


def test_missing_neighbours_follow_real_nans_and_have_the_worst_value():
    values, columns = pairwise(lambda x, y: y[0], [[0.0]], [[np.nan], [1], [2]], TopK(3), mask=lambda i, j: j != 1)
    assert_array_equal(values, [[2, np.nan, np.inf]])
    assert columns.tolist() == [[2, 0, -1]]
    for largest, worst in ((False, 2**63 - 1), (True, -(2**63))):
        found = pairwise(lambda x, y: y[0], [[0]], [[4], [2**60]], TopK(2, largest), mask=lambda i, j: j != 1)
        assert [each.tolist() for each in found] == [[[4, worst]], [[0, -1]]]
    found = hmlp.knn([[0]], [[4], [1]], 2, hmlp.Metric(lambda x, y: abs(x - y)), mask=lambda i, j: j != 1)
    assert [each.tolist() for each in found] == [[[4, 2**63 - 1]], [[0, -1]]]


def test_only_pairs_that_exist_raise():
    A, B, short = np.array([[4.0], [1.0]]), np.array([[0.0], [2.0]]), np.ones(1)

    def add_quotient(c, x):
        return c + 6 // int(x + 3)

    calls = [
        lambda mask: pairwise(lambda x, y: 6 // int(x[0] - y[0] + 1), A, B, "sum", mask=mask),
        lambda mask: gkrm(opN, opT, A, B, op2=lambda a, b: 6 // int(a - b + 1), mask=mask),
        lambda mask: gkrm(opN, opT, A, B, op2=lambda a, b: a - 2 * b, opreduce=add_quotient, init_c=2.0, mask=mask),
    ]
    for call, expected in zip(calls, [[3, 3], [3, 3], [4, 3]], strict=True):
        assert_allclose(call(lambda i, j: i + j < 2), expected)
        with pytest.raises(ZeroDivisionError):
            call(lambda i, j: i + j < 3)
    with pytest.raises(IndexError, match="mask"):
        calls[0](lambda i, j: short[j] > 5)


@pytest.mark.parametrize("gkrm", [gkrm, hmlp.gkrm_ref])
def test_gkrm(gkrm):
    assert_allclose(gkrm(opN, opT, X, POISONED, mask=allowed), (X @ Y.T * M).sum(1))
    assert_allclose(gkrm(opN, opT, X, Y, opreduce=min, mask=allowed), np.where(M, X @ Y.T, np.inf).min(1))
    assert_allclose(gkrm(opN, opN, X, Y[0], mask=lambda i, j: i % 3), (X @ Y[0])[np.arange(37) % 3 > 0].sum())
    expected = [(X @ Y[: n + 1].T).sum(1) for n in range(2)]
    for A, B in (([X, X], [Y, Y]), (np.stack([X, X]), Y)):
        assert_allclose(gkrm(opN, opT, A, B, mask=lambda i, j, batch: j <= batch), expected)
    assert hmlp.explain(hmlp.gkrm, opN, opT, X, Y, mask=allowed).vectorized


def test_a_mask_may_overlap_out():
    out = np.arange(37.0) % 2
    expected = (X @ Y.T).sum(1) * out[::-1]
    assert_allclose(gkrm(opN, opT, X, Y, out=out, mask=lambda i, j: out[36 - i]), expected)


def test_a_mask_that_cannot_be_traced():
    def has_odd_steps(i, j):
        steps = 0
        while j > 0:
            j, steps = j // 2, steps + 1
        return 256 * (steps % 2)

    with pytest.warns(hmlp.PerformanceWarning, match="mask"):
        found = pairwise(distance, X, Y, "sum", mask=has_odd_steps)
    assert_allclose(found, D @ [j.bit_length() % 2 for j in range(45)])


def test_an_opkernel_that_cannot_be_traced_is_not_called_for_a_masked_pair():
    def halvings(v, i, j):
        if j == 0:
            raise KeyError("masked")
        if v < 0:
            raise ValueError("negative")
        count = 0
        while v >= 1:
            v, count = v / 2, count + 1
        return count

    with pytest.warns(hmlp.PerformanceWarning):
        assert gkrm(opN, opN, [[1.0]], [[9.0, 4, 2]], opkernel=halvings, mask=lambda i, j: j > 0) == 5
        with pytest.raises(ValueError, match="negative"):
            gkrm(opN, opN, [[1.0]], [[9.0, 4, -2]], opkernel=halvings, mask=lambda i, j: j > 0)


@pytest.mark.parametrize("unused", [1e300, np.nan])
def test_a_masked_log_weight_disturbs_no_row(unused):
    logs = V[:, 0].copy()
    K = np.exp(logs - D**2) * M
    logs[9] = unused
    options = {"log_weights": logs, "gamma": 1, "mask": allowed}
    assert_allclose(hmlp.kernel_sum(X, Y, V, **options), K @ V)
    with np.errstate(all="ignore"):
        means, totals = K @ V / K.sum(1, keepdims=True), np.log(K.sum(1))
    assert_allclose(hmlp.kernel_sum(X, Y, V, normalize=True, **options), means)
    assert_allclose(hmlp.kernel_logsumexp(X, Y, **options), totals)


def test_a_masked_infinite_weight_does_not_rescale_tiny_ones():
    points, weights = np.zeros((3, 1), np.float32), np.float32([1e-36, 3e-36, np.inf])
    assert_allclose(hmlp.kernel_sum(points, None, weights, normalize=True, mask=lambda i, j: j < 2), 2e-36, rtol=1e-6)


def test_neighbours():
    index = hmlp.Neighbors(Y)
    for found in (hmlp.knn(X, Y, 4, mask=allowed), index.knn(X, 4, mask=allowed)):
        assert_neighbours(found, nearest(D, M, 4))
    for graph in (hmlp.radius_neighbors(X, Y, radius=2, mask=allowed), index.radius(X, 2, mask=allowed)):
        assert_allclose(graph.toarray(), D * (M & (D <= 2)))
    products, indices = hmlp.knn(X, Y, 4, "inner_product", mask=allowed)
    assert_neighbours((-products, indices), nearest(-X @ Y.T, M, 4))


def test_batches_give_the_mask_their_own_indices():
    sets = [X[:9], X[9:30].astype(np.float32), X[30:]]

    def window(i, j, batch):
        return 0 < j - i <= batch + 1

    sums, kernel_sums = pairwise(distance, sets, None, "sum", mask=window), hmlp.kernel_sum(sets, gamma=1, mask=window)
    searches = [hmlp.knn(sets, k=2, mask=window), hmlp.knn(sets, None, 2, "seuclidean", V=[1, 1, 1], mask=window)]
    for batch, points in enumerate(sets):
        distances = cdist(points, points)
        kept = np.tril(np.triu(np.ones_like(distances, bool), 1), batch + 1)
        assert_allclose(sums[batch], (distances * kept).sum(1), rtol=1e-6)
        assert_allclose(kernel_sums[batch], (np.exp(-(distances**2)) * kept).sum(1))
        for found in searches:
            assert_neighbours(found[batch], nearest(distances, kept, 2))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (M, r"lambda i, j: M\[i, j\]"),
        (lambda i: i, r"mask must take \(i, j\)"),
        (lambda i, j: (i, j), "mask.*tuple"),
        (lambda x, y: x[0] < y[0], "a mask is given the row numbers"),
    ],
)
def test_bad_masks(mask, message):
    with pytest.raises(TypeError, match=message):
        pairwise(distance, X, Y, "sum", mask=mask)


def test_a_matrix_takes_no_mask():
    with pytest.raises(ValueError, match="mask needs a reduce"):
        pairwise(distance, X, Y, mask=allowed)

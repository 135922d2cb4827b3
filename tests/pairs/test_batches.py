"""Stacks and ragged lists of point sets give what one call for each member gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import distance
from scipy.special import logsumexp, softmax

import hmlp
from hmlp.gkmx.settings import Blocking
from hmlp.pairs import measure

D = 3
LAYOUTS = ["lists", "list and set", "set and list", "stacks", "stack and set", "set and stack", "crossed", "repeated"]


def spelt(x, y):
    return abs(x - y).sum() / (1 + x @ x)


@st.composite
def batches(draw, least=0):
    """X and Y, the batch's shape (None for a list), and each member's points."""
    layout, rng = draw(st.sampled_from(LAYOUTS)), np.random.default_rng(draw(st.integers(0, 99)))
    size = st.sampled_from([n for n in (0, 1, 5, 9, 20, 300) if n >= least])
    count, (m, n) = draw(st.integers(1, 4)), draw(st.tuples(size, size))
    if "list" in layout:
        X, Y = ([rng.random((draw(size), D)) for _ in range(count)] for _ in range(2))
        X, Y = X[0] if layout.startswith("set") else X, Y[0] if layout.endswith("set") else Y
        each = lambda points: points if isinstance(points, list) else [points] * count
        return X, Y, None, list(zip(each(X), each(Y), strict=True))
    axes = {"stack and set": [(count,), ()], "set and stack": [(), (count,)], "crossed": [(count, 1), (2,)]}
    x_axes, y_axes = axes.get(layout, [(count,), (count,)])
    X, Y, shape = rng.random((*x_axes, m, D)), rng.random((*y_axes, n, D)), np.broadcast_shapes(x_axes, y_axes)
    if layout == "repeated":
        X, Y = np.broadcast_to(X[0], X.shape), np.broadcast_to(Y[0], Y.shape)
    x, y = np.broadcast_to(X, (*shape, m, D)), np.broadcast_to(Y, (*shape, n, D))
    return X, Y, shape, [(x[at], y[at]) for at in np.ndindex(shape)]


def members_of(result, shape):
    """A result as a list with one entry for each member."""
    if shape is None:
        assert isinstance(result, list)
        return result
    if isinstance(result, tuple):
        return list(zip(*(members_of(part, shape) for part in result), strict=True))
    assert result.shape[: len(shape)] == shape
    return [result[at] for at in np.ndindex(shape)]


def check(result, shape, expected):
    for ours, theirs in zip(members_of(result, shape), expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert_allclose(ours, theirs, 1e-11, 1e-13)


def sets_of(points):
    if isinstance(points, list):
        return None, points
    return points.shape[:-2], [points[at] for at in np.ndindex(points.shape[:-2])]


def tiny_blocks():
    return hmlp.options(blocking=Blocking(mc=4, nc=8, kc=2), threads=2)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", spelt])
@settings(max_examples=25)
@given(batches())
def test_cdist(metric, batch):
    X, Y, shape, members = batch
    with tiny_blocks():
        check(hmlp.cdist(X, Y, metric), shape, [distance.cdist(x, y, metric) for x, y in members])


@settings(max_examples=25)
@given(batches(least=1))
def test_pdist(batch):
    X = batch[0] if np.ndim(batch[0][0]) > 1 else batch[1]
    shape, sets = sets_of(X)
    with tiny_blocks():
        check(hmlp.pdist(X, "chebyshev"), shape, [distance.pdist(x, "chebyshev") for x in sets])


def nearest(distances, k):
    indices = distances.argsort(axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, indices, 1), indices


@pytest.mark.parametrize("metric", ["euclidean", spelt])
@settings(max_examples=20)
@given(batches(least=5))
def test_knn(metric, batch):
    X, Y, shape, members = batch
    with tiny_blocks():
        check(hmlp.knn(X, Y, 3, metric), shape, [nearest(distance.cdist(x, y, metric), 3) for x, y in members])
        X = X if np.ndim(X[0]) > 1 else Y
        shape, sets = sets_of(X)
        others = [distance.cdist(x, x, metric) + np.diag(np.full(len(x), np.inf)) for x in sets]
        check(hmlp.knn(X, k=4, metric=metric), shape, [nearest(each, 4) for each in others])


@settings(max_examples=25)
@given(batches(least=1))
def test_kernels(batch):
    X, Y, shape, members = batch

    def along_y(function):
        return list(map(function, Y)) if isinstance(Y, list) else function(Y)

    weights, logs, gamma = (lambda y: np.sin(9 * y)), (lambda y: 900 * y[..., 0]), (lambda y: 1 + y[..., 1])
    exponents = [(-gamma(y) * distance.cdist(x, y, "sqeuclidean"), y) for x, y in members]
    options = {"gamma": along_y(gamma)}
    with tiny_blocks():
        check(hmlp.kernel_matrix(X, Y, **options), shape, [np.exp(e) for e, _ in exponents])
        check(hmlp.kernel_sum(X, Y, along_y(weights), **options), shape, [np.exp(e) @ weights(y) for e, y in exponents])
        means = hmlp.kernel_sum(X, Y, along_y(weights), log_weights=along_y(logs), normalize=True, **options)
        check(means, shape, [softmax(e + logs(y), axis=1) @ weights(y) for e, y in exponents])
        totals = hmlp.kernel_logsumexp(X, Y, along_y(logs), **options)
        check(totals, shape, [logsumexp(e + logs(y), axis=1) for e, y in exponents])


rng = np.random.default_rng(0)
STACK, LIST = rng.random((3, 9, D)), [rng.random((n, D)) for n in (9, 300, 6)]


def test_repeated_points_may_have_weights_of_their_own():
    repeated, weights = np.broadcast_to(STACK[0], STACK.shape), rng.random((3, 9))
    K = distance.cdist(STACK[0], STACK[0], spelt)
    assert_allclose(hmlp.kernel_sum(repeated, None, weights, spelt), weights @ K.T)
    assert_allclose(hmlp.kernel_sum(repeated, None, weights[0], spelt), np.tile(K @ weights[0], (3, 1)))


def test_exclude_self_pairs_each_members_own_rows():
    expected = [np.exp(-distance.cdist(x, x, "sqeuclidean")).sum(axis=1) - 1 for x in LIST]
    check(hmlp.kernel_sum(LIST, exclude_self=True, gamma=1), None, expected)


def test_a_metric_sees_each_members_own_indices():
    bias = rng.random((9, 300))
    metric = hmlp.Metric(lambda x, y: x * y, opkernel=lambda v, i, j: (v + bias[i, j], j))
    expected = [(STACK[0] @ y.T + bias[:, : len(y)], np.tile(np.arange(len(y)), (9, 1))) for y in LIST]
    check(hmlp.cdist(STACK[0], LIST, metric), None, expected)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "cityblock"])
def test_members_that_go_alone_have_their_own_estimates(metric, monkeypatch):
    monkeypatch.setattr(measure, "_LARGE_MEMBER", 1)
    far = [x * 10.0**n + 1e3 * n for n, x in enumerate(LIST)]
    for x, ours in zip(far, hmlp.pdist(far, metric), strict=True):
        assert_allclose(ours, distance.pdist(x, metric), 1e-9)
    for x, (_, indices) in zip(far, hmlp.knn(far, k=2, metric=metric), strict=True):
        assert_array_equal(indices, distance.squareform(distance.pdist(x, metric)).argsort(axis=1)[:, 1:3])
    check(hmlp.cdist(STACK, LIST[0], metric), (3,), [distance.cdist(x, LIST[0], metric) for x in STACK])


@pytest.mark.parametrize("reduce", ["argmin", hmlp.TopK(1), hmlp.Histogram([0, 1, 2, 99])])
@settings(max_examples=12)
@given(batches(least=1))
def test_members_that_go_alone_keep_their_numbers(reduce, batch):
    X, Y, shape, _ = batch
    f = lambda x, y, i, j, batch: abs(x - y).sum() * (batch + 2) + i % 2
    options = {"mask": lambda i, j, batch: (j + batch) % 3 > 0, "boxsize": 0.75}
    together = hmlp.pairwise(f, X, Y, reduce, **options), hmlp.knn(X, Y, 1, spelt, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hmlp.programs.batches.WORTH_A_TREE", 1)
        alone = hmlp.pairwise(f, X, Y, reduce, **options), hmlp.knn(X, Y, 1, spelt, **options)
    for ours, expected in zip(alone, together, strict=True):
        assert type(ours) is type(expected)
        check(ours, shape, members_of(expected, shape))


def test_large_members_skip_pairs():
    clouds = [np.random.default_rng(n).random((n, D)) for n in (20_000, 30_000)]
    taxi = lambda x, y: abs(x - y).sum()
    assert hmlp.explain(hmlp.pairwise, taxi, clouds, clouds[::-1], "min").skips
    assert hmlp.explain(hmlp.knn, clouds, metric=taxi).skips


@pytest.mark.parametrize("order", "CF")
def test_out(order):
    expected = [distance.cdist(x, x) for x in STACK]
    out = np.full((3, 9, 9), np.nan, order=order)
    assert hmlp.cdist(STACK, out=out) is out
    check(out, (3,), expected)
    outs = [np.full((9, 9), np.nan, order=order) for _ in STACK]
    assert hmlp.cdist(list(STACK), out=outs) is outs
    check(outs, None, expected)


def test_out_may_be_the_points():
    square = rng.random((4, D, D))
    expected = [distance.cdist(x, x, "seuclidean", V=np.ones(D)) for x in square[::-1]]
    check(hmlp.cdist(square[::-1], metric="seuclidean", V=np.ones(D), out=square), (4,), expected)


def test_empty_batches():
    for function in (hmlp.cdist, hmlp.pdist, hmlp.knn, hmlp.kernel_matrix, hmlp.kernel_sum, hmlp.kernel_logsumexp):
        assert function([]) == []
    assert hmlp.cdist(STACK[:0]).shape == hmlp.kernel_matrix(STACK[:0]).shape == (0, 9, 9)
    assert hmlp.pdist(STACK[:0]).shape == (0, 36)
    assert hmlp.knn(STACK[:0], k=2)[1].shape == (0, 9, 2)
    assert hmlp.kernel_sum(STACK[:0]).shape == (0, 9)
    assert_array_equal(hmlp.kernel_sum(LIST[0], [LIST[1][:0], LIST[1]])[0], np.zeros(9))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hmlp.cdist(LIST, LIST[:2]), ValueError, "batches do not match"),
        (lambda: hmlp.cdist(STACK, STACK[:2]), ValueError, "do not broadcast"),
        (lambda: hmlp.cdist(STACK, STACK[..., :2]), ValueError, "same number of coordinates"),
        (lambda: hmlp.cdist(LIST, out=np.empty((3, 9, 9))), TypeError, "out must be a list of 3"),
        (lambda: hmlp.cdist(STACK, out=np.empty((9, 9))), ValueError, "out has shape"),
        (lambda: hmlp.knn(LIST, k=6), ValueError, "k is 6, but .* only 5"),
        (lambda: hmlp.knn([LIST[0], LIST[2] * np.nan]), ValueError, "(?s)NaN in row 9.*through all the members"),
        (lambda: hmlp.kernel_sum(LIST, weights=np.ones(9)), ValueError, "weights must be a list of 3"),
        (lambda: hmlp.kernel_sum(LIST, weights=[np.ones(9)] * 3), ValueError, r"weights\[1\] must have shape \(300,\)"),
        (lambda: hmlp.kernel_sum(STACK, weights=np.ones((9, 2))), ValueError, r"weights must have shape \(3, 9\)"),
        (lambda: hmlp.kernel_sum(LIST, LIST[::-1], exclude_self=True), ValueError, "9 rows and Y has 6"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""Masks that skip pairs: inside a descent in few dimensions, and as ranges of columns in many."""

import numpy as np
import pytest

import hmlp
from hmlp.pruning import sinks
from tests.support.pruning import MASK, SORTED, assert_as_all_pairs, assert_same, forced, on_grid, skipping

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

M, N = 203, 333
RNG = np.random.default_rng(0)
LABELS, ALLOWED, TABLE = RNG.integers(0, 9, N), RNG.random(N) < 0.05, RNG.random((11, 11)) < 0.3
RISING, HUGE, TIMES = np.sort(LABELS), LABELS + 2**62, np.where(LABELS == 0, np.nan, RNG.random(N))
VALUES = on_grid(N, 24, seed=5)
MASKS = {
    "causal": (lambda i, j: j <= i, MASK),
    "band": (lambda i, j: abs(i - j) < 5, MASK),
    "rising": (lambda i, j: RISING[i] == RISING[j], MASK),
    "table": (lambda i, j: TABLE[i // 32, j // 32], MASK),
    "empty": (lambda i, j: j > i + N, MASK),
    "rows": (lambda i, j: ALLOWED[i], SORTED),
    "labels": (lambda i, j: HUGE[i] == HUGE[j], SORTED),
    "allowed": (lambda i, j: ALLOWED[j], SORTED),
    "nan": (lambda i, j: ~(TIMES[j] >= TIMES[i]), SORTED),
}


def exists(mask, m=M, n=N):
    return np.broadcast_to(mask(np.arange(m)[:, None], np.arange(n)), (m, n))


def points(dimension):
    return on_grid(M, dimension), on_grid(N, dimension, seed=1)


def dot(x, y):
    return x @ y


def softmax(scores, is_there, values):
    weights = np.exp(scores - scores.max()) * is_there
    return weights @ values / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)


@pytest.mark.parametrize("dimension", [2, 20])
@pytest.mark.parametrize("name", MASKS)
def test_sums(name, dimension):
    (X, Y), (mask, route) = points(dimension), MASKS[name]
    with skipping(route):
        assert_same(hmlp.pairwise(dot, X, Y, "sum", mask=mask), (X @ Y.T * exists(mask)).sum(axis=1))


def test_a_mask_that_leaves_every_pair():
    X, Y = points(2)
    with forced():
        assert_same(hmlp.pairwise(dot, X, Y, "sum", mask=lambda i, j: j < N), (X @ Y.T).sum(axis=1))


@pytest.mark.parametrize("dimension", [2, 20])
@pytest.mark.parametrize("name", ["band", "labels", "empty"])
@pytest.mark.parametrize("reduce", ["argmax", "logsumexp", hmlp.TopK(6), hmlp.Histogram([0, 50, 600])], ids=str)
def test_other_reductions(reduce, name, dimension):
    (X, Y), (mask, route) = points(dimension), MASKS[name]
    if isinstance(reduce, hmlp.Histogram) and dimension > 16:
        route = MASK
    assert_as_all_pairs(lambda: hmlp.pairwise(dot, X, Y, reduce, mask=mask), route, 1e-13)


@pytest.mark.parametrize("name", ["causal", "labels", "empty"])
def test_attention(name):
    (X, Y), (mask, route) = points(20), MASKS[name]
    with skipping(route):
        found = hmlp.pairwise(lambda q, k, i, j: (q @ k / 64, VALUES[j]), X, Y, "softmax", mask=mask)
    assert_same(found, softmax(X @ Y.T / 64, exists(mask), VALUES), 1e-12)


def test_nan_weights_reach_only_the_rows_that_have_their_pair():
    (X, Y), (mask, route), weights = points(3), MASKS["labels"], VALUES.copy()
    weights[7] = np.nan
    assert_as_all_pairs(lambda: hmlp.kernel_sum(X, Y, weights, mask=mask), route, 1e-12)


def test_a_ragged_batch():
    sets, mask = [on_grid(n, 20, seed=n) for n in (70, 0, 1, 300)], lambda i, j, batch: abs(i - j) <= 2 * batch
    with skipping(MASK):
        found = hmlp.pairwise(dot, sets, None, "sum", mask=mask)
    for batch, P in enumerate(sets):
        is_there = exists(lambda i, j, batch=batch: mask(i, j, batch), len(P), len(P))
        assert_same(found[batch], (P @ P.T * is_there).sum(axis=1))


@pytest.mark.parametrize("reduce", ["argmin", "softmax", hmlp.Histogram([0, 50, 600])], ids=str)
@pytest.mark.parametrize("shares_y", [False, True])
def test_a_stack(reduce, shares_y):
    X = on_grid(300).reshape(3, 100, 3)
    f, Y = (lambda x, y: (x @ y / 64, y)) if reduce == "softmax" else dot, X[0] if shares_y else X
    mask = lambda i, j, batch: j + batch < i
    assert_as_all_pairs(lambda: hmlp.pairwise(f, X, Y, reduce, mask=mask), MASK, 1e-13)


@pytest.mark.parametrize("count", [1, 3])
def test_blocks(count):
    (X, Y), (mask, _), expected = points(2), MASKS["causal"], np.zeros(M)
    blocks = [(RNG.integers(M, size=M), RNG.integers(N, size=N)) for _ in range(count)]
    for rows, columns in blocks:
        np.add.at(expected, rows, (X @ Y.T * exists(mask))[np.ix_(rows, columns)].sum(axis=1))
    with skipping(MASK):
        assert_same(hmlp.pairwise(dot, X, Y, "sum", mask=mask, blocks=blocks), expected)


@pytest.mark.parametrize("dimension", [2, 20])
def test_a_mask_that_raises_for_one_pair(dimension):
    X, Y = points(dimension)
    with forced(MASK), pytest.raises(IndexError):
        hmlp.pairwise(dot, X, Y, "sum", mask=lambda i, j: ALLOWED[(j - i) * (j - i) // 331] and j == i)


@pytest.mark.parametrize("dimension", [2, 20])
def test_gkrm_keeps_the_order_of_an_unknown_reduction(dimension):
    (A, B), (mask, _) = (P.astype(np.int64) for P in points(dimension)), MASKS["labels"]
    expected = np.ones(M, np.int64)
    for column, is_there in zip(B @ A.T, exists(mask).T, strict=True):
        expected = np.where(is_there, (3 * expected + column) % 1009, expected)
    with forced(SORTED) as routes:
        found = hmlp.gkrm("N", "T", A, B, opreduce=lambda c, x: (3 * c + x) % 1009, init_c=1, mask=mask)
    assert routes == [MASK]
    assert_same(found, expected)


@pytest.mark.parametrize("dimension", [2, 20])
@pytest.mark.parametrize("name", ["band", "labels"])
def test_gkrm_into_an_array_that_it_reads(name, dimension):
    (A, B), (mask, route), state = points(dimension), MASKS[name], VALUES[:, 0].copy()
    expected = 7 + (A @ B.T * state * exists(mask)).sum(axis=1)
    with skipping(route):
        hmlp.gkrm("N", "T", A, B, opkernel=lambda v, i, j: v * state[j], init_c=7, mask=mask, out=state[:M])
    assert_same(state[:M], expected)


@pytest.mark.parametrize("dimension", [0, 2, 20])
def test_gkrm_of_tuples_and_of_a_vector(dimension):
    (A, B), (mask, route) = points(dimension), MASKS["labels"]
    keywords = {"opkernel": lambda v, i, j: (v, j), "opreduce": min, "init_c": (np.inf, -1), "mask": mask}
    assert_as_all_pairs(lambda: hmlp.gkrm("N", "T", A, B, **keywords), MASK)
    assert_as_all_pairs(lambda: hmlp.gkrm("N", "T", A[:1], B, mask=mask), route)
    assert_as_all_pairs(lambda: hmlp.gkrm("N", "T", A, B[:1], mask=mask), route)


@pytest.mark.parametrize("threads", [1, 3])
def test_more_runs_than_a_buffer_holds(threads, monkeypatch):
    drains, opened = [], sinks.Runs.open
    monkeypatch.setattr(sinks.Runs, "open", lambda sink, *rest: drains.append(sink.found) or opened(sink, *rest))
    A, B = on_grid(1600, 17).astype("f4"), on_grid(48_000, 17).astype("f4") // 8
    allowed = np.arange(48_000) % 32 == 0
    with skipping(MASK), hmlp.options(threads=threads):
        found = hmlp.gkrm("N", "T", A, B, mask=lambda i, j: allowed[j])
    assert max(sum(map(len, found)) for found in drains) > 2**17
    assert_same(found, A @ B[allowed].sum(axis=0))


@pytest.mark.parametrize(
    "mask", [lambda i, j: abs(i - j) < 300, lambda i, j: i // 352 == j // 352], ids=["band", "segments"]
)
def test_enough_blocks_of_rows_to_be_joined(mask):
    X = on_grid(2203, 17)
    with skipping(MASK):
        found = hmlp.pairwise(lambda x, y: (x @ y) * y, X, None, "sum", mask=mask)
    assert_same(found, (X @ X.T * exists(mask, len(X), len(X))) @ X)

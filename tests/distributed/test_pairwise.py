"""hmlp.distributed.pairwise against `pairwise_ref`, in this process. test_distributed.py runs it on a cluster."""

import math

import dask
import dask.array as da
import numpy as np
import pytest

from hmlp import Histogram, TopK, distributed, pairwise_ref
from hmlp.distributed.shipped import shipped
from hmlp.programs.batches import Batch
from hmlp.programs.program import traced
from tests.support.fuzz_pairwise import Case, arrays_in, compare

pytestmark = pytest.mark.filterwarnings("error")

rng = np.random.default_rng(0)
X, Y = rng.integers(-3, 4, (7, 3)) / 2, rng.integers(-3, 4, (11, 3)) / 2
FOLDS = ["sum", "min", "max", "argmin", "argmax", "logsumexp"]
OF_SCALARS = [None, *FOLDS, TopK(5), TopK(5, largest=True), Histogram([-3, -1, 0, 0.5, 4])]


@pytest.fixture(autouse=True)
def in_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def computed(f, X, Y, reduce, chunks=2):
    """With blocks of Y so short that the tree has two levels."""
    lazy = distributed.pairwise(f, da.from_array(X, 4), Y if Y is None else da.from_array(Y, chunks), reduce)
    (result,) = dask.compute(lazy)
    declared, found = (lazy, result) if isinstance(lazy, tuple) else ([lazy], [result])
    assert [(x.shape, x.dtype) for x in declared] == [(x.shape, x.dtype) for x in found]
    return result


def assert_as_reference(*arguments, rtol=1e-12):
    for found, expected in arrays_in(computed(*arguments), pairwise_ref(*arguments)):
        np.testing.assert_allclose(found, expected, rtol=rtol, strict=True)


def test_random_functions():
    cases = [case for case in map(Case, range(20)) if case.batches == "none" and case.X.size]
    outcomes = [(case, case.outcome(pairwise_ref)) for case in cases]
    outcomes = [(case, expected) for case, expected in outcomes if not isinstance(expected, Exception)]
    assert len(outcomes) >= 5
    for case, expected in outcomes:
        compare(case, computed(case.f, case.X, case.Y, case.reduce, chunks=5), expected)


@pytest.mark.parametrize("reduce", OF_SCALARS, ids=str)
def test_nan_infinities_ties_and_no_points(reduce):
    M = X @ Y.T // 2
    M[0, [3, 8]], M[1, [4, 9]], M[2], M[3], M[4, :9], M[5, :4] = np.nan, np.inf, -np.inf, np.inf, np.nan, -np.inf
    f = lambda x, y, i, j: M[i, j]
    assert_as_reference(f, X, Y, reduce)
    assert_as_reference(f, X[:0], Y, reduce)
    if not isinstance(reduce, TopK):
        assert_as_reference(f, X, Y[:0], reduce)


@pytest.mark.parametrize("reduce", [None, "sum", "argmax"])
def test_tuples_and_vectors_with_global_indices_and_two_widths(reduce):
    V, w = rng.integers(-2, 3, (11, 20)), rng.integers(-2, 3, 11)

    def f(x, y, i, j, batch):
        return x[:2] @ y + w[i] * w[j] + w[j - i], (x[:2] > y) & (i != j), V[j] * (i - j + batch) + V[i]

    assert_as_reference(f, X, Y[:, :2], reduce)


@pytest.mark.parametrize("value", [lambda y: y[0], lambda y: y * 1j], ids=["scalar", "complex vector"])
def test_softmax_of_scores_of_any_size(value):
    S = 400 * (X @ Y.T)
    S[0, [2, 9]], S[1], S[2], S[3, :9], S[4, 6], S[5] = 1e300, -1e300, -math.inf, -math.inf, math.nan, S[5] / 400
    f = lambda x, y, i, j: (S[i, j], value(y + 2))
    assert_as_reference(f, X, Y, "softmax")
    assert_as_reference(f, X, Y[:0], "softmax")


def test_softmax_of_huge_values_and_of_a_nan_without_weight():
    S, v = np.zeros((2, 11)), np.full(11, 1e308)
    f = lambda x, y, i, j: (S[i, j], v[j])
    np.testing.assert_allclose(computed(f, X[:2], Y, "softmax"), [1e308, 1e308])
    S[0], S[1, :2], v[0] = -math.inf, -math.inf, math.nan
    np.testing.assert_array_equal(computed(f, X[:2], Y, "softmax"), [0, math.nan])


def test_a_weighted_histogram_of_one_set():
    w = rng.random(7)
    assert_as_reference(lambda x, y, i, j: (abs(x - y).sum(), w[i] * w[j]), X, None, Histogram(np.arange(7)))


def test_nothing_is_rounded_to_the_results_dtype_before_the_end():
    # As float16, all these products are 1.
    halves = np.float16([[1 + n / 1024, 1 - n / 1024] for n in (1, 2, 3, 4)])
    assert computed(lambda x, y: y[0] * y[1], halves[:1], halves, TopK(2))[1].tolist() == [[3, 2]]
    # Each block's sum is beyond float32, though no run of the engine's is.
    huge = np.float32([1e36, -1e36]).repeat(1024)[:, None]
    assert computed(lambda x, y: y[0], huge[:1], huge, "sum", chunks=1024) == 0


def test_a_float32_sum_over_many_blocks_does_not_drift():
    Y = np.full((10**6, 1), 0.1, np.float32)
    np.testing.assert_allclose(computed(lambda x, y: y[0], Y[:1], Y, "sum", 5000), np.float32([1e5]), 1e-6, strict=True)


def test_an_array_that_is_too_short_raises_only_where_it_is_read():
    w = np.arange(8.0)
    assert_as_reference(lambda x, y, i, j: w[j] if j < 8 else w[i], X, Y, "sum")
    lazy = distributed.pairwise(lambda x, y, i, j: w[j], X, da.from_array(Y, 2), "sum")
    with pytest.raises(IndexError, match=r"shape \(8,\)"):
        lazy.compute()


def test_every_block_gets_one_graph_and_views_of_its_own_rows():
    N, batch = rng.random((11, 40)), Batch(X, Y)
    f = shipped(traced(lambda x, y, i, j: N[i] @ N[j] + (i < j), batch.x, batch.y), 7, 11)
    first, other = f.at(range(2), range(2)).op, f.at(range(4, 7), range(6, 11)).op
    assert first.graph == other.graph
    arrays = [value for value in other.values if isinstance(value, np.ndarray)]
    assert sorted(array.shape for array in arrays) == [(3, 40), (5, 40)]
    assert all(np.shares_memory(array, N) for array in arrays)


A = da.from_array(X, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.dot, A[None]), ValueError, r"X must be 2-D on Dask, but has shape \(1, 7, 3\)"),
        ((np.dot, A, [A, A[:2]]), ValueError, "Y must be 2-D on Dask, but is a list"),
        ((np.dot, A[0]), ValueError, "X must be 2-D"),
        ((lambda x, y: x @ y, A, A, "mean"), ValueError, "reduce must be"),
        ((lambda x, y: x @ y, A, A, TopK(8)), ValueError, "k is 8"),
        ((lambda x, y: x @ y, A, A[:, :2]), ValueError, "length"),
        ((lambda x, y: x @ y, A, A, "softmax"), TypeError, r"\(score, value\)"),
        ((lambda x, y: x - y, A, A, TopK(1)), TypeError, "one scalar"),
        ((lambda x, y: np.sort(x - y), A), TypeError, "f cannot be compiled"),
        ((lambda x, y, i, j: A[j, 0], A), TypeError, "Dask"),
    ],
)
def test_bad_arguments_fail_when_the_graph_is_built(arguments, error, message):
    with pytest.raises(error, match=message):
        distributed.pairwise(*arguments)

"""`shortest_paths` against the textbook loop. SciPy misreads zero weights, so it judges positive ones only."""

import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import NegativeCycleError, floyd_warshall

from hmlp import shortest_paths
from hmlp.semirings import elimination

pytestmark = pytest.mark.filterwarnings("ignore:W has zeros")
inf = np.inf
tiny_blocks = mock.patch.object(elimination, "BLOCK", 8)
many = settings(max_examples=100, deadline=None, derandomize=True)
seeds = st.integers(0, 2**32 - 1)


def textbook(W):
    D = np.array(W, float)
    np.fill_diagonal(D, np.minimum(D.diagonal(), 0))
    for p in range(len(D)):
        D = np.minimum(D, D[:, p, None] + D[p])
    return D


def graph(rng, n, density, weights):
    return np.where(rng.random((n, n)) < density, rng.choice(weights, (n, n)), inf)


def check_routes(W, D, P, rtol=0.0):
    """Walks all routes backwards at once: each must reach its source and have the stated length."""
    n = len(W)
    assert P.dtype == np.int32
    assert_array_equal(P == -9999, np.isinf(D) | np.eye(n, dtype=bool))
    source, at = np.nonzero(np.isfinite(D))
    length = np.zeros(len(at))
    for _ in range(n):
        going = at != source
        before = P[source[going], at[going]]
        length[going] += W[before, at[going]]
        at[going] = before
    assert_array_equal(at, source)
    assert_allclose(length, D[np.isfinite(D)], rtol=rtol)


@many
@given(seeds, st.integers(0, 30), st.sampled_from([0.03, 0.1, 0.5, 1]), st.booleans())
def test_zero_cycles_and_negative_edges(seed, n, density, directed):
    rng = np.random.default_rng(seed)
    W = graph(rng, n, density, [0, 0, 1, 2, 5])
    if directed:  # Heights change no cycle's weight.
        height = rng.integers(-9, 10, n)
        W += height[:, None] - height
    edges, given_W = W if directed else np.minimum(W, W.T), W.copy()
    with tiny_blocks:
        D, P = shortest_paths(W, directed=directed, return_predecessors=True)
        assert_array_equal(shortest_paths(W, directed=directed), D)
    assert_array_equal(W, given_W)
    assert_array_equal(D, textbook(edges))
    check_routes(edges, D, P)


@many
@given(seeds, st.integers(2, 30), st.sampled_from([0.05, 0.2]), st.sampled_from(["f4", "f8"]))
def test_routes_survive_rounding(seed, n, density, dtype):
    W = graph(np.random.default_rng(seed), n, density, [0, 1e-30, 1e-17, 1e-8, 0.1, 0.3, 0.7, 1e9]).astype(dtype)
    W = np.minimum(W, W.T)
    with tiny_blocks:
        D, P = shortest_paths(W, return_predecessors=True)
    assert D.dtype == dtype
    assert_allclose(D, textbook(W), rtol=n * np.finfo(dtype).eps)
    check_routes(W, D, P, rtol=n * np.finfo(dtype).eps)


@many
@given(seeds, st.integers(1, 25))
def test_negative_cycles_of_every_length_are_found(seed, length):
    rng = np.random.default_rng(seed)
    W = graph(rng, 25, 0.2, [30, 40])
    cycle = rng.permutation(25)[:length]
    W[cycle, np.roll(cycle, 1)] = [-length, *[1] * (length - 1)]
    with tiny_blocks:
        with pytest.raises(NegativeCycleError):
            shortest_paths(W)
        W[cycle[0], cycle[-1]] += 1
        assert_array_equal(shortest_paths(W), textbook(W))


def test_agrees_with_scipy_beyond_one_block():
    rng = np.random.default_rng(0)
    W = np.where(rng.random((300, 300)) < 0.01, 0.1 + rng.random((300, 300)), inf)
    D, P = shortest_paths(np.asfortranarray(W), return_predecessors=True)
    want = floyd_warshall(W, return_predecessors=True)
    assert_allclose(D, want[0], rtol=1e-14)
    assert_array_equal(P, want[1])


def test_known_traps():
    assert shortest_paths([[0, 0, 5], [inf, 0, 1e-12], [inf, inf, 0]])[0, 2] == 1e-12
    assert_array_equal(shortest_paths([[7]]), [[0.0]], strict=True)
    with pytest.raises(NegativeCycleError):
        shortest_paths([[-1]])
    with pytest.raises(NegativeCycleError):
        shortest_paths([[0, -1], [5, 0]], directed=False)
    W = np.array([[0, 0, inf], [0, 0, inf], [1, 1, 0]])
    check_routes(W, *shortest_paths(W, return_predecessors=True))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_greatest_float_is_an_edge(dtype):
    W = np.nan_to_num(np.array([[0, 0, inf], [0, 0, inf], [1, 1, 0]], dtype))
    D, P = shortest_paths(W, return_predecessors=True)
    assert_array_equal(D, W, strict=True)
    check_routes(W, D, P)


@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.csr_matrix, sparse.csc_array])
def test_stored_entries_are_the_edges(kind):
    W = kind(sparse.coo_array(([0, 2, 1, 9], ([0, 1, 1, 0], [1, 2, 2, 2])), shape=(3, 3)))
    stored = W.nnz
    assert_array_equal(shortest_paths(W), [[0, 0, 3], [inf, 0, 3], [inf, inf, 0]], strict=True)
    assert_array_equal(shortest_paths(W, directed=False), [[0, 0, 3], [0, 0, 3], [3, 3, 0]])
    assert W.nnz == stored


PATH = np.diag([5.0, 5, 5], 1)


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dok", "dia", (1, 1), (2, 2), (4, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.coo_matrix])
def test_padding_is_no_edge(kind, form):
    def converted(W):
        return kind(W).asformat(form) if isinstance(form, str) else kind(W).tobsr(form)

    W = PATH + np.diag([9.0, 0], -2)
    assert_array_equal(shortest_paths(converted(W)), textbook(np.where(W == 0, inf, W)))
    assert shortest_paths(converted(PATH > 0))[0].tolist() == [0, 1, 2, 3]
    assert_array_equal(shortest_paths(converted(0 * PATH)), np.where(np.eye(4), 0, inf))
    zero_edge = sparse.coo_array(([0.0], ([0], [1])), shape=(4, 4))
    assert shortest_paths(converted(zero_edge))[0, 1] == (inf if form in ("dia", (2, 2), (4, 1), (1, 2)) else 0)


def test_a_bool_matrix_says_which_edges_there_are():
    stored_false = sparse.coo_array(([True] * 4 + [False], ([0, 0, 1, 2, 0], [1, 1, 2, 3, 3])), shape=(4, 4))
    for W in (PATH > 0, (PATH > 0).tolist(), stored_false):
        D, P = shortest_paths(W, return_predecessors=True)
        assert D[0].tolist() == [0, 1, 2, 3] and D[3, 0] == inf and P[0, 3] == 2
        assert shortest_paths(W, directed=False)[3, 0] == 3


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u8"])
def test_zeros_that_may_mean_no_edge_warn(dtype):
    with pytest.warns(UserWarning, match=r"W has zeros.*np\.inf") as caught:
        assert not shortest_paths(PATH.astype(dtype)).any()
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        shortest_paths((1 - np.eye(4)).astype(dtype))
        shortest_paths(PATH + np.diag([inf] * 4))


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(dtype, [np.iinfo(dtype).max] * 2) for dtype in "i1 u1 i2 u2 i4 u4 i8 u8".split()]
    + [("i1", [-100, -100]), ("i8", [2**60 + 1, -(2**60)]), ("f4", [2**24, 1, 1]), ("f8", [5, -5])],
)
def test_duplicates_add_up_without_wrapping(dtype, weights):
    data, ones = np.array(weights, dtype), np.ones(len(weights), int)
    starts = [0, len(data), len(data)]
    blocks = data[:, None, None] * np.array([[0, 1], [0, 0]], dtype)
    for W in (
        sparse.coo_array((data, (0 * ones, ones)), shape=(2, 2)),
        sparse.csr_array((data, ones, starts), shape=(2, 2)),
        sparse.bsr_array((blocks, 0 * ones, starts[:2]), shape=(2, 2)),
    ):
        assert shortest_paths(W).tolist() == [[0, float(sum(weights))], [inf, 0]]


def ring(weights, dtype="f8"):
    return np.roll(np.where(np.eye(len(weights)), weights, inf), 1, axis=1).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rounding_alone_makes_no_negative_cycle(dtype):
    for weights in set(itertools.permutations([0.1, 0.1, 0.2, -0.4])):
        W = ring(weights, dtype)
        D, P = shortest_paths(W, return_predecessors=True)
        assert D.dtype == dtype and not D.diagonal().any()
        assert_allclose(D[0, 1:], np.cumsum(weights[:3]), atol=4 * np.finfo(dtype).eps)
        assert P[0].tolist() == [-9999, 0, 1, 2]
        with pytest.raises(NegativeCycleError):
            shortest_paths(np.where(W < 0, W * (1 + 8 * np.finfo(dtype).eps), W))


@many
@given(seeds, st.integers(2, 15), st.sampled_from(["f4", "f8"]))
def test_a_long_ring_of_weight_zero(seed, half, dtype):
    rng = np.random.default_rng(seed)
    rises = (rng.random(half) * 10.0 ** rng.integers(-3, 1, half)).astype(dtype)
    weights, order = rng.permutation([*rises, *-rises]), rng.permutation(2 * half)
    heights = np.cumsum([0, *weights[:-1]], dtype=float)[order]
    W = ring(weights, dtype)[order][:, order]
    with tiny_blocks:
        D, P = shortest_paths(W, return_predecessors=True)
        assert_allclose(D, heights - heights[:, None], atol=100 * np.finfo(dtype).eps)
        assert_array_equal(P, np.where(np.eye(len(W)), -9999, W.argmin(axis=0)))
        W[0] -= 1000 * np.finfo(dtype).eps
        with pytest.raises(NegativeCycleError):
            shortest_paths(W)


def test_errors():
    for shape in ((2, 3), (4,), (2, 2, 2)):
        with pytest.raises(ValueError, match="W must be a square"):
            shortest_paths(np.ones(shape))
    for bad, name in ((np.nan, "NaN"), (-inf, "-inf")):
        for kind in (np.array, sparse.csr_array):
            with pytest.raises(ValueError, match=f"W has {name} in row 1"):
                shortest_paths(kind([[0, 1], [bad, 0]]), directed=False)
    with pytest.raises(TypeError, match="W is complex"):
        shortest_paths([[1j]])
    with pytest.raises(MemoryError, match="GiB.*dijkstra"):
        shortest_paths(sparse.coo_array((10**7, 10**7)))

"""`shortest_paths` against the textbook loop. SciPy misreads zero weights, so it judges positive ones only."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import NegativeCycleError, floyd_warshall

from hmlp import shortest_paths
from hmlp._semirings import paths

inf = np.inf
tiny_blocks = mock.patch.object(paths, "BLOCKS", (7, 3))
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

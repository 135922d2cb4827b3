"""`closure` against the textbook loop, on Python's numbers."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import NegativeCycleError

from hmlp import closure, shortest_paths
from hmlp.semirings import elimination

inf = math.inf
tiny_blocks = mock.patch.object(elimination, "BLOCK", 8)
seeds = st.integers(0, 2**32 - 1)
# The reduction, the term, the value of no path and that of the empty one.
SEMIRINGS = {
    "min_plus": (np.minimum, np.add, inf, 0),
    "min_max": (np.minimum, np.maximum, inf, -inf),
    "max_min": (np.maximum, np.minimum, -inf, inf),
}


def textbook(W, semiring):
    fold, term, _, empty = SEMIRINGS[semiring]
    D = W.copy()
    np.fill_diagonal(D, empty)
    for p in range(len(D)):
        D = fold(D, term(D[:, p, None], D[p]))
    return D


def stored_as(x, dtype):
    """Infinities become an integer dtype's limits."""
    return (x if dtype[-2] == "f" else x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize(("dtype", "unit"), [("f2", 1), (">f8", 1), ("i1", 9), ("u2", 5000), ("i8", 1), ("i8", 3**34)])
@settings(max_examples=15)
@given(seeds, st.integers(0, 25), st.sampled_from([0.05, 0.15, 0.8]))
def test_dense_and_sparse_graphs(semiring, dtype, unit, seed, n, density):
    rng = np.random.default_rng(seed)
    weights, is_edge = rng.integers(0, 9, (n, n)), rng.random((n, n)) < density
    if dtype[0] != "u":  # Heights change no cycle's weight.
        height = rng.integers(0, 5, n)
        weights += height[:, None] - height
    W = np.where(is_edge, weights.astype(object) * unit, SEMIRINGS[semiring][2])
    dense, want = stored_as(W, dtype), stored_as(textbook(W, semiring), dtype.lstrip(">"))
    with tiny_blocks:
        assert_array_equal(closure(dense.T, semiring), want.T, strict=True)
        if n and dtype[-2] != "f":
            stored = sparse.coo_array((dense[is_edge], is_edge.nonzero()), shape=(n, n))
            assert_array_equal(closure(stored, semiring), want, strict=True)
    assert_array_equal(dense, stored_as(W, dtype))


@settings(max_examples=40)
@given(seeds, st.integers(1, 25), st.sampled_from([0.03, 0.1]))
def test_reachability(seed, n, density):
    W = np.random.default_rng(seed).random((n, n)) < density
    want = np.linalg.matrix_power(W | np.eye(n, dtype=bool), n)
    with tiny_blocks:
        for form in (W, W.tolist(), -0.5 * W, 1j * W, 256 * W, sparse.csr_array(W), sparse.csc_matrix(0.5j * W)):
            assert_array_equal(closure(form, "or_and"), want, strict=True)
        assert_array_equal(closure(W, "max_min"), want, strict=True)
        assert_array_equal(closure(~W, "min_max"), ~want, strict=True)


def test_beyond_one_block():
    rng = np.random.default_rng(0)
    W = np.where(rng.random((300, 300)) < 0.01, rng.random((300, 300), "f4"), inf)
    assert_array_equal(closure(W, "min_max"), textbook(W, "min_max"), strict=True)
    assert_array_equal(closure(-W, "max_min"), textbook(-W, "max_min"), strict=True)
    assert_array_equal(closure(W, "min_plus"), shortest_paths(W), strict=True)


def test_what_a_sparse_matrix_stores():
    def twice(weights, dtype):
        return sparse.coo_array((np.array(weights, dtype), ([0, 0], [1, 1])), shape=(2, 2))

    assert closure(twice([0, 0], "f4"), "max_min").tolist() == [[inf, 0], [-inf, inf]]
    assert closure(twice([100, 100], "i1"), "max_min")[0, 1] == 127
    assert closure(twice([2**60, 1], "i8"), "min_max")[0, 1] == 2**60 + 1
    assert closure(twice([2**63, 2**63], "u8"), "max_min")[0, 1] == 2**64 - 1
    assert closure(twice([0, 0], "?"), "min_max").tolist() == [[False, False], [True, False]]
    assert not closure(twice([0, 0], "f8"), "or_and")[0, 1]


@pytest.mark.parametrize("unit", [1.0, np.int8(1), 2**55])
def test_negative_cycles(unit):
    assert closure([[0 * unit, -2 * unit], [2 * unit, 0 * unit]], "min_plus")[0, 1] == -2 * unit
    with pytest.raises(NegativeCycleError):
        closure([[0 * unit, -2 * unit], [unit, 0 * unit]], "min_plus")


def test_rounding_alone_makes_no_negative_cycle():
    W = np.roll(np.where(np.eye(4), [0.1, 0.2, -0.4, 0.1], inf), 1, axis=1)
    for ring in (W, W.T, W.astype("f4"), W.T.astype("f4")):
        assert_array_equal(closure(ring, "min_plus"), shortest_paths(ring), strict=True)


def test_errors():
    for name in ("plus_times", "max_plus", "max_times", "log", "widest", None, ["or_and"]):
        with pytest.raises(ValueError, match=r"has a closure \(min_plus, min_max, max_min, or_and\), not"):
            closure([[0]], name)
    with pytest.raises(ValueError, match=r"W must be a square.*\(1, 2\)"):
        closure([[0, 1]], "or_and")
    for semiring in SEMIRINGS:
        with pytest.raises(ValueError, match="W has NaN in row 1"):
            closure([[0, 1], [np.nan, 0]], semiring)
        with pytest.raises(TypeError, match="W is complex"):
            closure([[1j]], semiring)
    with pytest.raises(ValueError, match="W has -inf in row 0"):
        closure([[-inf]], "min_plus")
    with pytest.raises(TypeError, match="W is bool.*or_and, or shortest_paths"):
        closure([[True]], "min_plus")
    with pytest.raises(MemoryError):
        closure(sparse.coo_array((10**7, 10**7)), "or_and")

"""An opkernel computes with whole rows of captured arrays, in vector code."""

import numpy as np
import pytest

import hmlp
from tests.support.interpreter import finish

pytestmark = pytest.mark.filterwarnings("error")

m, n = 5, 19
A, B = np.arange(m, dtype=float)[:, None], np.arange(n, dtype=float)[:, None]


def by_python(opkernel):
    return np.array([[opkernel(A[i, 0] * B[j, 0], i, j) for j in range(n)] for i in range(m)])


def spellings(d):
    rng = np.random.default_rng(d)
    P, Q, M, w = rng.normal(size=(m, d)), rng.normal(size=(n, d)), rng.normal(size=(7, d)), rng.normal(size=d)
    K, Z = rng.integers(-100, 100, (n, d), np.int8), Q * (1 + 2j)

    def changes_its_own_arrays(v, i, j):
        scale, d = np.ones(len(w)), P[i] - Q[j]
        before = d @ scale
        scale[0] = 5
        d *= scale
        d[-1] = v
        return before + d.sum()

    return {
        "product": lambda v, i, j: v + P[i] @ Q[j],
        "norm": lambda v, i, j: np.linalg.norm(P[i] - Q[j]) + np.linalg.norm(P[i] * w, np.inf),
        "matrix": lambda v, i, j: np.sum((M @ P[i]) * M.dot(Q[j])) + ((M @ Q[j]) @ M).max(),
        "centred": lambda v, i, j: np.max(abs(Q[j] - np.mean(P[i] - Q[j], axis=-1, keepdims=True))),
        "builtins": lambda v, i, j: sum(K[j] > 0) + min(P[i] * v) + (max(K[j]) if any(K[j] > 50) else 1000),
        "slices": lambda v, i, j: P[i, 1:] @ Q[j][:-1] + (Q[j] + 1)[::-1][j % d] + len(P[i]),
        "complex": lambda v, i, j: np.vdot(Z[j], P[i]) + np.linalg.norm(Z[j]) + Z[j].imag.sum(0),
        "lists": lambda v, i, j: np.linalg.norm([v, i, 2.0]) + np.array([v, 1, j, i, 3]).prod() + np.sum([i, j]),
        "types": lambda v, i, j: isinstance(P[i], np.ndarray) + np.asarray(K[j], np.dtype(float)).prod(),
        "in place": changes_its_own_arrays,
    }


@pytest.mark.parametrize("d", [3, 17])
@pytest.mark.parametrize("name", spellings(1))
def test_rows_mean_what_they_mean_in_numpy(name, d):
    opkernel = spellings(d)[name]
    found = hmlp.gkmm("N", "T", A, B, opkernel=opkernel)
    np.testing.assert_allclose(found, by_python(opkernel), rtol=1e-12, atol=1e-12, strict=True)


def test_rows_in_a_reduction_over_a_stack():
    V, w = np.random.default_rng(0).integers(0, 9, (2, n, 6)), np.arange(6)
    arguments = "N", "T", np.stack([A, A + 1]), B
    opkernel = lambda v, i, j, batch: v + V[batch, j] @ w
    expected = (arguments[2] @ B.T).sum(-1) + (V @ w).sum(-1, keepdims=True)
    for function in (hmlp.gkrm, hmlp.gkrm_ref):
        np.testing.assert_array_equal(function(*arguments, opkernel=opkernel), expected, strict=True)


def test_the_square_of_bools_has_numpys_dtype():
    P = np.ones((m, 6), bool)
    assert hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: (P[i] ** 2).max()).dtype == (P**2).dtype


def test_a_graph_does_not_grow_with_the_rows():
    sizes = {len(finish(spellings(d)["matrix"], float).graph.nodes) for d in (9, 5000)}
    assert len(sizes) == 1


def test_rows_that_a_fold_walks_are_stored_so_that_lanes_load_together():
    P = np.ones((2, n, 8))
    (stored,) = [x for x in finish(lambda v, i, j, batch: P[batch, j].sum()).values if np.ndim(x)]
    assert stored.shape == P.shape and stored.strides[1] == P.itemsize


def test_an_error_in_one_element_is_raised_only_if_reached():
    K = np.ones((n, 6), int)
    K[4, 5] = -1
    assert hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: np.sum(2 ** K[j]) if j != 4 else 0).max() == 12
    with pytest.raises(ValueError, match="negative integer powers"):
        hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: np.sum(2 ** K[j]))
    with pytest.raises(IndexError, match="out of range"):
        hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: K[j + 1].sum())
    with pytest.raises(IndexError, match="length 0"):
        hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: (K[j, :0] + 1)[i])


def test_mistakes_with_rows_are_named():
    P, Q = np.ones((m, 3)), np.ones((n, 4))
    with pytest.raises(ValueError, match="opkernel: .*differing lengths: 3 and 4"):
        finish(lambda v, i, j: P[i] @ Q[j])
    with pytest.raises(TypeError, match="opkernel must be a number.*hmlp.pairwise"):
        finish(lambda v, i, j: P[i] * v)


@pytest.mark.parametrize(
    "opkernel",
    [lambda v, i, j: np.sort(v - B[:, 0])[1], lambda v, i, j: np.argmax(A[i] + B[j]), lambda v, i, j: len(j * [1, 2])],
)
def test_what_vectors_cannot_do_takes_the_scalar_route(opkernel):
    with pytest.warns(hmlp.PerformanceWarning):
        found = hmlp.gkmm("N", "T", A, B, opkernel=opkernel)
    np.testing.assert_array_equal(found, by_python(opkernel))


def test_a_masked_array_is_not_read_as_a_plain_one():
    P, w = np.ones((m, 2)), np.ma.array([1.0, 2.0], mask=[False, True])
    with pytest.raises(TypeError, match="masked"):
        finish(lambda v, i, j: np.sum(P[i] * w))


@pytest.mark.parametrize("count", [3, 5000])
def test_each_member_of_a_list_has_its_own_arrays(count):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, count)
    W, V = [rng.random(length) for length in lengths], [rng.random((length, 6)) for length in lengths]
    ones = [np.ones((2, 1))] * count, [np.ones((length, 1)) for length in lengths]
    found = hmlp.gkrm("N", "T", *ones, opkernel=lambda v, i, j, batch: W[batch][j] * V[batch][j].sum() + W[batch][-1])
    expected = [[w @ v.sum(1) + w[-1:].sum() * len(w)] * 2 for w, v in zip(W, V, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_index_past_a_member_of_a_list_does_not_read_the_next(library):
    W = [pytest.importorskip(library).arange(n + 300 - at) for at in range(302)]
    assert hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: W[296 + i][j]).tolist() == [list(range(n))] * m
    with pytest.raises(IndexError, match="an array in a captured list"):
        hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: W[-1 - i][j])
    with pytest.raises(IndexError, match="a captured list of arrays"):
        hmlp.gkmm("N", "T", A, B, opkernel=lambda v, i, j: W[300 + i][0])

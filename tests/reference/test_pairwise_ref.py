"""`pairwise_ref` against SciPy and against values worked out by hand."""

import math
from types import SimpleNamespace

import numpy as np
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from hmlp import pairwise_ref

X, Y = np.random.default_rng(0).normal(size=(2, 4, 3))
ROW, ODD = np.zeros((1, 1)), np.array([[2], [np.nan], [0], [2], [5]])


def test_reductions_are_numpys_and_scipys():
    D = X[:, None] - Y
    assert_array_equal(pairwise_ref(np.subtract, X, Y), D, strict=True)
    for name in ("sum", "min", "max", "argmin", "argmax", "logsumexp"):
        expected = getattr(scipy.special if name == "logsumexp" else np, name)(D, axis=1)
        assert_allclose(pairwise_ref(np.subtract, X, Y, name), expected, rtol=1e-13, strict=True)
    found = pairwise_ref(lambda x, y: (500 * x @ y, y), X, Y, "softmax")
    assert_allclose(found, scipy.special.softmax(500 * X @ Y.T, axis=1) @ Y)


def test_ties_nan_and_the_last_edge():
    f = lambda x, y: y[0]
    assert pairwise_ref(f, ROW, ODD, SimpleNamespace(k=5, largest=False))[1].tolist() == [[2, 0, 3, 4, 1]]
    assert pairwise_ref(f, ROW, ODD, SimpleNamespace(k=5, largest=True))[1].tolist() == [[4, 0, 3, 2, 1]]
    assert pairwise_ref(f, ROW, ODD, SimpleNamespace(edges=[1, 2, 5])).tolist() == [0, 3]


def test_a_row_without_pairs():
    found = [pairwise_ref(np.dot, X, Y[:0], name)[0] for name in ("sum", "min", "logsumexp", "argmax")]
    assert found == [0, np.inf, -np.inf, -1]
    assert pairwise_ref(lambda x, y: (-np.inf, 3), X, Y, "softmax").tolist() == [0] * 4


def test_batches():
    f = lambda x, y, i, j, batch: batch
    assert pairwise_ref(f, np.ones((2, 1, 1, 1)), np.ones((3, 1, 1)), "sum")[..., 0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert [x.tolist() for x in pairwise_ref(f, ROW, [ODD[:0], ODD], "sum")] == [[0], [5]]


def test_float16_is_computed_in_float32():
    H = np.full((1, 2), 300, np.float16)
    found = pairwise_ref(lambda x, y: math.sqrt(x @ y), H)
    assert_array_equal(found, np.float16([[300 * math.sqrt(2)]]), strict=True)

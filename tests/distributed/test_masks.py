"""`mask` and `boxsize` on Dask, against the local functions, which tests/masks checks against NumPy."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hmlp
from hmlp import Histogram, Metric, TopK, distributed, opN, opT

rng = np.random.default_rng(0)
X, Y, V = rng.uniform(-9, 9, (7, 3)), rng.uniform(-9, 9, (11, 3)), rng.normal(size=(11, 5))
M = rng.random((11, 11)) < 0.4
M[2] = False
BOX = [2.5, np.inf, 4.0]
OPTIONS = {"mask": lambda i, j: M[i, j], "boxsize": BOX}


def assert_as_local(name, *arguments, **options):
    lazy = [da.from_array(x, 2) if isinstance(x, np.ndarray) else x for x in arguments]
    (found,) = dask.compute(getattr(distributed, name)(*lazy, **options), scheduler="synchronous")
    assert_allclose(found, getattr(hmlp, name)(*arguments, **options))


@pytest.mark.parametrize("reduce", ["sum", "argmin", TopK(6), Histogram([0, 2, 5, 20])])
def test_pairwise(reduce):
    points = np.where(np.arange(11)[:, None] == 4, np.nan, Y)
    assert_as_local("pairwise", lambda x, y: np.linalg.norm(x - y), X, points, reduce, **OPTIONS)


def test_softmax():
    assert_as_local("pairwise", lambda x, y, i, j: (x @ y, V[j]), X, Y, "softmax", **OPTIONS)


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis", Metric(lambda x, y: abs(x - y)), lambda x, y: y[0]])
def test_distances(metric):
    points = Y.astype(np.int32) if isinstance(metric, Metric) else Y
    assert_as_local("cdist", points, points, metric, boxsize=BOX)
    assert_as_local("knn", points, None, 6, metric, **OPTIONS)


def test_kernels():
    assert_as_local("kernel_sum", X, Y, V, **OPTIONS)
    assert_as_local("kernel_sum", X, Y, V, normalize=True, log_weights=V[:, 0], **OPTIONS)
    assert_as_local("kernel_logsumexp", X, Y, **OPTIONS)


def test_gkrm_raises_nothing_for_a_masked_pair_in_any_block_of_the_fold():
    A = np.arange(15).reshape(5, 3)
    assert_as_local("gkrm", opN, opT, A, A, op2=lambda a, b: 60 // int(a - b), mask=lambda i, j: i > j)

"""k = 1, which needs no heap."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

import hmlp
from hmlp.neighbors import selection
from tests.support.problems import blockings, seeds

DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "ties": lambda rng, shape: rng.integers(2, size=shape),
    "far": lambda rng, shape: 8192 + rng.standard_normal(shape),
    "scales": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.integers(-30, 30, (shape[0], 1)),
    "undefined": lambda rng, shape: rng.choice([0, 1, np.inf], (shape[0], 1), p=[0.48, 0.04, 0.48]) * np.ones(shape),
}


@settings(max_examples=120)
@given(
    kind=st.sampled_from(list(DATA)),
    metric=st.sampled_from(["euclidean", "cosine", "inner_product", hmlp.Metric(max, opkernel=lambda v, i, j: v - j)]),
    form=st.sampled_from([("f4", 3), ("f4", 20), ("f8", 9)]),
    n=st.integers(2, 70),
    way=st.sampled_from(["plain", "plain", "masked", "among themselves"]),
    seed=seeds,
    blocking=blockings,
)
def test_it_is_the_least_of_the_matrix(kind, metric, form, n, way, seed, blocking):
    (dtype, d), rng = form, np.random.default_rng(seed)
    X, Y = (DATA[kind](rng, (count, d)).astype(dtype) for count in (45, n))
    Y = None if way == "among themselves" else Y
    matrix = hmlp.cdist(X, Y, metric)
    exists = ~np.eye(45, dtype=bool) if Y is None else rng.random(matrix.shape) < (0.2 if way == "masked" else 1)
    sign = -1 if metric == "inner_product" else 1
    best = np.lexsort((sign * matrix, ~exists))[:, :1]
    is_found = exists.any(axis=1, keepdims=True)
    with pytest.MonkeyPatch.context() as patch, hmlp.options(blocking=blocking):
        for name, value in {"LEAST_QUERIES": 1, "LEAST_POINTS_PER_CANDIDATE": 20, "FIRST_CHUNK": 7}.items():
            patch.setattr(selection, name, value)
        distances, indices = hmlp.knn(X, Y, 1, metric, mask=(lambda i, j: exists[i, j]) if way == "masked" else None)
    assert_array_equal(indices, np.where(is_found, best, -1), strict=True)
    assert_array_equal(distances, np.where(is_found, np.take_along_axis(matrix, best, 1), sign * np.inf), strict=True)


@pytest.mark.parametrize("metric", ["euclidean", lambda x, y: abs(x - y).sum()])
def test_a_large_assignment(metric):
    rng = np.random.default_rng(0)
    X, centres = rng.standard_normal((5000, 16), np.float32), rng.standard_normal((300, 16), np.float32)
    X[:50], centres[200] = centres[:50], centres[7]
    for ours, theirs in zip(hmlp.knn(X, centres, 1, metric), hmlp.knn(X, centres, 2, metric), strict=True):
        assert_array_equal(ours, theirs[:, :1], strict=True)


@pytest.mark.parametrize("dtype", ["f4", "i1"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_repeated_steps_see_new_centres(dtype, metric):
    rng = np.random.default_rng(0)
    X = (30 * rng.standard_normal((200, 24))).astype(dtype)
    for _ in range(8):
        centres = (30 * rng.standard_normal((9, 24))).astype(dtype)
        assert_array_equal(hmlp.knn(X, centres, 1, metric)[1][:, 0], cdist(X, centres, metric).argmin(axis=1))
    if dtype == "f4":
        X[77, 3] = np.nan
        with pytest.raises(ValueError, match="NaN in row 77"):
            hmlp.knn(X, centres, 1, metric)

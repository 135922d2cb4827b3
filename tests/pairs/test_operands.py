"""Points that are read as they are stored: the scan of their magnitudes, and unit vectors without a copy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import distance

import hmlp
from hmlp.pairs import scans
from hmlp.pairs.points import magnitudes


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("special", [0, -0.0, np.inf, np.nan, -np.nan, "tiny", "huge"])
def test_magnitudes(monkeypatch, dtype, special):
    monkeypatch.setattr(scans, "_TASK", 1001)
    info, X = np.finfo(dtype), np.random.default_rng(0).standard_normal((100, 50)).astype(dtype)
    X[-1, -1] = {"tiny": -info.smallest_subnormal, "huge": info.min}.get(special, special)
    counted = abs(X[(X != 0) & ~np.isnan(X)])
    assert magnitudes(X) == magnitudes(X.T) == magnitudes(X[::-1]) == (counted.min(), counted.max())
    assert magnitudes(np.zeros_like(X)) == (np.inf, 0)


@pytest.mark.parametrize(("dtype", "exponent"), [("f4", 124), ("f4", -145), ("f8", 1019), ("f8", -1070), (">f8", 600)])
def test_cosine_takes_any_magnitude_and_leaves_other_rows_alone(dtype, exponent):
    X = np.random.default_rng(0).integers(-8, 9, (9, 40)).astype(dtype)
    X[8] = 0
    scaled = X.copy()
    scaled[2] = np.ldexp(X[2], exponent)
    assert_array_equal(hmlp.cdist(scaled, metric="cosine"), hmlp.cdist(X, metric="cosine"), strict=True)
    assert_allclose(hmlp.cdist(X, metric="cosine"), distance.cdist(X, X, "cosine"), atol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_row_of_cosines_is_that_of_many(dtype):
    Y = np.random.default_rng(0).standard_normal((3000, 101)).astype(dtype)
    X = Y[:40] + Y[40:80] / 1000
    X[0] = Y[0]
    matrix = hmlp.cdist(X, Y, "cosine")
    assert matrix[0, 0] == 0
    assert_allclose(matrix[1:], distance.cdist(X[1:], Y, "cosine"), rtol=1e-3 if dtype == "f4" else 1e-8)
    for layout in (Y, np.asfortranarray(Y)):
        assert_array_equal(hmlp.cdist(X[1:2], layout, "cosine"), matrix[1:2])

"""Checks an installed hmlp with nothing but its run-time dependencies."""

from importlib.resources import files
from operator import add

import numpy as np

import hmlp

X = np.random.default_rng(0).random((300, 300))
least = hmlp.gkmm(hmlp.opN, hmlp.opN, X, X, op1=min, op2=add)
np.testing.assert_array_equal(least, [(row[:, None] + X).min(axis=0) for row in X])
sums = hmlp.kernel_sum(X, gamma=0.1)
np.testing.assert_allclose(sums, [np.exp(-0.1 * ((row - X) ** 2).sum(axis=1)).sum() for row in X])
assert files("hmlp").joinpath("py.typed").is_file()
print("hmlp works from", hmlp.__file__)

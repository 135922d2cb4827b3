"""Makes small problems skip pairs as large ones do, and tells which way they went."""

import contextlib
import math

import numpy as np
import pytest

from hmlp.pruning import plan, shuffle

TREE, MASK, SORTED = "by a k-d tree", "by the mask", "by the mask, after sorting"


@contextlib.contextmanager
def forced(preferred=TREE):
    """Pairs are skipped wherever they can be. Gives a list that gets the route of each problem which did so."""
    judged, routes = plan._judged, []

    def biased(goal, walk, how):
        option = judged(goal, walk, how)
        if option.run is None:
            return option
        return plan.Pruning(
            option.summary, lambda: (routes.append(how), option.run()), 0.1 if how == preferred else 0.2
        )

    with pytest.MonkeyPatch.context() as patch:
        limits = {"LEAST_WORK": 1, "_ORDER_WORK": 0, "WORTHWHILE": math.inf, "_HOPELESS": math.inf}
        for name, value in (limits | {"_MOST_THAT_MATTER": 0.9, "_judged": biased}).items():
            patch.setattr(plan, name, value)
        patch.setattr(shuffle, "_LEAST_PAIRS", 1)
        patch.setattr(shuffle, "_LEAST_ROWS", 1)
        yield routes


@contextlib.contextmanager
def skipping(route=TREE):
    """Fails unless a call inside takes that route."""
    with forced(route) as routes:
        yield
    assert route in routes, f"nothing was skipped {route}, only {routes}"


@contextlib.contextmanager
def all_pairs():
    """Nothing is skipped or shuffled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "LEAST_WORK", math.inf)
        patch.setattr(shuffle, "_LEAST_PAIRS", math.inf)
        yield


def clustered(count, dimension=3, seed=0):
    """Points in a few tight clumps within about the unit cube, in no order."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(99).random((12, dimension))
    return centres[rng.integers(12, size=count)] + 0.03 * rng.normal(size=(count, dimension))


def on_grid(count, dimension=3, seed=0):
    """Small whole numbers, so there are many ties and duplicates, and sums are exact in any order."""
    return np.random.default_rng(seed).integers(0, 12, (count, dimension)).astype(float)


def squared_distances(X, Y):
    return ((X[:, None] - Y) ** 2).sum(axis=2)


def arrays_of(result):
    if isinstance(result, tuple | list):
        return [array for member in result for array in arrays_of(member)]
    return [result.indptr, result.indices, result.data] if hasattr(result, "indptr") else [result]


def assert_same(found, expected, tolerance=0):
    """Of arrays, sparse matrices, or tuples or lists of them."""
    for x, y in zip(arrays_of(found), arrays_of(expected), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if tolerance:
            np.testing.assert_allclose(x, y, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(x, y)


def assert_as_all_pairs(call, route=TREE, tolerance=0):
    with all_pairs():
        expected = call()
    with skipping(route):
        assert_same(call(), expected, tolerance)

"""Sums by proxy points keep their promise in every row, against matrices that NumPy computes."""

import math
from operator import sub

import numpy as np
import pytest
from scipy.special import xlogy

import hmlp
from tests.support.sums import POINTS, WEIGHTS, assert_within, by_proxies

N = 1500
TOLERANCES = [1e-2, 1e-4, 1e-6, 1e-8, 1e-10]


def squares(X, Y):
    return sum((x[:, None] - y) ** 2 for x, y in zip(X.T, Y.T, strict=True))


def radial(profile):
    return lambda X, Y, g: profile(g * np.sqrt(squares(X, Y)))


def thin_plate(x, y, g):
    r2 = g * np.sum((x - y) ** 2)
    return r2 * math.log(r2) if r2 > 0 else 0.0


def varying_width(x, y, g):
    """It depends on where the points are, and has a costly part for each."""
    width = 2 + np.cos(np.sum(x) / 2e8 + np.tanh(x[0])) + np.exp(-np.sum(y * y))
    return np.exp(-g * np.sum((x - y) ** 2) / width)


def varying_widths(X, Y, g):
    widths = 2 + np.cos(X.sum(axis=1) / 2e8 + np.tanh(X[:, 0]))[:, None] + np.exp(-(Y * Y).sum(axis=1))
    return np.exp(-g * squares(X, Y) / widths)


def of_distance(profile):
    """A user's function, and its matrix."""
    return lambda x, y, g: profile(g * np.linalg.norm(x - y)), radial(profile)


def spike(r):
    return 1 + 1e4 * np.exp(-((300 * r) ** 2)) + 1e3 / (1 + (1000 * (r - 0.4)) ** 2) ** 4


# For each: the kernel, and its matrix. Both take a rate g, which is `gamma` for a built-in one.
KERNELS = {
    "rbf": ("rbf", lambda X, Y, g: np.exp(-g * squares(X, Y))),
    "laplacian": ("laplacian", lambda X, Y, g: np.exp(-g * abs(X[:, None] - Y).sum(axis=2))),
    "matern": ("matern", radial(lambda s: (1 + 3**0.5 * s) * np.exp(-(3**0.5) * s))),
    "epanechnikov": ("epanechnikov", radial(lambda s: np.maximum(0, 1 - s * s))),
    "multiquadric": ("multiquadric", radial(lambda s: np.hypot(1, s))),
    "coulomb": ("coulomb", lambda X, Y, g: np.divide(1, r := np.sqrt(squares(X, Y)), out=0 * r, where=r > 0)),
    "polynomial": ("polynomial", lambda X, Y, g: (g * X @ Y.T + 1) ** 3),
    "thin plate": (thin_plate, lambda X, Y, g: xlogy(g * squares(X, Y), g * squares(X, Y))),
    "varying width": (varying_width, varying_widths),
    "step": of_distance(lambda s: np.where(s < 0.6180339, 2.0, 0.5)),
    "wave": of_distance(lambda s: np.cos(s) / (1 + s * s)),
    "spike": of_distance(spike),
    "odd": (
        lambda x, y, g: (x[0] - y[0]) / (1 + g * np.sum((x - y) ** 2)),
        lambda X, Y, g: (X[:, :1] - Y[:, 0]) / (1 + g * squares(X, Y)),
    ),
}


def compare(name, dimension, rng, cases, n=N):
    """Gives the greatest share of a tolerance that was used, and the least share of the pairs that was summed."""
    (kernel, matrix), used, summed = KERNELS[name], 0, 1
    for case in range(cases):
        places, masses = (list(table.values())[rng.integers(len(table))] for table in (POINTS, WEIGHTS))
        Y = (places if case else POINTS["uniform"])(rng, n, dimension)
        X = Y if case % 2 == 0 else places(rng, n - 300, dimension) * rng.choice([1, 0.01]) + rng.choice([0, 0.7, 5])
        g, rtol = (10 ** rng.uniform(-0.5, 2.5), rng.choice(TOLERANCES)) if case else (1.0, 1e-2)
        params = {} if kernel == "coulomb" else {"gamma" if isinstance(kernel, str) else "g": g}
        weights = masses(rng, Y)
        with by_proxies() as plans:
            found = hmlp.kernel_sum(X, Y, weights, kernel, rtol=rtol, **params)
        K = matrix(X, Y, g)
        # Near a zero of the kernel, NumPy's own rounding is not relative.
        rounding = 1e-14 * (abs(K).max(axis=1, keepdims=True) * (K != 0)) @ abs(weights) * (K.min() < 0)
        used = max(used, assert_within(found, K, weights, rtol, rounding + 1e-240))
        summed = min(summed, plans[0]._ranges.pairs() / K.size)
    return used, summed


@pytest.mark.parametrize(
    ("name", "dimension"),
    [(name, 2) for name in KERNELS]
    + [(name, 1) for name in ("rbf", "step", "spike")]
    + [(name, 3) for name in ("rbf", "coulomb", "thin plate")],
)
def test_every_row_is_within_the_tolerance(name, dimension):
    _, summed = compare(name, dimension, np.random.default_rng([dimension, *name.encode()]), cases=5)
    assert summed < 0.7


@pytest.mark.parametrize("rtol", TOLERANCES)
def test_the_tolerance_is_used(rtol):
    """A sum that is far more accurate than it need be is too slow."""
    rng = np.random.default_rng(0)
    X = rng.random((N, 2))
    weights = WEIGHTS["one point"](rng, X)
    with by_proxies():
        found = hmlp.kernel_sum(X, X + 2, weights, "coulomb", rtol=rtol)
    assert assert_within(found, 1 / np.sqrt(squares(X, X + 2)), weights, rtol) > 1e-5


@pytest.mark.parametrize(
    "kernel",
    ["linear", "sigmoid", "cosine", "chi2", "additive_chi2", "exponential", "quartic"]
    + [hmlp.Metric(lambda x, y: sub(x, y) ** 2, opkernel=lambda v: 1 / (1 + v))],
    ids=lambda kernel: kernel if isinstance(kernel, str) else "Metric",
)
def test_other_kernels(kernel):
    rng = np.random.default_rng(0)
    X, weights = rng.random((N, 2)), rng.normal(size=N)
    with by_proxies() as plans:
        found = hmlp.kernel_sum(X, None, weights, kernel, rtol=1e-5)
    assert_within(found, hmlp.kernel_matrix(X, None, kernel), weights, 1e-5)
    assert plans[0]._ranges.pairs() < 0.7 * N * N


def test_a_narrow_peak_between_the_sampled_lines():
    def kernel(x, y, shift):
        return 1 + (1 + 900 * np.sum((x - y - shift) ** 2)) ** -4.765

    rng = np.random.default_rng(0)
    for shift in 0.4 * rng.random((4, 3)) - 0.2:
        X = np.vstack([[0.5, 0.5, 0.5], 0.5 + shift, rng.random((N, 3))])
        with by_proxies():
            found = hmlp.kernel_sum(X, None, np.eye(1, len(X))[0], kernel, rtol=1e-2, shift=shift)
        np.testing.assert_allclose(found, 1 + (1 + 900 * squares(X - shift, X[:1])[:, 0]) ** -4.765, 1e-2)


def test_equal_points_are_summed_as_one():
    X = np.random.default_rng(0).random((5, 3)).repeat(N // 5, axis=0)
    with by_proxies() as plans:
        found = hmlp.kernel_sum(X, kernel="coulomb", rtol=1e-9)
    assert_within(found, KERNELS["coulomb"][1](X, X, 1), np.ones(N), 1e-9)
    assert plans[0]._ranges.pairs() < N

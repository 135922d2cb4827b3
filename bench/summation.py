"""Kernel sums to a tolerance, beside our exact sums, scikit-learn and FMM3D.

An exact sum of a million points would take many minutes, so it is timed on a sample of the rows, and so is
scikit-learn. Each of our times includes the tree and the plan. No time includes compilation.
"""

from __future__ import annotations

import math
import time
from functools import partial
from typing import Any

import numpy as np

import hmlp
from bench.harness import Comparison, Peer, Quantity, Race, Rows, peak_megabytes

MILLION = 1_000_000
SAMPLE = 512  # Rows.


def thin_plate(x: np.ndarray, y: np.ndarray) -> float:
    r2 = np.sum((x - y) ** 2)
    return 0.5 * r2 * math.log(r2) if r2 > 0 else 0.0


def wave(x: np.ndarray, y: np.ndarray) -> float:
    return np.cos(300 * np.linalg.norm(x - y))


def cloud(n: int, d: int, dtype: str = "float64") -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((n, d)).astype(dtype), rng.standard_normal(n).astype(dtype)


def within(rtol: float, X: np.ndarray, w: np.ndarray, kernel: Any, params: dict[str, Any], rows: Any) -> Comparison:
    """The promise itself. It takes all our sums, and exact ones that begin with those of `rows`."""

    def compare(ours: np.ndarray, exact: np.ndarray) -> bool:
        magnitude = kernel if isinstance(kernel, str) else lambda x, y: abs(kernel(x, y))
        sizes = hmlp.kernel_sum(X[rows], X, abs(w), magnitude, **params)
        return bool((abs(ours[rows] - exact[: len(sizes)]) <= rtol * sizes).all())

    return compare


def beside_exact(d: int, kernel: Any, rtol: float, target: float, count: int = SAMPLE, **params: Any) -> Race:
    """The exact sum is timed on a sample of `count` rows, and that time is scaled to all of them.

    They are a slab of the cloud. It is as dense as the whole, so the exact sum skips its zeros as it would there.
    """
    X, w = cloud(MILLION, d)
    rows = np.sort(abs(X[:, 0] - 0.25).argsort()[:count])
    sample = partial(hmlp.kernel_sum, X[rows], X, w, kernel, **params)
    peer = Peer(
        "exact", sample, target, within(rtol, X, w, kernel, params, rows[:SAMPLE]), count * MILLION, is_ours=True
    )
    return Race(lambda: hmlp.kernel_sum(X, None, w, kernel, rtol=rtol, **params), [peer], MILLION**2, rounds=2)


def gaussian(width: float) -> Race:
    """Beside the exact sum, timed on a sample of the rows. If it builds a tree, they are enough to dwarf that."""
    return beside_exact(2, "rbf", 1e-6, 100, max(SAMPLE, round(0.5 / width**2)), gamma=0.5 / width**2)


def density(width: float) -> Race:
    """scikit-learn is timed on a sample of the rows."""
    from sklearn import neighbors

    from hmlp.estimators import KernelDensity

    X, rows = cloud(200_000, 2)[0], 200
    theirs = neighbors.KernelDensity(bandwidth=width, rtol=1e-6).fit(X)  # Its fit is not timed.
    compare = lambda ours, other: abs(ours[:rows] - other).max() < 2e-6
    peer = Peer("scikit-learn", lambda: theirs.score_samples(X[:rows]), 20, compare, rows * len(X), slow=True)
    return Race(lambda: KernelDensity(bandwidth=width, rtol=1e-6).fit(X).score_samples(X), [peer], len(X) ** 2)


def coulomb(eps: float, rtol: float, target: float) -> Race:
    """`rtol` is the worst case, and FMM3D's `eps` is another measure. So the errors that they give are compared."""
    import fmm3dpy

    X, w = cloud(300_000, 3)
    exact = hmlp.kernel_sum(X[:2000], X, w, "coulomb")

    def ours() -> np.ndarray:
        with hmlp.options(threads=1):
            return hmlp.kernel_sum(X, None, w, "coulomb", rtol=rtol)

    def theirs() -> np.ndarray:
        return 4 * math.pi * fmm3dpy.lfmm3d(eps=eps, sources=X.T, charges=w, pg=1).pot

    def compare(*results: np.ndarray) -> None:
        errors = [np.linalg.norm(each[: len(exact)] - exact) / np.linalg.norm(exact) for each in results]
        assert errors[0] <= errors[1] <= eps, f"the errors are {errors[0]:.2g} and {errors[1]:.2g}"

    return Race(ours, [Peer("FMM3D, one thread", theirs, target, compare, threads=1)], rounds=2)


def growth(d: int, kernel: str, rtol: float, **params: Any) -> Quantity:
    """The best of three turns at each size, so that neither time includes compilation."""
    X, w = cloud(MILLION, d)
    best = dict.fromkeys((MILLION // 10, MILLION), math.inf)
    for turn in range(3):
        for n in best:
            start = time.perf_counter()
            found = hmlp.kernel_sum(X[:n], None, w[:n], kernel, rtol=rtol, **params)
            best[n] = min(best[n], time.perf_counter() - start)
            if turn == 0:
                exact = hmlp.kernel_sum(X[:64], X[:n], w[:n], kernel, **params)
                assert within(rtol, X[:n], w[:n], kernel, params, slice(64))(found, exact), "our result is wrong"
    return Quantity(best[MILLION] / best[MILLION // 10], "× the time", at_most=13)


def memory(d: int, arguments: str) -> Quantity:
    set_up = f"""
X, w = np.random.default_rng(0).random(({MILLION}, {d})), np.random.default_rng(1).standard_normal({MILLION})
hmlp.kernel_sum(X[:30_000], None, w[:30_000], {arguments})
"""
    return Quantity(peak_megabytes(set_up, f"hmlp.kernel_sum(X, None, w, {arguments})"), "B a point", at_most=1000)


def no_slower(n: int, d: int, kernel: Any, rtol: float, dtype: str = "float64", **params: Any) -> Race:
    X, w = cloud(n, d, dtype)
    call = partial(hmlp.kernel_sum, X, None, w, kernel, **params)
    compare = within(rtol, X, w, kernel, params, slice(SAMPLE))
    return Race(partial(call, rtol=rtol), [Peer("exact", call, 0.8, compare, is_ours=True)])


ROWS: Rows = {
    **{f"Gaussian, a million 2-D points, width {x}": partial(gaussian, x) for x in (0.002, 0.005, 0.02, 0.1, 0.5)},
    **{f"KernelDensity, 200,000 2-D points, width {width}": partial(density, width) for width in (0.002, 0.02, 0.5)},
    "Coulomb, 300,000 3-D points, as FMM3D's eps=1e-3": partial(coulomb, 1e-3, 3e-3, 1),
    "Coulomb, 300,000 3-D points, as FMM3D's eps=1e-6": partial(coulomb, 1e-6, 5e-6, 0.5),
    "Matérn, a million 3-D points": partial(beside_exact, 3, "matern", 1e-4, 40, gamma=5),
    "thin plate, a million 3-D points": partial(beside_exact, 3, thin_plate, 1e-4, 40),
    "ten times the points, Gaussian in 2-D": partial(growth, 2, "rbf", 1e-6, gamma=1250),
    "ten times the points, Matérn in 3-D": partial(growth, 3, "matern", 1e-4, gamma=5),
    "memory, Gaussian in 2-D": partial(memory, 2, "gamma=20_000, rtol=1e-6"),
    "memory, Coulomb in 3-D": partial(memory, 3, "'coulomb', rtol=1e-4"),
    # Most of these are just large enough for an approximation to be considered, where deciding costs the most.
    "no slower: few points": partial(no_slower, 3000, 2, "rbf", 1e-6, gamma=50),
    "no slower: a Gaussian in 3-D that needs fine grids": partial(no_slower, 16_000, 3, "rbf", 1e-6, gamma=30),
    "no slower: Coulomb to 1e-10": partial(no_slower, 16_000, 3, "coulomb", 1e-10),
    "no slower: float32": partial(no_slower, 22_000, 3, "matern", 1e-5, "float32", gamma=5),
    "no slower: a fast wave": partial(no_slower, 16_000, 2, wave, 1e-6),
    "no slower: a short cut-off": partial(no_slower, 24_000, 2, "epanechnikov", 1e-6, gamma=30),
    "no slower: d=4": partial(no_slower, 20_000, 4, "rbf", 1e-6, gamma=300),
    "no slower: d=8": partial(no_slower, 15_000, 8, "rbf", 1e-6, gamma=30),
    "no slower: d=64": partial(no_slower, 8000, 64, "rbf", 1e-6),
}

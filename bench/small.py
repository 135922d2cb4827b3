"""Small calls inside a loop, beside SciPy's `cdist` on the same points; and a long list of small products.

Each call gets other points than the last, as it would in a simulation.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from typing import Any

import numpy as np
from scipy.spatial import distance
from scipy.special import logsumexp

import hmlp
from bench.harness import Peer, Race, Rows, close

POINTS, MEMBERS = 20, 5000
TURNS = count()
Job = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]  # Takes X, Y and a weight for each row of Y.


def few_points(ours: Job, plain: Job, slowest: float) -> Race:
    """`plain` gives the same from NumPy and SciPy. Our call may take `slowest` times as long as SciPy's `cdist`."""
    rng = np.random.default_rng(0)
    sets = [(*rng.random((2, POINTS, 3)), rng.random(POINTS)) for _ in range(16)]
    our_sets, their_sets = cycle(sets), cycle(sets)

    def check(first: Any) -> None:
        close()(first, plain(*sets[0]))
        for each in sets:  # Most of these calls are replays, as those that are timed will be.
            close()(ours(*each), plain(*each))

    def theirs() -> np.ndarray:
        X, Y, _ = next(their_sets)
        return distance.cdist(X, Y)

    peer = Peer("SciPy's cdist", theirs, 1 / slowest, close() if plain is distances else None)
    return Race(lambda: ours(*next(our_sets)), [peer], check=check)


def distances(X: np.ndarray, Y: np.ndarray, w: np.ndarray) -> np.ndarray:
    return distance.cdist(X, Y)


def exponents(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    return -0.5 * distance.cdist(X, Y, "sqeuclidean")


def nearest(X: np.ndarray, Y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    matrix = distance.cdist(X, Y)
    return np.sort(matrix)[:, :3], matrix.argsort()[:, :3]


def new_gamma() -> float:
    """Never the same twice, but near enough to 0.5 for the results to be compared."""
    return 0.5 + 2.0**-53 * next(TURNS)


def gaussian_sum(X: np.ndarray, Y: np.ndarray, w: np.ndarray, gamma: float) -> np.ndarray:
    return hmlp.pairwise(lambda x, y, i, j: w[j] * np.exp(-gamma * np.sum((x - y) ** 2)), X, Y, "sum")


def weighted(X: np.ndarray, Y: np.ndarray, w: np.ndarray) -> np.ndarray:
    return np.exp(exponents(X, Y)) @ w


# Our call, the same from NumPy and SciPy, and how many times as long as SciPy's `cdist` it may take.
JOBS: dict[str, tuple[Job, Job, float]] = {
    "gkmm": (lambda X, Y, w: hmlp.gkmm("N", "T", X, Y), lambda X, Y, w: X @ Y.T, 4),
    "gkmm with a lambda": (
        lambda X, Y, w: hmlp.gkmm("N", "T", X, Y, op2=lambda x, y: (x - y) ** 2, opkernel=np.sqrt),
        distances,
        4,
    ),
    "matmul": (lambda X, Y, w: hmlp.matmul(X, Y.T), lambda X, Y, w: X @ Y.T, 4),
    "cdist": (lambda X, Y, w: hmlp.cdist(X, Y), distances, 4),
    "kernel_sum": (lambda X, Y, w: hmlp.kernel_sum(X, Y, w, gamma=0.5), weighted, 8),
    "kernel_sum with a new gamma": (lambda X, Y, w: hmlp.kernel_sum(X, Y, w, gamma=new_gamma()), weighted, 8),
    "kernel_logsumexp": (
        lambda X, Y, w: hmlp.kernel_logsumexp(X, Y, gamma=0.5),
        lambda X, Y, w: logsumexp(exponents(X, Y), axis=1),
        8,
    ),
    "kernel_logsumexp with log weights": (
        lambda X, Y, w: hmlp.kernel_logsumexp(X, Y, w, gamma=0.5),
        lambda X, Y, w: logsumexp(exponents(X, Y) + w, axis=1),
        8,
    ),
    "knn": (lambda X, Y, w: hmlp.knn(X, Y, 3), nearest, 8),
    "pairwise": (lambda X, Y, w: hmlp.pairwise(lambda x, y: np.linalg.norm(x - y), X, Y), distances, 8),
    "pairwise sum with a new gamma": (lambda X, Y, w: gaussian_sum(X, Y, w, new_gamma()), weighted, 8),
}


def long_list() -> Race:
    rng = np.random.default_rng(0)
    shapes = rng.integers(4, 17, (MEMBERS, 3))
    A, B = [rng.random((m, k)) for m, _, k in shapes], [rng.random((k, n)) for _, n, k in shapes]
    compare = lambda ours, theirs: close()(tuple(ours), tuple(theirs))
    peer = Peer("NumPy in a loop", lambda: list(map(np.matmul, A, B)), None, compare)
    return Race(lambda: hmlp.gkmm("N", "N", A, B), [peer], seconds_target=5e-6 * MEMBERS)


ROWS: Rows = {
    **{f"{name}, {POINTS} points in 3-D": partial(few_points, *job) for name, job in JOBS.items()},
    f"a list of {MEMBERS} products with m, n and k from 4 to 16": long_list,
}

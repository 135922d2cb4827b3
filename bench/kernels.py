"""Kernel sums beside PyKeOps, and kernel matrices and estimators beside scikit-learn.

PyKeOps compiles each formula for many seconds the first time that it ever sees it. That is not timed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import hmlp
from bench.harness import Peer, Quantity, Race, Rows, close, peak_megabytes

N = 10_000
KEOPS_ERROR = {"float32": 1e-5, "float64": 1e-12}


def clouds(d: int, dtype: str, columns: int = 1, n: int = N) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X, Y, W = (rng.standard_normal((n, width)).astype(dtype) for width in (d, d, columns))
    return X, Y, W


def keops(formula: Callable[[Any, Any], Any], X: Any, Y: Any, W: Any, target: float | None) -> Peer:
    """`formula` reduces the lazy exponents, -|x - y|^2 / d, with the lazy rows of W."""
    from pykeops.numpy import Pm, Vi, Vj

    def run(rows: slice = slice(None)) -> np.ndarray:
        rate = Pm(np.array([-1 / X.shape[1]], X.dtype))
        return formula(rate * Vi(X[rows]).sqdist(Vj(Y)), Vj(W)).squeeze()

    compare = close(KEOPS_ERROR[X.dtype.name])
    return Peer("PyKeOps", run, target, compare, slow=True, warm_up=partial(run, slice(16)))


def rbf_sum(d: int, dtype: str, target: float | None) -> Race:
    X, Y, W = clouds(d, dtype)
    peer = keops(lambda exponents, w: (exponents.exp() * w).sum(axis=1, backend="CPU"), X, Y, W, target)
    return Race(lambda: hmlp.kernel_sum(X, Y, W[:, 0]), [peer], terms=N * N * d)


def many_columns(d: int) -> Race:
    X, Y, W = clouds(d, "float32", 16)
    first = W[:, 0].copy()
    one = Peer(
        "one right-hand side",
        lambda: hmlp.kernel_sum(X, Y, first),
        target=1 / 3,
        is_ours=True,
        compare=lambda ours, theirs: close(1e-5)(ours[:, 0], theirs),
    )
    return Race(lambda: hmlp.kernel_sum(X, Y, W), [one], terms=N * N * d)


def logsumexp() -> Race:
    X, Y, W = clouds(3, "float32")
    peer = keops(lambda exponents, w: (exponents + w).logsumexp(axis=1, backend="CPU"), X, Y, W, 10)
    return Race(lambda: hmlp.kernel_logsumexp(X, Y, W[:, 0]), [peer], terms=N * N * 3)


def memory() -> Quantity:
    set_up = """
X = np.random.default_rng(0).random((200_000, 3), np.float32)
w = np.ones(len(X), np.float32)
hmlp.kernel_sum(X[:64], X[:64], w[:64])
"""
    return Quantity(peak_megabytes(set_up, "hmlp.kernel_sum(X, X, w)"), "MB", at_most=200)


def matrix(kernel: str, d: int) -> Race:
    from sklearn.metrics.pairwise import pairwise_kernels

    X, Y, _ = map(abs, clouds(d, "float64", n=2000))
    peer = Peer("scikit-learn", lambda: pairwise_kernels(X, Y, kernel))
    return Race(lambda: hmlp.kernel_matrix(X, Y, kernel), [peer], terms=len(X) * len(Y) * d)


def estimator(name: str, n: int, use: Callable[[Any, np.ndarray], np.ndarray], **params: Any) -> Race:
    from sklearn import kernel_ridge, neighbors

    from hmlp import estimators

    X = clouds(8, "float64", n=n)[0]
    ours = getattr(estimators, name)(**params)
    theirs = getattr(kernel_ridge if name == "KernelRidge" else neighbors, name)(**params)
    return Race(lambda: use(ours, X), [Peer("scikit-learn", lambda: use(theirs, X), None, close(1e-6), slow=True)])


def regress(model: Any, X: np.ndarray) -> np.ndarray:
    return model.fit(X, np.sin(X).sum(axis=1)).predict(X[:1000] / 2)


def score(model: Any, X: np.ndarray) -> np.ndarray:
    return model.fit(X).score_samples(X[:1000] / 2)


ROWS: Rows = {
    **{
        f"rbf kernel_sum {dtype} 10,000² d={d}": partial(rbf_sum, d, dtype, target)
        for dtype, d, target in (("float32", 3, 25), ("float32", 32, 25), ("float64", 3, 10), ("float64", 32, 10))
    },
    **{f"rbf kernel_sum float32 10,000² d={d}, 16 columns": partial(many_columns, d) for d in (3, 32)},
    "kernel_logsumexp float32 10,000² d=3": logsumexp,
    "kernel_sum memory 200,000² d=3": memory,
    **{f"{kernel} kernel_matrix float64 2000² d=32": partial(matrix, kernel, 32) for kernel in ("rbf", "laplacian")},
    "KernelRidge rbf n=10,000 d=8": partial(estimator, "KernelRidge", N, regress, kernel="rbf"),
    "KernelDensity 1000 × 20,000 d=8": partial(estimator, "KernelDensity", 2 * N, score),
}
